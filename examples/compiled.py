"""A gated MLP under torch.compile: one graph for every token count, with the eager call's bits.

python examples/compiled.py [--device cpu]
"""

import argparse
import sys

import torch
from torch import Tensor

import octile


def mlp(x: Tensor, gate_up: octile.Scaled, down: octile.Scaled) -> Tensor:
    inner = octile.gemm(octile.quantize(x), gate_up)
    return octile.gemm(octile.silu_mul_quantize(inner), down)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device

    gate_up = octile.quantize(torch.randn(1536, 512, device=device) / 20, (128, 128))
    down = octile.quantize(torch.randn(512, 768, device=device) / 20, (128, 128))
    compiled = torch.compile(mlp, fullgraph=True, dynamic=True)
    compiled(torch.randn(100, 512, dtype=torch.bfloat16, device=device), gate_up, down)

    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in (2, 5, 64, 333):
            x = torch.randn(tokens, 512, dtype=torch.bfloat16, device=device)
            if not torch.equal(compiled(x, gate_up, down), mlp(x, gate_up, down)):
                sys.exit(f"error: the compiled and eager results differ at {tokens} tokens")
            print(f"{tokens} tokens: the same graph, and the same bits as eager")


if __name__ == "__main__":
    main()
