"""Every error that Octile raises."""


class OctileError(Exception):
    """The base of every error."""


class ArgumentError(OctileError, ValueError):
    """An argument has a wrong shape, stride, alignment, device or value."""


class ArgumentTypeError(OctileError, TypeError):
    """An argument has a wrong type or dtype."""


class UnsupportedError(OctileError, ValueError):
    """The arguments are valid, but this card or this build of the library cannot run them."""


class LibraryError(OctileError, RuntimeError):
    """The library could not be found, built or loaded, or it failed inside."""


class CudaError(OctileError, RuntimeError):
    """A CUDA call failed."""
