"""Turns a layer's tensors into GEMM operands."""

import dataclasses
import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

import octile
from octile._native.abi import Layout
from octile._native.chain import Chain
from octile._native.launch import Launch, repeat
from octile.errors import ArgumentError
from octile.formats import CLASSES, Quantized, from_stored
from octile.ops.cast import reference
from octile.ops.cast import spec as cast_spec
from octile.ops.cast.launch import prepare as prepare_cast
from octile.ops.cast.spec import CastSpec
from octile.ops.gemm.call import Call, check_call
from octile.ops.gemm.launch import prepare as prepare_gemm
from octile.ops.pack import pack_weight
from octile.ops.registry import define
from octile.ops.tracing import PLAIN_TYPES, check_local, is_tracing
from octile.options import Options
from octile.scaled import FLOAT_DTYPES, Scaled, ceil_div, check_tensor, round_up, scale_shape

K_MULTIPLE = 16


def typed(weight: Sequence[Tensor], layout: str | None) -> Quantized:
    """A weight from an operator's arguments: its tensors, and its class's name unless a pair."""
    return CLASSES[layout].from_bytes(*weight) if layout else from_stored("weight", *weight)


def runnable(weight: Sequence[Tensor], layout: str | None) -> Quantized:
    """`typed`, packed for this one call if it is a layer's 4-bit weight that isn't packed yet.

    FSDP2 and offloading deliver those. Packing costs far less than that delivery did.
    """
    given = typed(weight, layout)
    return pack_weight(given) if layout and given.bits == 4 and not given.is_packed else given


def without_constant_b(options: Options | None) -> Options | None:
    """For a weight that was packed just now, which a kernel must therefore not load early."""
    return options and dataclasses.replace(options, constant_b=False)


def features_of(data: Tensor, layout: str | None) -> int:
    """K. In a pair, anything but FP8 holds two FP4 values in a byte."""
    if layout:
        return CLASSES[layout].columns_of(data)
    return data.shape[-1] * (1 if data.dtype == torch.float8_e4m3fn else 2)


def transposes_exactly(weight: Sequence[Tensor]) -> bool:
    """Whether it is FP8 in 128x128 blocks, the only weight whose transpose is a weight too."""
    data, scale = weight[:2]
    is_fp8 = data.dtype == torch.float8_e4m3fn and scale.is_floating_point() and len(weight) == 2
    return is_fp8 and scale.shape == scale_shape(data.shape, (128, 128))


def as_matrix(x: Tensor, weight: Tensor, in_features: int) -> Tensor:
    """A layer's input, with one token a row."""
    check_input(x, weight, in_features)
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def check_input(x: Tensor, weight: Tensor, in_features: int) -> None:
    check_tensor("x", x, FLOAT_DTYPES)
    check_local("x", x)
    if x.device != weight.device:
        raise ArgumentError(
            f"x is on {x.device} but the weight is on {weight.device}; move them to one device"
            + (", and load the weight first" if weight.is_meta else "")
        )
    check_features(x, in_features)


def check_features(x: Tensor, in_features: int) -> None:
    if x.dim() == 0 or x.shape[-1] != in_features:
        raise ArgumentError(
            f"x has shape {tuple(x.shape)}, but must end in the layer's {in_features} in_features"
        )


def result_dtype(x: Tensor) -> torch.dtype:
    """What `torch.nn.Linear` would return: autocast's type where that is on, else x's."""
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def cast(x: Tensor, block_rows: int, plain: bool, transposed: bool) -> list[Tensor]:
    """The data and scale of `x`, if `plain`, then of `x.T` if `transposed`, from one read.

    Each operand's K is padded with zeros to the GEMM's multiple, which adds no block. With 1x128
    blocks, the scale of `x.T` is flat, for `sum_over_tokens`: as a matrix it would have one column
    up to 128 tokens, and PyTorch compiles a separate graph for a dimension of size 1.
    """
    # One operator, so that no graph depends on whether there is padding.
    if is_tracing() or type(x) not in PLAIN_TYPES:
        tensors: list[Tensor] = torch.ops.octile.cast_operands(x, block_rows, plain, transposed)
        return tensors
    return _cast(x, block_rows, plain, transposed)


def _cast(x: Tensor, block_rows: int, plain: bool, transposed: bool) -> list[Tensor]:
    key = ("cast_operands", x.numel(), block_rows, plain, transposed)
    if results := repeat(key, (x,)):
        return [*results]
    if not (plain or transposed):
        return []
    if x.is_cuda and x.numel():
        steps = Steps()
        return [*steps.run(key, [x], [[x]], steps.cast(x, block_rows, plain, transposed))]
    tensors = _allocate(x, block_rows, plain, transposed)
    spec, paddings = _plan_cast(x, block_rows, plain, transposed, tensors)
    for padding in paddings:
        padding.zero_()
    reference.compute(spec)
    return tensors


