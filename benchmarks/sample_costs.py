"""Times samples for the cost model: `python -m benchmarks.sample_costs`."""

from benchmarks.cost_model.sample import main

if __name__ == "__main__":
    main()
