"""The casts: streaming, tiled and whole-row kernels, for each operation and high-precision type.

Blocks, scalings, FP8 types and layouts are run-time values, which keeps the family small.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from octile_gen.catalog.codes import DTYPES, FLOAT_DTYPES
from octile_gen.catalog.families.base import Family, Instance, Source

VECTOR_BYTES = 16


@dataclass(frozen=True)
class CastInstance(Instance):
    family: ClassVar[str] = "cast"

    kind: str  # "stream", "tiled" or "rows"
    op: str
    dtype: str
    run: int  # neighbouring elements that a thread handles together
    threads: int
    ctas_per_sm: int  # CTAs that must fit an SM, which caps the registers
    steps: int = 0  # streaming and rows: runs that a thread has in flight
    tile: tuple[int, int] = (0, 0)  # tiled: lines and positions
    variant: str = ""  # a 4-bit format's name; or for 16-bit scales, "by_bfloat16" or "by_float16"

    @property
    def name(self) -> str:
        parts = ("cast", self.kind, self.op, self.variant, self.dtype)
        return "_".join(filter(None, parts)) + "_tall" * (self.tile[0] > 128)

    @property
    def operation(self) -> str:
        return f"{self.kind}::" + f"{self.op}_{self.variant}".title().replace("_", "")

    @property
    def kernel(self) -> str:
        operation = f"{self.operation}<{self.dtype}, {self.run}>"
        shape = (*self.tile, self.threads) if self.kind == "tiled" else (self.threads, self.steps)
        return f"{self.kind}::kernel<{operation}, {', '.join(map(str, shape))}, {self.ctas_per_sm}>"

    @property
    def kernel_signature(self) -> str:
        element = {"bfloat16": "__nv_bfloat16", "float16": "__half", "float32": "float"}[self.dtype]
        return f"{self.operation}<{element},"

    def manifest(self) -> dict[str, Any]:
        own = {"kind": self.kind, "op": self.op, "dtype": self.dtype}
        return super().manifest() | own | ({"variant": self.variant} if self.variant else {})


@dataclass(frozen=True)
class NormInstance(CastInstance):
    """The RMS norm and its cast. Its variants give the same bits.

    "few" and "many" hold a row in registers, for that many rows. With "_shifted", its ends need
    no alignment. "any" reads it twice, and takes every length, layout and type of residual.
    """

    @property
    def kernel(self) -> str:
        operation = f"{self.operation}<{self.dtype}, {self._arguments}>"
        return f"norm::kernel<{operation}, {self.threads}, {self.ctas_per_sm}>"

    @property
    def operation(self) -> str:
        return "norm::ReadTwice" if self.variant == "any" else "norm::ReadOnce"

    @property
    def kernel_signature(self) -> str:
        return f"{super().kernel_signature} {self._arguments}>"

    @property
    def _arguments(self) -> str:
        shifts = "true" if self.variant.endswith("_shifted") else "false"
        return f"{self.steps}" if self.variant == "any" else f"{self.steps}, {shifts}"


def candidates(profile: str) -> Iterator[CastInstance]:
    for dtype in FLOAT_DTYPES:
        size = DTYPES[dtype].bits // 8
        vector = VECTOR_BYTES // size
        ctas_per_sm = 6 if size == 2 else 4
        yield CastInstance("stream", "quantize", dtype, 16, 256, ctas_per_sm, steps=1)
        # On an H200 this cast is bound by instructions, so two runs share a thread's set-up.
        silu = partial(CastInstance, "stream", "silu_mul_quantize", dtype, 16, 256)
        yield silu(3, steps=2) if size == 2 else silu(3, steps=1)
        yield CastInstance("stream", "dequantize", dtype, vector, 256, 6, steps=2)
        yield CastInstance("stream", "normalize", dtype, vector, 256, 4, steps=4)
        yield CastInstance(
            "tiled", "quantize", dtype, 16, 256, 4 if size == 2 else 3, tile=(128, 128)
        )
        yield CastInstance(
            "tiled", "normalize", dtype, vector, 256, 5 if size == 2 else 3, tile=(128, 128)
        )
        if size == 2:
            yield CastInstance("tiled", "normalize", dtype, vector, 256, 3, tile=(256, 128))
        yield from _other_formats(dtype, size)
        norm = partial(NormInstance, "rows", "rms_norm", dtype, 16)
        for suffix in ("", "_shifted"):
            yield norm(1024, 1, steps=1, variant=f"few{suffix}")
            if size == 2:  # one run of float32 already keeps as many bytes in flight
                yield norm(512, 2, steps=2, variant=f"many{suffix}")
        yield norm(1024, 1, steps=1, variant="any")


def _other_formats(dtype: str, size: int) -> Iterator[CastInstance]:
    yield CastInstance("rows", "quantize", dtype, 16, 256, 4, steps=8 // size)
    mxfp4 = partial(CastInstance, dtype=dtype, threads=256, variant="mxfp4")
    yield mxfp4("stream", "quantize", run=16, ctas_per_sm=5 if size == 2 else 4, steps=4 // size)
    # A run is a whole block. An SM holds 128 KB of tiles: with more, short casts are far slower.
    tiled = partial(mxfp4, "tiled", "quantize", run=32, tile=(128, 64))
    yield tiled(threads=128, ctas_per_sm=8) if size == 2 else tiled(ctas_per_sm=4)
    yield mxfp4("stream", "dequantize", run=8, ctas_per_sm=6, steps=2)
    for variant in ("by_bfloat16", "by_float16"):
        run = VECTOR_BYTES // size
        yield CastInstance("stream", "dequantize", dtype, run, 256, 6, steps=2, variant=variant)


def sources(instances: Sequence[CastInstance]) -> list[Source]:
    norms = [each for each in instances if isinstance(each, NormInstance)]
    others = [each for each in instances if each not in norms]
    return [Source("casts.cu", "casts.cu.j2", others), Source("norm.cu", "norm.cu.j2", norms)]


FAMILY = Family("cast", candidates, sources)
