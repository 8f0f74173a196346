"""The alignment of groups and the layout of scales."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octile.deep_gemm import _original
from octile.deep_gemm._recipes import as_block, check_scale
from octile.errors import ArgumentError
from octile.scaled import check_tensor, round_up

_HOPPER_ALIGNMENT = 128
_ALIGNMENT_STEP = 16
_TMA_BYTES = 16

_alignment = _HOPPER_ALIGNMENT


def get_mk_alignment_for_contiguous_layout() -> int:
    """The multiple of rows on which the groups of a contiguous layout start."""
    return _alignment


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    global _alignment
    if not isinstance(new_value, int) or new_value <= 0 or new_value % _ALIGNMENT_STEP:
        raise ArgumentError(
            f"the alignment is {new_value!r}, but must be a positive multiple of {_ALIGNMENT_STEP}"
        )
    _alignment = new_value
    _original.pass_on("set_mk_alignment_for_contiguous_layout", new_value)


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """DeepGEMM's alignment on Hopper, which depends on neither argument."""
    return _HOPPER_ALIGNMENT


def get_recommended_mk_alignment_for_contiguous_layout(
    use_psum_layout: bool, expected_m: int, expected_k: int, expected_num_groups: int
) -> int:
    """The opt-in rule proposed for DeepGEMM; `octile.recommended_alignment` is Octile's own."""
    if not use_psum_layout and expected_num_groups == 4 and expected_m == 128 and expected_k <= 256:
        return 64
    return get_theoretical_mk_alignment_for_contiguous_layout(expected_m)


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """`x` elements, rounded up to a whole number of 16 bytes."""
    if element_size <= 0 or _TMA_BYTES % element_size:
        raise ArgumentError(f"element_size is {element_size}, but must divide {_TMA_BYTES}")
    return round_up(x, _TMA_BYTES // element_size)


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """The scales with stride 1 along their rows and aligned columns; `sf` if it is so already."""
    check_tensor("sf", sf, (torch.float32,))
    if sf.dim() not in (2, 3):
        raise ArgumentError(f"sf has shape {tuple(sf.shape)}, but needs two or three dimensions")
    pitch = get_tma_aligned_size(sf.shape[-2], sf.element_size())
    strides = (pitch * sf.shape[-1], 1, pitch)[-sf.dim() :]
    if sf.stride() == strides:
        return sf
    return sf.new_empty_strided(sf.shape, strides).copy_(sf)


def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
) -> Tensor:
    """Checks the scales of an `[mn, k]` operand and returns them in the layout that loads fastest.

    `recipe` is the operand's block, or the product's `(m, n, k)`, of which `is_sfa` picks a side.
    """
    if isinstance(recipe, Sequence) and len(recipe) == 3:
        recipe = (recipe[0] if is_sfa else recipe[1], recipe[2])
    block = as_block(recipe)
    check_scale("sf", sf, (mn, k) if num_groups is None else (num_groups, mn, k), block)
    return get_mn_major_tma_aligned_tensor(sf) if block[0] == 1 else sf


__getattr__ = _original.getter(__name__)
