"""An FP8 mixture-of-experts layer in one CUDA graph, checked against the same layer in bfloat16.

python examples/moe.py [--layout offsets|indices|masked] [--device cpu]

The layer is one call. With --layout it is built step by step instead, from grouped GEMMs.
"""

import argparse
import sys
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

import octile

# Inputs and weights are rounded to e4m3, by 2.6% each, in the gate, up and down products.
MOST_ERROR = 0.08


class Experts:
    def __init__(self, count: int, top_k: int, hidden: int, inner: int, device: str) -> None:
        def weight(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=torch.bfloat16, device=device) * shape[-1] ** -0.5

        self.count, self.top_k = count, top_k
        self.router = weight(count, hidden)
        self.gate_up, self.down = weight(count, 2 * inner, hidden), weight(count, hidden, inner)
        self.gate_up_fp8 = octile.quantize(self.gate_up, (128, 128))
        self.down_fp8 = octile.quantize(self.down, (128, 128))

    def choose(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores, expert_ids = (x @ self.router.T).float().topk(self.top_k)
        return scores.softmax(-1), expert_ids

    def in_fp8(self, x: Tensor) -> Tensor:
        weights, expert_ids = self.choose(x)
        return octile.fused_moe(x, self.gate_up_fp8, self.down_fp8, expert_ids, weights)

    def step_by_step(self, x: Tensor, layout: str) -> Tensor:
        weights, expert_ids = self.choose(x)
        routing = octile.route(expert_ids, self.count, layout)
        groups, expected_m = routing.groups, expert_ids.numel() // self.count
        a = octile.quantize(x[routing.tokens])
        inner = octile.grouped_gemm(a, self.gate_up_fp8, groups, expected_m=expected_m)
        counts = groups.counts if isinstance(groups, octile.Masked) else None
        a = octile.silu_mul_quantize(inner, counts=counts)
        y = octile.grouped_gemm(a, self.down_fp8, groups, expected_m=expected_m)
        return routing.combine(y, weights)

    def in_bfloat16(self, x: Tensor) -> Tensor:
        weights, expert_ids = self.choose(x)
        y = torch.zeros_like(x, dtype=torch.float32)
        for expert in range(self.count):
            tokens, slots = torch.where(expert_ids == expert)
            gate, up = (x[tokens] @ self.gate_up[expert].T).chunk(2, dim=-1)
            rows = (functional.silu(gate) * up) @ self.down[expert].T
            y[tokens] += rows * weights[tokens, slots, None]
        return y


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """`step` as a CUDA graph. Replays read the same input tensors and fill the same result."""
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layout", choices=["offsets", "indices", "masked"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    torch.manual_seed(0)
    experts = Experts(count=16, top_k=4, hidden=512, inner=256, device=args.device)
    x = torch.zeros(100, 512, dtype=torch.bfloat16, device=args.device)

    def step() -> Tensor:
        return experts.step_by_step(x, args.layout) if args.layout else experts.in_fp8(x)

    run = captured(step) if x.is_cuda else step
    print("One CUDA graph:" if x.is_cuda else "The CPU reference, without a graph:")
    # A common offset sends most tokens to the same few experts.
    for name, offset in (("even", 0.0), ("skewed", 1.0), ("concentrated", 10.0)):
        x.copy_(torch.randn_like(x) + offset * torch.randn_like(x[0]))
        counts = experts.choose(x)[1].flatten().bincount(minlength=experts.count)
        expected = experts.in_bfloat16(x)
        error = float((run() - expected).norm() / expected.norm())
        rows = f"{int(counts.min())} to {int(counts.max())} rows an expert"
        print(f"  {name} routing, {rows}: relative error {error:.4f} against bfloat16")
        if not error < MOST_ERROR:
            sys.exit(f"error: the layers differ by more than {MOST_ERROR}")


if __name__ == "__main__":
    main()
