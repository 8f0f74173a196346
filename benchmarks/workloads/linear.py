"""A linear layer, from bfloat16 input to bfloat16 output."""

from dataclasses import dataclass

import torch
from torch import Tensor

import octile
from benchmarks.contest import Entry
from benchmarks.report.results import Row
from benchmarks.workloads.layer import Layer
from benchmarks.workloads.weights import format_label, random_weight
from octile.formats import read_weight
from octile.tune import timing


@dataclass(frozen=True)
class LinearCase:
    format: str
    tokens: int
    n: int
    k: int
    both_sides: bool = False  # the input is cast to the format too, and the weight is not packed
    experts = 0  # for `--experts`

    def __str__(self) -> str:
        sides = " on both sides" * self.both_sides
        return f"{format_label(self.format)}{sides}, {self.n}x{self.k}: {self.tokens} rows"

    def workload(self, device: str) -> "Linear":
        return Linear(self, device)


class Linear(Layer):
    def __init__(self, case: LinearCase, device: str) -> None:
        self.case, self.weight = case, random_weight(case.format, case.n, case.k, device)
        weight_bytes = sum(tensor.nbytes for tensor in self.weight)
        sets = timing.streamed_set_count(weight_bytes + 2 * case.tokens * (case.n + case.k))
        draw = torch.Generator(device).manual_seed(case.tokens)
        inputs = torch.randn(sets, 1, case.tokens, case.k, device=device, generator=draw)
        super().__init__([each.unbind() for each in inputs.bfloat16()])
        self.expected = self.x.float() @ self.weight.values().T
        self.facts = vars(case) | {"problem": str(case), "bytes": weight_bytes}
        self.facts["format"] = format_label(case.format)

    def copies(self, tensor: Tensor) -> list[Tensor]:
        """A contiguous copy for each set. FP4 and E8M0 are copied as bytes."""
        bits = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
        return [bits.contiguous().clone().view(tensor.dtype) for _ in range(self.sets)]

    def plan(self, ours: Entry) -> Row:
        case, a_format, b_format = self.case, self.case.format, self.case.format
        if not case.both_sides:  # packing may convert the weight to another format
            a_format, b_format = "block", read_weight("weight", octile.pack(self.weight)).name
        plan = octile.explain(case.tokens, case.n, case.k, a_format=a_format, b_format=b_format)
        return {"kernel": plan.kernel, "splits": plan.splits}
