"""A linear layer's weight, inputs and reference."""

from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.contest import FedEntry
from benchmarks.workloads.weights import BYTES_PER_WEIGHT, clone, random_weight
from octile import reference
from octile.tune import timing
from octile.tune.timing_in_model import Feed


@dataclass(frozen=True)
class LinearCase:
    format: str
    tokens: int
    n: int
    k: int
    both_sides: bool = False  # the input is cast to MXFP8 too, and the weight is not packed

    def __str__(self) -> str:
        sides = " on both sides" * self.both_sides
        return f"{self.format}{sides}, {self.n}x{self.k}: {self.tokens} rows"


class Linear:
    """Contenders read `x`, which `feed` rewrites, and a copy of the weight for each set."""

    def __init__(self, case: LinearCase, device: str) -> None:
        self.case, self.weight = case, random_weight(case.format, case.n, case.k, device)
        self.weight_bytes = int(case.n * case.k * BYTES_PER_WEIGHT[case.format])
        sets = timing.streamed_set_count(self.weight_bytes + 2 * case.tokens * (case.n + case.k))
        draw = torch.Generator(device).manual_seed(case.tokens)
        inputs = torch.randn(sets, 1, case.tokens, case.k, device=device, generator=draw)
        self.feed = Feed([each.unbind() for each in inputs.bfloat16()])
        (self.x,) = self.feed.tensors

    def copies(self, tensor: Tensor) -> list[Tensor]:
        return [clone(tensor) for _ in range(self.feed.sets)]

    def dequantized(self) -> Tensor:
        return reference.dequantize(self.weight, torch.float32)

    def reference(self) -> Tensor:
        self.feed.write(0)
        return self.x.float() @ self.dequantized().T


LinearEntry = FedEntry[Linear]
