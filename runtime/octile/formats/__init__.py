"""The formats, and the reading of a caller's operand as one of them.

A call reads each operand once. From there on it asks the instance, and tests for no format.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octile.errors import ArgumentError, ArgumentTypeError
from octile.formats.base import BYTES, HELD_AS_BYTES
from octile.formats.base import CLASSES as CLASSES
from octile.formats.base import Quantized as Quantized
from octile.formats.fp8 import BlockFp8, PerRow, PerTensor
from octile.formats.int4 import Int4
from octile.formats.mxfp4 import Mxfp4, PackedMxfp4
from octile.formats.mxfp8 import Mxfp8
from octile.formats.nvfp4 import Nvfp4 as Nvfp4
from octile.scaled import FP4, WHOLE, Block, Operand, Scaled, check_dtype, check_tensor

FORMATS: dict[str, type[Quantized]] = {
    each.name: each for each in (BlockFp8, PerRow, PerTensor, Mxfp8, Mxfp4, Int4, Nvfp4)
}
# Types and shapes tell these apart, so a plain `(data, scale)` is read as the first that fits.
PAIR_FORMATS = (BlockFp8, Mxfp8, PerRow, PerTensor, Mxfp4, PackedMxfp4)
_PAIR_DTYPES = {
    part: tuple(dict.fromkeys(dtype for kind in PAIR_FORMATS for dtype in kind.dtypes[part]))
    for part in ("data", "scale")
}

Weight = Operand | Quantized


class Packed(NamedTuple):
    """A weight from `octile.pack`. Its layout may change between releases, so never store it.

    Both tensors start with the weight's experts, if it has any, and may be moved or sliced there.
    """

    data: Tensor
    scale: Tensor

    def unpack(self) -> Scaled:
        """The same values as a pair in one of the published formats."""
        return Scaled(*read("the packed weight", self).unpack())


def format_named(name: object) -> type[Quantized]:
    if not isinstance(name, str) or name not in FORMATS:
        raise ArgumentError(f"format is {name!r}; use one of {', '.join(map(repr, FORMATS))}")
    return FORMATS[name]


def read(name: str, operand: object, accepts: Callable[[Block], bool] = bool) -> Quantized:
    """Checks a pair or an instance, and gives a new instance with a block that the call `accepts`.

    Nothing here reads a stride or an address, so it also serves fake tensors.
    """
    return _first_fit(name, candidates(name, operand), accepts)


def read_input(name: str, operand: object, accepts: Callable[[Block], bool]) -> Quantized:
    """`read` for a GEMM's `a`."""
    found = candidates(name, operand)
    if not found[0].for_inputs:
        raise ArgumentTypeError(
            f"{name} is {found[0].name.upper()}, which only a weight may be; quantize it to FP8"
        )
    return _first_fit(name, found, accepts)


def along_k(block: Block) -> bool:
    """Whether a GEMM takes the block."""
    return block[1] != 1


def by_rows(block: Block) -> bool:
    """Whether a GEMM takes the block where any row may start a new group."""
    return along_k(block) and block[0] in (1, WHOLE)


def read_weight(
    name: str, operand: object, accepts: Callable[[Block], bool] = along_k
) -> Quantized:
    """`read` for a GEMM's `b`."""
    found = candidates(name, operand)
    check_dtype(f"{name}'s data", found[0].data.dtype, found[0].dtypes["data"][:1])
    return _first_fit(name, found, accepts, is_weight=True)


def from_stored(name: str, data: Tensor, scale: Tensor) -> Quantized:
    """`read_weight` for a checkpoint's pair, where a vector may hold one scale for each row."""
    if data.dim() == 2 and scale.dim() == 1 and len(scale) > 1:
        scale = scale[:, None]
    typed = [kind.from_bytes(data, scale) for kind in PAIR_FORMATS]
    fitting = (each for each in typed if each.data.dtype in each.dtypes["data"])
    return read_weight(name, tuple(next(fitting, typed[0])))


