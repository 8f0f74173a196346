"""Overrides of the dispatcher's choices."""

from dataclasses import dataclass

from octile._checks import check_bool, check_choice, check_int
from octile._native import abi
from octile.errors import ArgumentTypeError


@dataclass(frozen=True)
class Options:
    """How to run a GEMM. `None` leaves the choice to the dispatcher.

    Attributes:
        kernel: The name of an instance, from `octile.kernels()`.
        schedule: "data_parallel", "split_k" or "stream_k".
        splits: The parts of K under split-K, or the most CTAs a tile under stream-K.
        raster: The order of tiles: "heuristic", "along_m" or "along_n".
        swizzle: The most tiles across a band of the raster.
        sm_limit: The most SMs to occupy.
        pdl: Whether to use programmatic dependent launch.
        constant_b: A promise that no work still in the stream writes `b` or its scales, so the
            kernel may load them before the previous one ends.
        batch_invariant: A row's bits depend neither on the other rows nor on M.
    """

    kernel: str | None = None
    schedule: str | None = None
    splits: int | None = None
    raster: str | None = None
    swizzle: int | None = None
    sm_limit: int | None = None
    pdl: bool | None = None
    constant_b: bool = False
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        kernel = self.kernel
        if kernel is not None and not (isinstance(kernel, str) and kernel and "\0" not in kernel):
            raise ArgumentTypeError(f"kernel must be a name from octile.kernels(), not {kernel!r}")
        check_choice("schedule", self.schedule, abi.SCHEDULE_CODES)
        check_choice("raster", self.raster, abi.RASTER_CODES)
        for name in ("splits", "swizzle", "sm_limit"):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name), 1)
        if self.pdl is not None:
            check_bool("pdl", self.pdl)
        check_bool("constant_b", self.constant_b)
        check_bool("batch_invariant", self.batch_invariant)


def check_options(options: object) -> None:
    if options is not None and not isinstance(options, Options):
        raise ArgumentTypeError(f"options must be octile.Options, not {type(options).__name__}")


def pack_options(options: Options | None) -> abi.Options:
    if options is None:
        return abi.Options()
    return abi.Options(
        kernel=options.kernel.encode(errors="replace") if options.kernel else None,
        schedule=abi.SCHEDULE_CODES[options.schedule],
        splits=options.splits or 0,
        raster=abi.RASTER_CODES[options.raster],
        swizzle=options.swizzle or 0,
        sm_limit=options.sm_limit or 0,
        pdl=abi.SWITCH_CODES[options.pdl],
        constant_b=options.constant_b,
        batch_invariant=options.batch_invariant,
    )
