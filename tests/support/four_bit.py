"""Random 4-bit weights of every kind."""

from typing import NamedTuple

import torch

from octile import Int4, Nvfp4
from octile.formats import Mxfp4
from octile.scaled import E8M0, FP4, round_up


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


def random_weight(name, shape, device="cpu", seed=0):
    """Uniform codes, under scales that differ by a few powers of two. A row's norm is near 1."""
    kind, (*rows, k) = KINDS[name], shape
    generator = torch.Generator(device).manual_seed(seed)

    def integers(high, *size):
        return torch.randint(high, size, generator=generator, device=device).to(torch.uint8)

    def sizes(*size):
        return 2 ** (torch.rand(size, generator=generator, device=device) * 3 - 2)

    data, grid = integers(256, *rows, k // 2), (*rows, 1 if kind.group < 0 else k // kind.group)
    scale, unit = sizes(*grid), 1 / (3 * k**0.5)
    if kind.format == "mxfp4":
        return Mxfp4(data.view(FP4), ((scale * unit).log2() + 127.5).to(torch.uint8).view(E8M0))
    if kind.format == "nvfp4":
        shapes = {"tensor": (), "expert": (*rows[:-1], 1, 1), "row": (*rows, 1)}
        global_scale = sizes(*shapes[kind.third]) * (unit / 64)
        return Nvfp4(data.view(FP4), (scale * 64).to(kind.scale_dtype), global_scale)
    scale = scale * (unit / 2) * (1 - 2.0 * integers(2, *grid))
    zeros = integers(17, *grid) if kind.third else None  # GPTQ's reach 16
    return Int4(data.view(torch.int32), scale.to(kind.scale_dtype), zeros)
