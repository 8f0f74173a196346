"""The router's product. The kernels that normalize and choose have no axes, and are always built.

"few" loads its operands straight into registers, and can take the residual add and the RMS norm.
"tiled" is for many tokens, and for any mix of types, which it multiplies as bfloat16 terms.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from octile_gen.catalog.codes import FLOAT_DTYPES
from octile_gen.catalog.families.base import Family, Instance, Source

_CUDA_TYPES = {"bfloat16": "__nv_bfloat16", "float16": "__half", "float32": "float"}


@dataclass(frozen=True)
class RouterInstance(Instance):
    family: ClassVar[str] = "router"

    kind: str
    dtype: str  # of x
    router_dtype: str
    fuses_norm: bool = False

    @property
    def name(self) -> str:
        types = dict.fromkeys((self.dtype, self.router_dtype))
        return "_".join(("router", self.kind, *types)) + "_norm" * self.fuses_norm

    @property
    def kernel(self) -> str:
        arguments = [_CUDA_TYPES[self.dtype]]
        if self.kind == "few":
            arguments += _CUDA_TYPES[self.router_dtype], str(self.fuses_norm).lower()
        return f"{self.kind}_kernel<{', '.join(arguments)}>"

    @property
    def kernel_signature(self) -> str:
        return self.kernel

    def manifest(self) -> dict[str, Any]:
        own = {"kind": self.kind, "dtype": self.dtype, "router_dtype": self.router_dtype}
        return super().manifest() | own | {"fuses_norm": self.fuses_norm}


def candidates(profile: str) -> Iterator[RouterInstance]:
    for router_dtype in ("bfloat16", "float32"):
        for fuses_norm in (False, True):
            yield RouterInstance("few", "bfloat16", router_dtype, fuses_norm)
    yield RouterInstance("few", "float16", "float16")
    for dtype in ("bfloat16", "float16"):
        yield RouterInstance("tiled", dtype, dtype)


def sources(instances: Sequence[RouterInstance]) -> list[Source]:
    return [Source("router.cu", "router.cu.j2", instances, {"dtypes": FLOAT_DTYPES})]


FAMILY = Family("router", candidates, sources)
