"""Fits the cost model to timings: `python -m benchmarks.fit_costs`."""

from benchmarks.cost_model.fit import main

if __name__ == "__main__":
    main()
