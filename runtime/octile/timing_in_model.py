"""The tuner's way to time GPU calls as a model runs them. See `octile.tune.timing_in_model`."""

from octile.tune.timing_in_model import *  # noqa: F403
