"""DeepGEMM's recipes, which state the scale blocks that Octile infers from shapes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octile.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from octile.formats import candidates, read
from octile.scaled import Block, Operand, check_tensor, scale_shape

Recipe = Sequence[int] | None

_BLOCKS = ((1, 128), (128, 128))


def stated_blocks(recipe: Recipe, recipe_a: Recipe, recipe_b: Recipe) -> tuple[Block, Block] | None:
    """The blocks of `a` and `b`, from either spelling; None if the caller states none."""
    if recipe is None and recipe_a is None and recipe_b is None:
        return None
    if isinstance(recipe, Sequence) and len(recipe) == 3 and recipe_a is None and recipe_b is None:
        return as_block((recipe[0], recipe[2])), as_block((recipe[1], recipe[2]))
    if recipe is None and recipe_a is not None and recipe_b is not None:
        return as_block(recipe_a), as_block(recipe_b)
    raise ArgumentError(
        f"got recipe={recipe}, recipe_a={recipe_a} and recipe_b={recipe_b}; pass either "
        "recipe=(m, n, k), or both recipe_a=(m, k) and recipe_b=(n, k)"
    )


def as_block(recipe: Sequence[int]) -> Block:
    if not isinstance(recipe, Sequence):
        raise ArgumentTypeError(f"a recipe must be a tuple such as (1, 128), not {recipe!r}")
    if tuple(recipe) not in _BLOCKS:
        raise UnsupportedError(
            f"the recipe asks for scale blocks of {tuple(recipe)}, "
            "but Hopper's GEMMs take (1, 128) or (128, 128)"
        )
    return recipe[0], recipe[1]


def check_scale(name: str, scale: Tensor, data_shape: Sequence[int], block: Block) -> None:
    """Raises unless `scale` holds one float for each `block` of the data."""
    check_tensor(name, scale, (torch.float32,))
    expected = scale_shape(data_shape, block)
    if tuple(scale.shape) != expected:
        raise ArgumentError(
            f"{name} has shape {tuple(scale.shape)}, but the recipe's {block[0]}x{block[1]} "
            f"blocks over {tuple(data_shape)} need {expected}"
        )


def check_unstated(name: str, operand: Operand) -> None:
    """Refuses Octile's other formats: in DeepGEMM's calls, such scales are a mistake."""
    try:
        data, scale = operand
        # One column is also what scales for each row and for the tensor have.
        if scale.dtype == torch.float32 and scale.dim() == data.dim() and scale.size(-1) > 1:
            return
    except (AttributeError, IndexError, TypeError, ValueError):
        pass  # the checks below name the fault
    check_tensor(f"{name}'s scale", candidates(name, operand)[0].scale, (torch.float32,))
    read(name, operand, lambda block: block in _BLOCKS)
