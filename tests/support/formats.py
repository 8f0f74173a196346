"""Operands in every format, and their values, written apart from the reference's."""

import torch

from octile.formats import Quantized, read
from octile.scaled import E8M0, FP4, PER_ROW, PER_TENSOR, WHOLE, Scaled
from support.tensors import bits

# The formats that are not blocks of 128.
FORMAT_BLOCKS = {
    "per_row": PER_ROW,
    "per_tensor": PER_TENSOR,
    "mxfp8": (1, 32),
    "mxfp8_32x32": (32, 32),
    "mxfp4": (1, 32),
}
A_FORMATS = ("per_row", "per_tensor", "mxfp8", "mxfp8_32x32")
SCALE_DTYPES = ("float32", "bfloat16", "float16", "float8_e8m0fnu")


def is_mx(name):
    return name is not None and name.startswith("mx")


def elements(data):
    if data.dtype != FP4:
        return data.double()
    codes = torch.stack([bits(data) & 15, bits(data) >> 4], -1).flatten(-2).int()
    exponent, mantissa = codes >> 1 & 3, codes & 1
    halves = torch.where(exponent == 0, mantissa, (2 + mantissa) * 2**exponent // 2)
    return halves.double() * (0.5 - (codes >> 3))


def scale_values(scale):
    if scale.dtype != E8M0:
        return scale.double()
    byte = bits(scale).long()
    return ((byte - 127 + 1023) << 52).view(torch.float64).masked_fill(byte == 255, torch.nan)


def exact_values(operand):
    """In float64."""
    operand = read("operand", operand).unpack()
    if operand.record.needs_packing:  # runtime/formats/test_four_bit.py holds these to the manual
        return operand.values(torch.float64)
    block, values = operand.block, elements(operand.data)
    scale = scale_values(operand.scale)
    if block == PER_TENSOR:
        return values * scale.reshape(-1, *[1] * (values.dim() - 1))
    for dim, side in zip((-2, -1), block, strict=True):
        if side not in (1, WHOLE):
            scale = scale.repeat_interleave(side, dim).narrow(dim, 0, values.shape[dim])
    return values.mul_(scale)


def cast_by_rows(x):
    """The float64 values of a cast to e4m3 with one scale a row."""
    scale = x.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 448
    return (x / scale).float().to(torch.float8_e4m3fn).double() * scale


def narrowed_values(weight):
    """A 4-bit weight's, rounded to e4m3 under a power of two for each row."""
    weight = read("weight", weight).unpack()
    values = Quantized.values(weight, torch.float64)  # without a global scale
    unit = 2 ** values.abs().amax(-1, keepdim=True).clamp_min(1e-30).log2().floor() / 128
    rounded = (values / unit).float().to(torch.float8_e4m3fn).double()
    return rounded * unit * getattr(weight, "global_scale", 1)


def folding_bound(operand, group=()):
    """The most that folding changes each MXFP8 element under the index `group`, by the largest
    scale in its 128 columns and the group's largest magnitude there."""
    data, scale = operand
    if (known := read("operand", operand)).name != "mxfp8":
        return torch.zeros((), device=data.device).expand(known.shape)[group]
    byte = torch.nn.functional.pad(bits(scale), (0, -scale.shape[-1] % 4))
    largest = byte.unflatten(-1, (-1, 4)).amax(-1).repeat_interleave(4, -1)[..., : scale.shape[-1]]
    ones = torch.ones(data.shape, device=data.device).to(data.dtype)
    own = torch.zeros(data.shape, dtype=torch.float64, device=data.device)
    own[group] = exact_values(operand)[group]
    magnitudes = torch.nn.functional.pad(own.abs(), (0, -data.shape[-1] % 128))
    amax = magnitudes.unflatten(-1, (-1, 128)).amax(-1).repeat_interleave(128, -1)
    by_scale = exact_values((ones, largest.view(E8M0))) * 2**-10
    return by_scale.minimum(amax[..., : data.shape[-1]] * 2**-15)[group]


def expert(operand, index):
    if isinstance(operand, Quantized):
        return operand.with_scale_grid().map(lambda tensor: tensor[index])
    return Scaled(operand[0][index], operand[1][index])


def describe_operand(name, operand):
    data, scale, *_ = operand
    return (
        f"  {name}: {data.dtype} {tuple(data.shape)} by {data.stride()}, scales {scale.dtype} "
        f"{tuple(scale.shape)} by {scale.stride()} at {scale.data_ptr() % 16} past 16 bytes"
    )


def blame_columns(a, b, actual, wrong):
    """For a product of two matrices: the weight that each 32 columns of K seem to have had.

    It fits one wrong column of the result, and so one row of b, by least squares.
    """
    column = int(wrong.sum(0).argmax())
    terms = torch.nn.functional.pad(a * b[column], (0, -a.shape[1] % 32))
    terms, target = terms.unflatten(1, (-1, 32)).sum(2).cpu(), actual[:, [column]].double().cpu()
    if len(terms) <= terms.shape[1] or not (terms.isfinite().all() and target.isfinite().all()):
        return ""
    weights = torch.linalg.lstsq(terms, target).solution
    rest = float((terms @ weights - target).norm() / target.norm())
    shown = " ".join(f"{weight:.2f}" for weight in weights[:48, 0].tolist())
    return f"\n  in column {column}, each 32 of K weighs {shown}, which leaves {rest:.1%}"
