"""The tuner's way to time GPU calls, for your own benchmarks. See `octile.tune.timing`."""

from octile.tune.timing import *  # noqa: F403
