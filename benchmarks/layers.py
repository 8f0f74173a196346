"""Times whole layers: `python -m benchmarks.layers`."""

from benchmarks.suites.layers import main

if __name__ == "__main__":
    main()
