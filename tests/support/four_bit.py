"""Random 4-bit weights of every kind, and the limits on their products' errors."""

from typing import NamedTuple

import torch

import octile
from octile import Int4, Nvfp4
from octile.formats import Mxfp4
from octile.scaled import E8M0, FP4, round_up
from support.tensors import Guarded, bits

# Relative L2 errors against float64.
LINEAR_ERROR, CAST_LINEAR_ERROR, LAYER_ERROR = 4e-3, 4.5e-2, 1.2e-2


class Kind(NamedTuple):
    """`third` is "zero_point", or what shares a global scale: "tensor", "expert" or "row"."""

    format: str
    group: int  # -1 for whole rows
    scale_dtype: torch.dtype
    third: str | None = None

    def k_near(self, k, multiple=8):
        return round_up(k, max(self.group, multiple))


KINDS = {
    "mxfp4": Kind("mxfp4", 32, E8M0),
    "nvfp4": Kind("nvfp4", 16, torch.float8_e4m3fn, "tensor"),
    "nvfp4_expert": Kind("nvfp4", 16, torch.float8_e4m3fn, "expert"),
    "nvfp4_row": Kind("nvfp4", 16, torch.float8_e4m3fn, "row"),
    "int4_32": Kind("int4", 32, torch.bfloat16),
    "int4_32_zeros": Kind("int4", 32, torch.float32, "zero_point"),
    "int4_64": Kind("int4", 64, torch.float16),
    "int4_64_zeros": Kind("int4", 64, torch.bfloat16, "zero_point"),
    "int4_128": Kind("int4", 128, torch.float32),
    "int4_128_zeros": Kind("int4", 128, torch.float16, "zero_point"),
    "int4_row": Kind("int4", -1, torch.float16),
    "int4_row_zeros": Kind("int4", -1, torch.float32, "zero_point"),
}


def kinds_of(format):
    return [name for name, kind in KINDS.items() if kind.format == format]


def must_be_uncast(names, options):
    """Whatever the size, for weights of these kinds."""
    if options.cast_input is None:
        return options.batch_invariant or "mxfp4" not in names
    return not options.cast_input


def packed_between_guards(weight, guard):
    def hold(tensor):
        held = Guarded(tensor.shape, tensor.dtype, tensor.device, guard=guard).tensor
        bits(held).copy_(bits(tensor))
        return held

    packed = octile.pack(weight)
    return type(packed)(*map(hold, packed))


def random_weight(name, shape, device="cpu", seed=0, norm=1):
    """Uniform codes, under scales within a few powers of two. A row's norm is near `norm`."""
    kind, (*rows, k) = KINDS[name], shape
    generator = torch.Generator(device).manual_seed(seed)

    def integers(high, *size):
        return torch.randint(high, size, generator=generator, device=device).to(torch.uint8)

    def sizes(*size):
        return 2 ** (torch.rand(size, generator=generator, device=device) * 3 - 2)

    data, grid = integers(256, *rows, k // 2), (*rows, 1 if kind.group < 0 else k // kind.group)
    scale, unit = sizes(*grid), norm / (3 * k**0.5)
    if kind.format == "mxfp4":
        return Mxfp4(data.view(FP4), ((scale * unit).log2() + 127.5).to(torch.uint8).view(E8M0))
    if kind.format == "nvfp4":
        shapes = {"tensor": (), "expert": (*rows[:-1], 1, 1), "row": (*rows, 1)}
        global_scale = sizes(*shapes[kind.third]) * (unit / 64)
        return Nvfp4(data.view(FP4), (scale * 64).to(kind.scale_dtype), global_scale)
    scale = scale * (unit / 2) * (1 - 2.0 * integers(2, *grid))
    zeros = integers(17, *grid) if kind.third else None  # GPTQ's reach 16
    return Int4(data.view(torch.int32), scale.to(kind.scale_dtype), zeros)


def make_extreme(weight, spread):
    """Rows differ in size by up to 2^spread either way, as far as the scales' type allows. Every
    third row starts with a group of zeros under the largest scale, and the last row is zeros."""
    rows, dtype = weight.shape[-2], weight.scale.dtype
    spread = min(spread, {torch.float16: 6, torch.float8_e4m3fn: 1}.get(dtype, spread))
    exponents = (
        torch.arange(rows, device=weight.data.device)[:, None] * 7 % (2 * spread + 1) - spread
    )
    weight.scale.copy_((weight.scale.float() * 2.0**exponents).to(dtype))
    data, zero = weight.data.view(torch.uint8), 0x88  # -0 in E2M1, and INT4's middle code
    if getattr(weight, "zero_point", None) is not None:
        weight.zero_point[..., ::3, 0] = weight.zero_point[..., -1, :] = 8
    data[..., ::3, : data.shape[-1] // weight.scale.shape[-1]] = data[..., -1, :] = zero
    largest = torch.tensor(torch.finfo(dtype).max).to(dtype)
    bits(weight.scale)[..., ::3, 0] = int(bits(largest))