class Steps:
    """Collects the launches of a `Chain`. The tensors that they write hold nothing until `run`."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self._paddings: list[Tensor] = []

    def cast(
        self,
        x: Tensor,
        block_rows: int,
        plain: bool,
        transposed: bool,
        kept: Sequence[Tensor] = (),
    ) -> list[Tensor]:
        """The transposed cast goes into `kept`, if that is given."""
        tensors = [*_allocate(x, block_rows, plain, transposed and not kept), *kept]
        spec, paddings = _plan_cast(x, block_rows, plain, transposed, tensors)
        self.launches.append(prepare_cast(spec))
        self._paddings += paddings
        return tensors

    def multiply(self, a: Scaled, b: Scaled, out: Tensor, bias: Tensor | None = None) -> None:
        call = Call(Layout.DENSE, a, b, bias, out=out)
        self.launches.append(prepare_gemm(call, check_call(call), out))

    def run(
        self,
        key: Hashable,
        inputs: Sequence[Tensor],
        views: Sequence[Sequence[Tensor]],
        results: Sequence[Tensor],
    ) -> Sequence[Tensor]:
        return Chain(inputs, views, results, self.launches, self._paddings).first(key)


def _plan_cast(
    x: Tensor, block_rows: int, plain: bool, transposed: bool, tensors: Sequence[Tensor]
) -> tuple[CastSpec, list[Tensor]]:
    """The checked cast into the results of `cast`, and their padding, which it leaves."""
    outs, paddings = [], []
    for i, k in enumerate([x.shape[1]] * plain + [x.shape[0]] * transposed):
        data, scale = operand(*tensors[2 * i : 2 * i + 2])
        outs.append(Scaled(data[:, :k], scale))
        paddings += [data[:, k:]] if data.shape[1] > k else []
    block, recipe = (block_rows, 128), (torch.float8_e4m3fn, None)
    if plain and transposed:
        spec = cast_spec.quantize_both(x, (outs[0], outs[1].T), block, *recipe)
    elif plain:
        spec = cast_spec.quantize(x, outs[0], block, *recipe, None)
    else:
        spec = cast_spec.quantize(x, outs[0].T, (128, block_rows), *recipe, None)
    return spec, paddings


def sum_over_tokens(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype
) -> Tensor:
    """The product of two transposed casts with 1x128 blocks."""
    if is_tracing():
        product: Tensor = torch.ops.octile.sum_over_tokens(a, a_scale, b, b_scale, dtype)
        return product
    return octile.gemm(operand(a, a_scale), operand(b, b_scale), out_dtype=dtype)


def bias_gradient(dy: Tensor, dtype: torch.dtype) -> Tensor:
    """A sum into dy's own type is computed in float32 too, and takes one launch less."""
    rows = dy if dy.dim() == 2 else dy.reshape(-1, dy.shape[-1])
    return rows.sum(0) if dtype == dy.dtype else rows.sum(0, dtype=torch.float32).to(dtype)


def _allocate(x: Tensor, block_rows: int, plain: bool, transposed: bool) -> list[Tensor]:
    layouts = cast_layouts(x.shape, block_rows, plain, transposed)
    return [x.new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in layouts]


def cast_layouts(
    shape: Sequence[int], block_rows: int, plain: bool, transposed: bool
) -> list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]:
    """The shapes, strides and types of the results of `cast`, for an `x` of this shape."""
    layouts: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]] = []
    for is_transposed in [False] * plain + [True] * transposed:
        rows, k = shape[::-1] if is_transposed else shape
        padded, grid = round_up(k, K_MULTIPLE), (ceil_div(rows, block_rows), ceil_div(k, 128))
        layouts.append(((rows, padded), (padded, 1), torch.float8_e4m3fn))
        if block_rows > 1:
            layouts.append((grid, (grid[1], 1), torch.float32))
        elif is_transposed:
            layouts.append(((grid[0] * grid[1],), (1,), torch.float32))
        else:  # the layout that the GEMM loads fastest
            layouts.append((grid, (1, round_up(rows, 4)), torch.float32))
    return layouts


def operand(data: Tensor, scale: Tensor) -> Scaled:
    """One of `cast`'s results, as a GEMM takes it."""
    if scale.dim() == 1:
        scale = scale.view(ceil_div(data.shape[1], 128), data.shape[0]).T
    return Scaled(data, scale)


define(
    "cast_operands(Tensor x, int block_rows, bool plain, bool transposed) -> Tensor[]",
    _cast,
    _allocate,
)
define(
    "sum_over_tokens(Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, ScalarType dtype)"
    " -> Tensor",
    sum_over_tokens,
    lambda a, a_scale, b, b_scale, dtype: a.new_empty((a.shape[0], b.shape[0]), dtype=dtype),
)
