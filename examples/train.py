"""Trains a small transformer twice from the same start, in bfloat16 and in FP8.

    python examples/train.py [--mxfp8 | --moe] [--steps 300] [--width 256] [--device cpu]

It learns the bytes of Python's built-in help topics, so nothing is downloaded. Both runs keep
float32 parameters and compute under bfloat16 autocast. FP8 means Octile's own layers, with
blocks of 128; with --mxfp8 it is the layer below, which casts both operands of every product to MX.
With --moe each feed-forward layer is a mixture of experts, which runs `octile.trainable_moe`.
"""

import argparse
import copy
import sys
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import octile

CONTEXT = 128
HEAD_SIZE = 32
LAYERS = 4
MX_BLOCK = 32
EXPERTS, TOP_K = 8, 2
BALANCE_WEIGHT = 0.01
HELD_OUT_BATCHES = 8
MOST_LOSS_DIFFERENCE = 0.02


class Mxfp8Product(torch.autograd.Function):
    """`x @ weight.T`. A tensor's blocks must run along the sum of each product that it enters.

    So each is cast twice from one read: along its rows (dim0) and along its columns (dim1).
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        x_dim0, x_dim1 = octile.quantize_both(x, (1, MX_BLOCK))
        weight_dim0, weight_dim1 = octile.quantize_both(weight, (1, MX_BLOCK))
        ctx.save_for_backward(*x_dim1.T, *weight_dim1.T)
        ctx.dtypes = x.dtype, weight.dtype
        return octile.gemm(x_dim0, weight_dim0)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        saved, (x_dtype, weight_dtype) = ctx.saved_tensors, ctx.dtypes
        dy_dim0, dy_dim1 = octile.quantize_both(dy.contiguous(), (1, MX_BLOCK))
        dx = octile.gemm(dy_dim0, saved[2:], out_dtype=x_dtype)
        dweight = octile.gemm(dy_dim1.T, saved[:2], out_dtype=weight_dtype)
        return dx, dweight


class Mxfp8Linear(nn.Linear):
    """Its sizes and its number of tokens are multiples of 32, since each is some product's K."""

    def forward(self, input: Tensor) -> Tensor:
        y: Tensor = Mxfp8Product.apply(input.flatten(0, -2), self.weight)
        return (y + self.bias.to(y.dtype)).unflatten(0, input.shape[:-1])


def with_mxfp8_layers(model: nn.Module) -> nn.Module:
    for name, layer in model.named_children():
        if isinstance(layer, nn.Linear):
            replacement = Mxfp8Linear(layer.in_features, layer.out_features, device="meta")
            replacement.weight, replacement.bias = layer.weight, layer.bias
            setattr(model, name, replacement)
        else:
            with_mxfp8_layers(layer)
    return model


class Mixture(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, EXPERTS)
        self.gate_up = nn.Parameter(torch.randn(EXPERTS, 2 * width, width) * 0.5 / width**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, width, width) * 0.5 / width**0.5)
        self.in_fp8 = False
        self.imbalance = torch.zeros(())

    def forward(self, x: Tensor) -> Tensor:
        scores = self.router(x).softmax(-1)
        weights, ids = scores.topk(TOP_K)
        weights = weights / weights.sum(-1, keepdim=True)
        shares = torch.zeros_like(scores).scatter(-1, ids, weights)
        # The Switch Transformer's loss. Without it, chance decides which experts fall idle.
        loads = (shares > 0).float().mean((0, 1))
        self.imbalance = EXPERTS * (loads * scores.mean((0, 1))).sum()
        if self.in_fp8:
            return octile.trainable_moe(x, self.gate_up, self.down, ids, weights)
        # So few experts can all run on every token.
        gate, up = torch.einsum("...h,eih->...ei", x, self.gate_up).chunk(2, -1)
        inner = functional.silu(gate) * up * shares[..., None]
        return torch.einsum("...ei,ehi->...h", inner, self.down)


class Block(nn.Module):
    def __init__(self, width: int, moe: bool) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width))
        if moe:
            self.mlp.append(Mixture(width))
        else:
            self.mlp.extend([nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)])

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, width: int, moe: bool) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width))
        self.blocks = nn.Sequential(*[Block(width, moe) for _ in range(LAYERS)])
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it."""
        with torch.autocast(windows.device.type, torch.bfloat16):
            logits = self.head(self.blocks(self.bytes(windows[:, :-1]) + self.positions))
        return functional.cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten())


def draw(text: Tensor, batches: int, batch: int) -> Tensor:
    starts = torch.randint(len(text) - CONTEXT, (batches, batch, 1))
    return text[starts + torch.arange(CONTEXT + 1)]


def train(model: nn.Module, batches: Tensor) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=len(batches))
    mixtures = [layer for layer in model.modules() if isinstance(layer, Mixture)]
    for windows in batches:
        loss = model(windows)
        (loss + BALANCE_WEIGHT * sum(layer.imbalance for layer in mixtures)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


@torch.no_grad()
def mean_loss(model: nn.Module, batches: Tensor) -> float:
    return sum(float(model(windows)) for windows in batches) / len(batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--mxfp8", action="store_true", help="cast both operands to MXFP8")
    kinds.add_argument("--moe", action="store_true", help="use mixtures of experts")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--width", type=int, default=256, help=f"a multiple of {HEAD_SIZE}")
    parser.add_argument("--batch", type=int, default=32, help=f"windows of {CONTEXT} bytes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if min(args.steps, args.width, args.batch) < 1 or args.width % HEAD_SIZE:
        parser.error(f"sizes must be positive, and --width a multiple of {HEAD_SIZE}")

    torch.manual_seed(args.seed)
    text = torch.tensor(list("".join(topics.values()).encode()))
    split = len(text) * 9 // 10
    batches = draw(text[:split], args.steps, args.batch).to(args.device)
    held_out = draw(text[split:], HELD_OUT_BATCHES, args.batch).to(args.device)
    baseline = Transformer(args.width, args.moe).to(args.device)
    fp8: nn.Module = copy.deepcopy(baseline)
    if args.mxfp8:
        fp8 = with_mxfp8_layers(fp8)
    else:
        fp8 = octile.nn.convert(fp8, ["router"] if args.moe else [], trainable=True)
    for layer in fp8.modules():
        if isinstance(layer, Mixture):
            layer.in_fp8 = True

    print(f"held-out loss at the start: {mean_loss(baseline, held_out):.4f}")
    losses = []
    for name, model in (("bfloat16", baseline), ("MXFP8" if args.mxfp8 else "FP8", fp8)):
        train(model, batches)
        losses.append(mean_loss(model, held_out))
        print(f"after {args.steps} steps in {name}: {losses[-1]:.4f}")
    difference = losses[1] / losses[0] - 1
    print(f"difference: {difference:+.2%}")
    if not abs(difference) <= MOST_LOSS_DIFFERENCE:
        sys.exit(f"error: that is more than {MOST_LOSS_DIFFERENCE:.0%}")


if __name__ == "__main__":
    main()
