"""The direct family: an expert layer for a few tokens, as two matrix-vector kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from octile_gen.catalog.families.base import Family, Instance, Source


@dataclass(frozen=True)
class Direct(Instance):
    family: ClassVar[str] = "direct"

    threads: int
    ctas_per_sm: int  # which caps the registers

    @property
    def name(self) -> str:
        return "direct_moe"

    def manifest(self) -> dict[str, Any]:
        return super().manifest() | {"threads": self.threads, "resident": self.ctas_per_sm}


def candidates(profile: str) -> Iterator[Direct]:
    yield Direct(threads=384, ctas_per_sm=2)


def sources(instances: Sequence[Direct]) -> list[Source]:
    return [Source("direct.cu", "direct.cu.j2", instances)]


FAMILY = Family("direct", candidates, sources)