def candidates(name: str, operand: object) -> list[Quantized]:
    """The operand in each class that its data's type allows, with its shapes still unchecked."""
    tensors: Sequence[Any]
    kinds: Sequence[type[Quantized]]
    if isinstance(operand, Quantized):
        kinds, allowed = (type(operand),), operand.dtypes
        tensors = [getattr(operand, part) for part in allowed]
        if tensors[-1] is None and hasattr(type(operand), [*allowed][-1]):  # it has a default
            tensors = tensors[:-1]
    elif isinstance(operand, (tuple, list)) and len(operand) == 2:
        kinds, allowed, tensors = PAIR_FORMATS, _PAIR_DTYPES, operand
        _check_is_pair(name, *operand)
    else:
        raise ArgumentTypeError(
            f"{name} must be a pair (data, scale), such as octile.quantize returns, or an "
            f"octile.Int4 or octile.Nvfp4, not {type(operand).__name__}"
        )
    data = tensors[0]
    for (part, dtypes), tensor in zip(allowed.items(), tensors, strict=False):
        _check_part(f"{name}'s {part}", tensor, dtypes)
        if tensor.device != data.device:
            raise ArgumentError(
                f"{name}'s data is on {data.device} but its {part} is on {tensor.device}; "
                "move them to one device"
            )
    if data.dim() < 2:
        raise ArgumentError(
            f"{name}'s data has shape {tuple(data.shape)}, but needs two dimensions or more; "
            "for one row, index the data and the scale with [None]"
        )
    found = [kind(*tensors) for kind in kinds if data.dtype in kind.dtypes["data"]]
    if not any(each.scale.dtype in each.dtypes["scale"] for each in found):
        wanted = " or ".join(map(str, found[0].dtypes["scale"]))
        raise ArgumentTypeError(
            f"{name}'s scale is {tensors[1].dtype}, but {found[0].name.upper()} data needs {wanted}"
        )
    return found


def _check_is_pair(name: str, data: object, scale: object) -> None:
    if not (isinstance(data, Tensor) and isinstance(scale, Tensor)):
        return
    if data.dtype == torch.int32:
        raise ArgumentTypeError(
            f"{name}'s data is torch.int32; if it is INT4, pass octile.Int4(data, scale)"
        )
    if data.dtype == FP4 and scale.dtype == torch.float8_e4m3fn:
        raise ArgumentTypeError(
            f"{name}'s scale is {scale.dtype}, as in NVFP4; pass "
            "octile.Nvfp4(data, scale, global_scale)"
        )


def _check_part(name: str, tensor: object, dtypes: Sequence[torch.dtype]) -> None:
    if isinstance(tensor, Tensor) and tensor.dtype in BYTES:
        for dtype in dtypes:
            if dtype in HELD_AS_BYTES:
                raise ArgumentTypeError(
                    f"{name} is {tensor.dtype}; if those are the bytes of {dtype} values, "
                    f"pass .view({dtype})"
                )
    check_tensor(name, tensor, dtypes)


def _first_fit(
    name: str, found: list[Quantized], accepts: Callable[[Block], bool], is_weight: bool = False
) -> Quantized:
    """A single row fits blocks of any height. A weight takes its usual one, and all else 1."""
    tried = []
    for each in found:
        blocks = each.blocks if is_weight else sorted(each.blocks, key=lambda block: block[0] != 1)
        for block in filter(accepts, blocks):
            if each.scale.dtype in each.dtypes["scale"] and each.fits(block):
                each.with_block(block).check_rest(name)
                return each
            tried.append((each, block))
    first, wanted = found[0], [each.wanted_scale(b) for each, b in tried if not each.is_packed]
    kind = "" if first.for_inputs else f"{first.name.upper()} "
    raise ArgumentError(
        f"{name}'s scale has shape {tuple(first.scale.shape)} and type {first.scale.dtype}, but "
        f"{kind}data of shape {tuple(first.data.shape)} needs "
        + (" or ".join(wanted) or "another format for this call")
    )
