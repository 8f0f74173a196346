"""transformers' conversions between a file's keys and a model's, as Octile chooses them.

Other libraries read quantized experts only if the file holds them one by one. So a new checkpoint
does wherever transformers can stack them again, even if its source held them stacked.
"""

from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    PrefixChange,
    Transpose,
    WeightConverter,
    revert_weight_conversion,
)


def for_saving(model: Any, config: dict[str, Any], is_new: bool) -> list[Any]:
    """The conversions that will load the checkpoint. With `is_new`, Octile chose its format."""
    usual = get_model_conversion_mapping(model, add_legacy=False)
    usual = [each for each in usual if not isinstance(each, PrefixChange)]
    used = getattr(model, "_weight_conversions", None)
    if used is None:
        used = usual
    elif is_new and any(map(_stacks, usual)) and not any(map(_stacks, used)):
        used = [each for each in used if isinstance(each, PrefixChange)] + usual
    if config.get("quant_method") == "compressed-tensors" and not any(map(_stacks, used)):
        return used + for_llama_4(model)
    return list(used)


def revert(model: Any, conversions: list[Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """From the model's keys to the file's. transformers looks for the conversions on the model."""
    own, model._weight_conversions = getattr(model, "_weight_conversions", None), conversions
    try:
        return revert_weight_conversion(model, tensors)
    finally:
        model._weight_conversions = own


def takes_experts_one_by_one(model: Any) -> bool:
    return any(map(_stacks, get_model_conversion_mapping(model, add_legacy=False)))


def for_llama_4(model: Any) -> list[Any]:
    """Converters that stack Llama 4's experts, which compressed-tensors stores one by one."""
    if not any(type(module).__name__ == "Llama4TextExperts" for module in model.modules()):
        return []
    gate, up, down = (f"experts.*.{name}_proj.weight" for name in ("gate", "up", "down"))
    stack, turn = MergeModulelist(0), Transpose(1, 2)
    return [
        WeightConverter([gate, up], "experts.gate_up_proj", [stack, Concatenate(1), turn]),
        WeightConverter(down, "experts.down_proj", [stack, turn]),
    ]


def _stacks(conversion: Any) -> bool:
    return any(isinstance(each, MergeModulelist) for each in getattr(conversion, "operations", ()))
