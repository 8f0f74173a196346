"""The direct family: an expert layer for a few tokens, as two matrix-vector kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from octile_gen.instance import Family, Instance, Source


@dataclass(frozen=True)
class Direct(Instance):
    family: ClassVar[str] = "direct"

    threads: int

    @property
    def name(self) -> str:
        return "direct_moe" + (f"_{self.threads}" if self.threads != 384 else "")

    def manifest(self) -> dict[str, Any]:
        return super().manifest() | {"threads": self.threads}


def candidates(profile: str) -> Iterator[Direct]:
    yield from map(Direct, (384, 768, 256, 128))


def sources(instances: Sequence[Direct]) -> list[Source]:
    return [Source("direct.cu", "direct.cu.j2", instances)]


FAMILY = Family("direct", candidates, sources)
