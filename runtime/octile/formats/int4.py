"""INT4 in groups, and its layouts in AWQ's, GPTQ's and compressed-tensors' checkpoints."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional

from octile._checks import check_bool, check_choice, check_int
from octile.errors import ArgumentError, UnsupportedError
from octile.formats.base import check_values, for_each_matrix
from octile.formats.four_bit import FourBit, PackedFourBit, padding_of
from octile.formats.nibbles import fresh, join_nibbles, split_nibbles
from octile.scaled import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    WHOLE,
    Block,
    ceil_div,
    check_devices,
    check_shaped,
    check_tensor,
    scale_shape,
)
from octile_gen.catalog.formats import FORMATS

if TYPE_CHECKING:
    from typing_extensions import Self

MIDDLE = 8  # the default zero point, which compressed-tensors adds to its signed codes
_LARGEST = 15
_MIDDLE_WORD = 0x88888888 - 2**32
_WORDS = (torch.int32,)

GptqVersion = Literal[1, 2, "gptqmodel"]
# What each version subtracts from each zero point, and then from each word of eight of them.
GPTQ_OFFSETS: dict[GptqVersion, tuple[int, int]] = {
    1: (1, 0),
    2: (0, 0),
    "gptqmodel": (0, 0x11111111),
}


@dataclasses.dataclass(eq=False, repr=False)
class Int4(FourBit):
    """A weight whose values are `(code - zero_point) * scale`, in groups of g along K.

    Attributes:
        data: int32 `[..., N, K / 8]`: unsigned codes, lowest nibble first.
        scale: `[..., N, K / g]` in bfloat16, float16 or float32. g is 32, 64, 128 or K.
        zero_point: uint8 in the shape of `scale`, or None for 8.
    """

    zero_point: Tensor | None = None

    record = FORMATS["int4"]
    name = record.name
    dtypes: ClassVar = {"data": _WORDS, "zero_point": (torch.uint8,)}
    blocks: ClassVar = ((1, 128), (1, 64), (1, 32), (1, WHOLE))
    checkpoint_suffixes = ("_packed", "_scale", "_zero_point")
    compressed_tensors = "pack-quantized"

    @classmethod
    def from_awq(cls, qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Self:
        """From AWQ's GEMM layout: `[K, N / 8]`, `[K / g, N / 8]` and `[K / g, N]`.

        All may be stacks of experts.
        """
        _check_stored(qweight, qzeros, scales, (1, 8))
        (data,) = for_each_matrix(lambda words: [_to_words(_awq_codes(words).T)], qweight)
        return cls(data, fresh(scales.mT), fresh(_awq_codes(qzeros).mT))

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        g_idx: Tensor | None = None,
        *,
        version: GptqVersion = 1,
    ) -> Self:
        """From GPTQ's layout: `[K / 8, N]`, `[K / g, N / 8]`, `[K / g, N]` and `[K]`.

        All may be stacks of experts. It waits for the GPU, to check `g_idx`.

        Args:
            g_idx: Each column's group. It is refused unless the groups are in order.
            version: 1 stores each zero point less 1. 2, which a config calls "gptq_v2", doesn't.
                "gptqmodel" is version 1 as GPTQModel writes it. That subtracts from whole words,
                so a zero point of 0 borrows from its neighbour.
        """
        check_choice("version", version, GPTQ_OFFSETS)
        offset, word_offset = GPTQ_OFFSETS[version]
        _check_stored(qweight, qzeros, scales, (8, 1))
        if g_idx is not None:
            check_order(g_idx, qweight.shape[:-2], 8 * qweight.shape[-2], scales.shape[-2])
        zeros = split_nibbles(qzeros + word_offset) + offset
        return cls(fresh(qweight.mT), fresh(scales.mT), fresh(zeros.mT))

    @classmethod
    def from_compressed_tensors(
        cls, packed: Tensor, scale: Tensor, zero_point: Tensor | None = None
    ) -> Self:
        """From `weight_packed`, `weight_scale` and `weight_zero_point` `[N / 8, K / g]`."""
        if zero_point is None:
            return cls(packed, scale)
        _check_matrices("scale", scale, FLOAT_DTYPES)
        *leading, rows, groups = scale.shape
        shape = (*leading, ceil_div(rows, 8), groups)
        check_shaped("zero_point", zero_point, _WORDS, shape, "a word for each eight rows of scale")
        return cls(packed, scale, fresh(split_nibbles(zero_point.mT).mT[..., :rows, :]))

    def to_awq(self) -> tuple[Tensor, Tensor, Tensor]:
        """The arguments of `from_awq`."""
        qzeros = _awq_words(self._stored_zeros("AWQ", 0, 8).mT)
        (qweight,) = for_each_matrix(lambda words: [_awq_words(split_nibbles(words).T)], self.data)
        return qweight, qzeros, fresh(self.scale.mT)

    def to_gptq(self, *, version: GptqVersion = 1) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The arguments of `from_gptq`."""
        check_choice("version", version, GPTQ_OFFSETS)
        offset, word_offset = GPTQ_OFFSETS[version]
        zeros = self._stored_zeros(f"version {version} of GPTQ", offset, 8)
        qzeros = _to_words(zeros.mT) - word_offset
        *leading, _, k = self.shape
        g_idx = _groups_in_order(k, self.scale.shape[-1], self.data.device).repeat(*leading, 1)
        return fresh(self.data.mT), qzeros, fresh(self.scale.mT), g_idx

    def to_compressed_tensors(self) -> tuple[Tensor, ...]:
        """The arguments of `from_compressed_tensors`, without a zero point that is absent."""
        if self.zero_point is None:
            return self.data, self.scale
        zeros = self._stored_zeros("compressed-tensors", 0, 1).mT
        words = _to_words(functional.pad(zeros, (0, -zeros.shape[-1] % 8)))
        return self.data, self.scale, fresh(words.mT)

    def _stored_zeros(self, layout: str, offset: int, row_multiple: int) -> Tensor:
        if (rows := self.shape[-2]) % row_multiple:
            raise ArgumentError(
                f"the weight has {rows} rows, but {layout} needs a multiple of {row_multiple}; "
                "use to_compressed_tensors"
            )
        zeros = self._zero_points() - offset  # 0 wraps to 255
        if not zeros.is_meta and (zeros > _LARGEST).any():
            raise ArgumentError(
                f"{layout} holds zero points from {offset} to {_LARGEST + offset}, but the weight "
                "has others; save it in the layout that it came from"
            )
        return zeros

    def _zero_points(self) -> Tensor:
        if self.zero_point is None:
            return torch.full_like(self.scale, MIDDLE, dtype=torch.uint8)
        return self.zero_point

    def fits(self, block: Block) -> bool:
        return self.columns_of(self.data) % block[1] == 0 and super().fits(block)

    def wanted_scale(self, block: Block) -> str:
        k = self.columns_of(self.data)
        return (
            f"K padded to a multiple of {block[1]}" if k % block[1] else super().wanted_scale(block)
        )

    def check_rest(self, name: str) -> None:
        if self.zero_point is not None:
            name = f"{name}'s zero_point"
            check_shaped(
                name, self.zero_point, (torch.uint8,), self.scale.shape, "that of its scale"
            )

    def packed_class(self) -> type[PackedFourBit]:
        padding = padding_of(self)  # it may be symbolic, and so no key
        return next(kind for kind in _PACKED if kind.padding == padding)

    @classmethod
    def zeros(cls, shape: Sequence[int], device: torch.device | str | None = None) -> Self:
        block = cls._block_for(shape[-1], None)
        data = torch.full(
            cls.data_shape(shape, block), _MIDDLE_WORD, dtype=torch.int32, device=device
        )
        scale = torch.ones(scale_shape(shape, block), dtype=torch.bfloat16, device=device)
        return cls(data, scale).with_block(block)

    @classmethod
    def quantize(cls, values: Tensor, group: int | None = None, *, symmetric: bool = True) -> Self:
        """Rounds to the nearest code. The scales are float16 for float16 values, else bfloat16.

        Args:
            group: 32, 64, 128, or -1 or K for whole rows. By default it is the largest of the first
                three that divides K, and else K.
            symmetric: False gives each group a zero point.
        """
        check_values(values, cls)
        check_bool("symmetric", symmetric)
        block = cls._block_for(values.shape[-1], group)
        dtype = torch.float16 if values.dtype == torch.float16 else torch.bfloat16
        width = values.shape[-1] if block[1] == WHOLE else block[1]

        def cast(matrix: Tensor) -> tuple[Tensor, ...]:
            groups = matrix.float().unflatten(-1, (-1, width))
            low, high = groups.aminmax(dim=-1, keepdim=True)
            low, high = low.clamp(max=0), high.clamp(min=0)
            if symmetric:
                high = torch.maximum(high, -low)
                low = -high
            scale = (high * (1 / _LARGEST) - low * (1 / _LARGEST)).to(dtype)
            step = scale.float().masked_fill(scale == 0, math.inf)
            zero = MIDDLE if symmetric else (-low / step).nan_to_num(0).round().clamp(0, _LARGEST)
            codes = ((groups / step).nan_to_num_(0).round_() + zero).clamp_(0, _LARGEST)
            zeros = [zero[..., 0].to(torch.uint8)] if isinstance(zero, Tensor) else []
            return _to_words(codes.flatten(-2).to(torch.uint8)), scale[..., 0], *zeros

        return cls(*for_each_matrix(cast, values.detach())).with_block(block)

    @classmethod
    def _block_for(cls, k: int, group: int | None) -> Block:
        blocks = [block for block in cls.blocks if k % block[1] == 0]
        if group is None:
            return blocks[0]
        check_int("group", group, WHOLE)
        if group != k and (1, group) not in blocks:
            raise ArgumentError(
                f"group is {group!r}, but for K = {k} it must be "
                f"{' or '.join(str(block[1]) for block in blocks)}, where -1 means whole rows"
            )
        return (1, group) if (1, group) in blocks else (1, WHOLE)

    def elements(self, dtype: torch.dtype) -> Tensor:
        codes, groups = split_nibbles(self.data).to(dtype), self.scale.shape[-1]
        by_group = codes.unflatten(-1, (groups, codes.shape[-1] // max(groups, 1)))
        return by_group.sub_(self._zero_points()[..., None]).flatten(-2)


@dataclasses.dataclass(eq=False, repr=False)
class PackedInt4(PackedFourBit):
    row_exponent: Tensor
    zero_point: Tensor | None = None

    published, record, name, blocks = Int4, Int4.record, Int4.name, Int4.blocks
    dtypes: ClassVar = {
        "data": _WORDS,
        "row_exponent": (torch.uint8,),
        "zero_point": (torch.uint8,),
    }

    @classmethod
    def _allocate_rest(cls, weight: Any, grid: tuple[int, ...]) -> list[Tensor]:
        zeros = [] if weight.zero_point is None else [weight.zero_point.new_empty(grid)]
        return super()._allocate_rest(weight, grid) + zeros


class PackedInt4Padded8(PackedInt4):
    padding = 8


class PackedInt4Padded16(PackedInt4):
    padding = 16


class PackedInt4Padded24(PackedInt4):
    padding = 24


_PACKED = (PackedInt4, PackedInt4Padded8, PackedInt4Padded16, PackedInt4Padded24)


def _to_words(codes: Tensor) -> Tensor:
    return join_nibbles(codes, torch.int32)


def _awq_codes(words: Tensor) -> Tensor:
    """A word's columns are in its nibbles 0, 4, 1, 5, 2, 6, 3 and 7."""
    return split_nibbles(words).unflatten(-1, (words.shape[-1], 2, 4)).mT.flatten(-3)


def _awq_words(codes: Tensor) -> Tensor:
    return _to_words(codes.unflatten(-1, (codes.shape[-1] // 8, 4, 2)).mT.flatten(-3))


def _check_matrices(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    check_tensor(name, tensor, dtypes)
    if tensor.dim() < 2:
        raise ArgumentError(
            f"{name} has shape {tuple(tensor.shape)}, but needs two dimensions or more"
        )


def _check_stored(qweight: Tensor, qzeros: Tensor, scales: Tensor, per_word: Block) -> None:
    """`per_word` has the codes that a word of `qweight` holds along K, and along N."""
    _check_matrices("qweight", qweight, _WORDS)
    _check_matrices("scales", scales, FLOAT_DTYPES)
    *leading, k, n = qweight.shape
    k, n, groups = k * per_word[0], n * per_word[1], scales.shape[-2]
    if k % 8 or n % 8:
        raise ArgumentError(f"qweight holds K = {k} and N = {n}, which must be multiples of 8")
    meaning = f"[K / g, N] for qweight of shape {tuple(qweight.shape)} in a 4-bit checkpoint"
    check_shaped("scales", scales, FLOAT_DTYPES, (*leading, groups, n), meaning)
    check_shaped("qzeros", qzeros, _WORDS, (*leading, groups, n // 8), "[K / g, N / 8], for 4 bits")
    check_devices("qweight", {"qweight": qweight, "qzeros": qzeros, "scales": scales})
    if groups != 1 and not any(k == groups * width for _, width in Int4.blocks):
        raise ArgumentError(
            f"scales has {groups} groups for K = {k}, but each group must have 32, 64 or 128 "
            "columns, or all K"
        )


def _groups_in_order(k: int, groups: int, device: torch.device) -> Tensor:
    return torch.arange(k, dtype=torch.int32, device=device) // (k // groups)


def check_order(g_idx: Tensor, leading: Sequence[int], k: int, groups: int) -> None:
    check_tensor("g_idx", g_idx, INDEX_DTYPES)
    if g_idx.numel() == 0 or g_idx.is_meta:  # loaders leave it empty where there is no reordering
        return
    if g_idx.shape != (k,):
        check_shaped("g_idx", g_idx, INDEX_DTYPES, (*leading, k), "a group for each column")
    if (g_idx != _groups_in_order(k, groups, g_idx.device)).any():
        raise UnsupportedError(
            "g_idx reorders the columns (desc_act, or act-order), but each group must be a run of "
            "columns; use a checkpoint quantized with desc_act=False or static_groups=True"
        )
