"""`python -m octile.tune`: measures the fastest instance for each shape, and writes rules."""
