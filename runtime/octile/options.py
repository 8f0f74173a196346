"""Overrides of the dispatcher's choices."""

from dataclasses import dataclass

from octile._checks import check_bool, check_choice, check_int
from octile._native import abi
from octile.errors import ArgumentError, ArgumentTypeError


@dataclass(frozen=True)
class Options:
    """How to run a GEMM or an expert layer. `None` leaves the choice to the dispatcher.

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
        down_kernel, down_splits: For `fused_moe` only: the instance and the parts of K of its
            second GEMM. `kernel`, `schedule` and `splits` are then its first GEMM's.
        cast_input: Whether a 4-bit weight may be multiplied in FP8, where that is faster. `None`
            allows it for MXFP4 on many rows, and never for INT4 and NVFP4.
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
    down_kernel: str | None = None
    down_splits: int | None = None
    cast_input: bool | None = None

    def __post_init__(self) -> None:
        _check_name("kernel", self.kernel)
        _check_name("down_kernel", self.down_kernel)
        check_choice("schedule", self.schedule, abi.SCHEDULE_CODES)
        check_choice("raster", self.raster, abi.RASTER_CODES)
        for name in ("splits", "swizzle", "sm_limit", "down_splits"):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name), 1)
        for name in ("pdl", "cast_input"):
            if getattr(self, name) is not None:
                check_bool(name, getattr(self, name))
        check_bool("constant_b", self.constant_b)
        check_bool("batch_invariant", self.batch_invariant)

    def forces_a_plan(self) -> bool:
        """Whether it forces a choice that the library may refuse."""
        return any((self.kernel, self.schedule, self.splits, self.down_kernel, self.down_splits))


def _check_name(field: str, name: object) -> None:
    if name is not None and not (isinstance(name, str) and name and "\0" not in name):
        raise ArgumentTypeError(f"{field} must be a name from octile.kernels(), not {name!r}")


def check_options(options: object, *, of_layer: bool = False) -> None:
    if options is None:
        return
    if not isinstance(options, Options):
        raise ArgumentTypeError(f"options must be octile.Options, not {type(options).__name__}")
    if not of_layer and (options.down_kernel or options.down_splits):
        raise ArgumentError(
            "options has down_kernel or down_splits, which are for fused_moe's second GEMM; "
            "use kernel and splits"
        )


def pack_options(options: Options | None) -> abi.Options:
    if options is None:
        return abi.Options()
    return abi.Options(
        kernel=abi.encode_name(options.kernel),
        schedule=abi.SCHEDULE_CODES[options.schedule],
        splits=options.splits or 0,
        raster=abi.RASTER_CODES[options.raster],
        swizzle=options.swizzle or 0,
        sm_limit=options.sm_limit or 0,
        pdl=abi.SWITCH_CODES[options.pdl],
        constant_b=options.constant_b,
        batch_invariant=options.batch_invariant,
        cast_input=abi.SWITCH_CODES[options.cast_input],
    )
