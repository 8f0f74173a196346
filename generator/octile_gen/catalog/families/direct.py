"""The direct family: an expert layer for a few tokens, as two matrix-vector kernels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from octile_gen.catalog.families.base import NUMBER, Family, LayerInstance, Source
from octile_gen.catalog.formats import FORMATS

SUPPORTED_FORMATS = ("fp8", "mxfp4")  # each instance has kernels for each
_FEWEST_REGISTERS = 80
_SM_REGISTERS = 65536


@dataclass(frozen=True)
class Direct(LayerInstance):
    family = "direct"

    threads: int  # the most in a CTA; a launch with many tiles takes fewer
    ctas_per_sm: int  # of that size

    @property
    def name(self) -> str:
        return "direct_moe" + f"_t{self.threads}_r{self.ctas_per_sm}" * (self != DEFAULT)

    @property
    def kernel_signature(self) -> str:
        return f", {self.threads}, {self.ctas_per_sm}>"

    def rejection(self) -> str | None:
        if self.threads % 32:
            return "a CTA has whole warps"
        registers = _SM_REGISTERS // (self.threads * self.ctas_per_sm)
        if registers < _FEWEST_REGISTERS:
            return f"a thread has {registers} registers, and needs {_FEWEST_REGISTERS}"
        return None

    def manifest(self) -> dict[str, Any]:
        own = {
            "threads": self.threads,
            "ctas_per_sm": self.ctas_per_sm,
            "formats": SUPPORTED_FORMATS,
        }
        return super().manifest() | own


DEFAULT = Direct(threads=768, ctas_per_sm=1)


def from_name(name: str) -> Direct | None:
    match = re.fullmatch(f"direct_moe_t{NUMBER}_r{NUMBER}", name)
    return Direct(int(match[1]), int(match[2])) if match else None


def sources(instances: Sequence[Direct]) -> list[Source]:
    formats = [each if each.name in SUPPORTED_FORMATS else None for each in FORMATS.values()]
    return [Source("direct.cu", "direct.cu.j2", instances, {"formats": formats})]


FAMILY = Family("direct", lambda profile: [DEFAULT], sources, from_name=from_name)
