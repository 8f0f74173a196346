"""DeepGEMM's three FP8 products.

Two of its arguments change no result on Hopper, and are accepted for that reason: `compiled_dims`
steers its compiler, and `disable_ue8m0_cast` concerns Blackwell's packed scales.
"""

import functools
import math
import re
from collections.abc import Callable
from typing import ParamSpec

import torch
from torch import Tensor

import octile
from octile.deep_gemm import _settings
from octile.deep_gemm._recipes import Recipe, check_scale, check_unstated, stated_blocks
from octile.deep_gemm.utils.layout import get_mk_alignment_for_contiguous_layout
from octile.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from octile.formats import candidates
from octile.scaled import FLOAT_DTYPES, Operand, check_tensor

_LARGEST_INDICES_ALIGNMENT = 128
_CALLERS_NAMES = {"out": "d", "counts": "masked_m", "ends": "grouped_layout"}
_Arguments = ParamSpec("_Arguments")


def _with_callers_names(function: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """Makes errors name the arguments as DeepGEMM does."""

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> None:
        try:
            function(*arguments, **keywords)
        except (ArgumentError, ArgumentTypeError) as error:
            error.args = (
                re.sub(r"^\w+", lambda word: _CALLERS_NAMES.get(word[0], word[0]), str(error)),
            )
            raise

    return call


@_with_callers_names
def fp8_gemm_nt(
    a: Operand,
    b: Operand,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`d = a @ b.T`, plus `c` if it is given. `c` may be `d`."""
    _check_operands(a, b, d, recipe, recipe_a, recipe_b)
    if c is None or c is d:
        octile.gemm(a, b, out=d, accumulate=c is d, options=_settings.current_options())
        return
    check_tensor("c", c, (d.dtype,))
    if c.shape != d.shape:
        raise ArgumentError(f"c has shape {tuple(c.shape)}, but must match d's {tuple(d.shape)}")
    # Summing into a copy keeps `d` as it was if the operands are refused.
    total = c.clone(memory_format=torch.contiguous_format)
    d.copy_(octile.gemm(a, b, out=total, accumulate=True, options=_settings.current_options()))


@_with_callers_names
def m_grouped_fp8_gemm_nt_contiguous(
    a: Operand,
    b: Operand,
    d: Tensor,
    grouped_layout: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool | None = None,
    expected_m_for_psum_layout: int | None = None,
    *,
    m_indices: Tensor | None = None,
) -> None:
    """A grouped product over rows that are padded to the alignment in force.

    `grouped_layout`, once named `m_indices`, holds each row's group, or with `use_psum_layout`
    each group's end. There, `ensure_zero_padding` multiplies the padding rows too, so that zeros
    in `a` give zeros in `d`; without it they stay untouched. It is true by default, unless
    `install` was told otherwise.
    """
    _check_operands(a, b, d, recipe, recipe_a, recipe_b)
    layout = m_indices if grouped_layout is None else grouped_layout
    if layout is None or (grouped_layout is not None and m_indices is not None):
        raise ArgumentError("pass exactly one of grouped_layout and its older name m_indices")
    check_tensor("grouped_layout", layout, (torch.int32,))
    alignment = get_mk_alignment_for_contiguous_layout()
    groups: octile.Indices | octile.Offsets
    if not use_psum_layout:
        groups = octile.Indices(layout, math.gcd(alignment, _LARGEST_INDICES_ALIGNMENT))
    elif _settings.zero_padding if ensure_zero_padding is None else ensure_zero_padding:
        groups = octile.Offsets(layout + -layout % alignment, alignment)
    else:
        groups = octile.Offsets(layout, alignment)
    options = _settings.current_options()
    octile.grouped_gemm(a, b, groups, out=d, expected_m=expected_m_for_psum_layout, options=options)


@_with_callers_names
def m_grouped_fp8_gemm_nt_masked(
    a: Operand,
    b: Operand,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    *,
    enable_overlap: bool = False,
    max_block_n: int = 256,
    signal: Tensor | None = None,
) -> None:
    """`d[g, :masked_m[g]] = a[g, :masked_m[g]] @ b[g].T`. The last three arguments are SGLang's."""
    if enable_overlap or signal is not None or max_block_n < 256:
        raise UnsupportedError(
            "enable_overlap, signal and a smaller max_block_n ask for a signal per finished tile, "
            "which Octile's kernels don't send; turn off the engine's single-batch overlap"
        )
    _check_operands(a, b, d, recipe, recipe_a, recipe_b)
    groups, options = octile.Masked(masked_m), _settings.current_options()
    octile.grouped_gemm(a, b, groups, out=d, expected_m=expected_m, options=options)


def _check_operands(
    a: Operand, b: Operand, d: Tensor, recipe: Recipe, recipe_a: Recipe, recipe_b: Recipe
) -> None:
    check_tensor("d", d, FLOAT_DTYPES)
    blocks = stated_blocks(recipe, recipe_a, recipe_b)
    if blocks is not None:
        for name, operand, block in (("a", a, blocks[0]), ("b", b, blocks[1])):
            read = candidates(name, operand)[0]
            check_scale(f"{name}'s scale", read.scale, read.data.shape, block)
    else:
        check_unstated("a", a)
        check_unstated("b", b)
