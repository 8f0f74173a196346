"""The one error that the generator reports to its user."""


class GeneratorError(Exception):
    """Its message names the cause and the remedy."""
