"""The casts: a streaming and a tiled kernel, for each operation and high-precision type.

Blocks, scalings, FP8 types and layouts are run-time values, which keeps the family small.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from octile_gen.instance import Family, Instance, Source

ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
VECTOR_BYTES = 16


@dataclass(frozen=True)
class CastInstance(Instance):
    family: ClassVar[str] = "cast"

    kind: str  # "stream" or "tiled"
    op: str
    dtype: str
    run: int  # neighbouring elements that a thread handles together
    threads: int
    ctas_per_sm: int  # CTAs that must fit an SM, which caps the registers
    steps: int = 0  # streaming: runs that a thread has in flight
    tile: tuple[int, int] = (0, 0)  # tiled: lines and positions

    @property
    def name(self) -> str:
        return f"cast_{self.kind}_{self.op}_{self.dtype}" + "_tall" * (self.tile[0] > 128)

    @property
    def kernel(self) -> str:
        operation = f"{self.kind}::{self.op.title().replace('_', '')}<{self.dtype}, {self.run}>"
        shape = (self.threads, self.steps) if self.kind == "stream" else (*self.tile, self.threads)
        return f"{self.kind}::kernel<{operation}, {', '.join(map(str, shape))}, {self.ctas_per_sm}>"

    @property
    def kernel_signature(self) -> str:
        element = {"bfloat16": "__nv_bfloat16", "float16": "__half", "float32": "float"}[self.dtype]
        return f"{self.kind}::{self.op.title().replace('_', '')}<{element},"

    def manifest(self) -> dict[str, Any]:
        return super().manifest() | {"kind": self.kind, "op": self.op, "dtype": self.dtype}


def candidates(profile: str) -> Iterator[CastInstance]:
    for dtype, size in ELEMENT_BYTES.items():
        vector = VECTOR_BYTES // size
        ctas_per_sm = 6 if size == 2 else 4
        yield CastInstance("stream", "quantize", dtype, 16, 256, ctas_per_sm, steps=1)
        yield CastInstance("stream", "silu_mul_quantize", dtype, 16, 256, 4, steps=1)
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


def sources(instances: Sequence[CastInstance]) -> list[Source]:
    return [Source("casts.cu", "casts.cu.j2", instances)]


FAMILY = Family("cast", candidates, sources)
