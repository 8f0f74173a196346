"""Which of a model's layers `convert` replaces, and why it leaves the others."""

import re
from collections import Counter, defaultdict
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.nn import Module, Parameter

from octile.errors import ArgumentError
from octile.hf import _stacked
from octile.hf._stored import holds_codes
from octile.nn._module import QuantizedModule
from octile.nn._operands import K_MULTIPLE
from octile.nn.experts import Experts, _torchtitan
from octile.nn.linear.layer import INPUT_SCALE_NAMES, STORED_NAMES
from octile.nn.linear.training import TrainableLinear
from octile.nn.weight import state as stored
from octile.nn.weight.tensor import QuantizedWeight
from octile.scaled import FLOAT_DTYPES

# Of transformers and compressed-tensors. Other subclasses may compute something else.
_QUANTIZED_LINEARS = ("FP8Linear", "FbgemmFp8Linear", "CompressedLinear", "Linear")
_ROUTER = re.compile(r"(^|[._])(router|gate)(\.|$)")
_STATE = (*(name for names in STORED_NAMES for name in names), *INPUT_SCALE_NAMES, "bias")


def choose(
    model: Module, patterns: list[str], k_multiple: int | None
) -> tuple[list[list[str]], dict[str, list[str]]]:
    """All the names of each layer to convert, and the layers to leave, by reason.

    `k_multiple` is what frozen layers need of their sizes, and None for trainable ones.
    """
    names_of: dict[Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, QuantizedModule):
            is_product = bool(k_multiple and module._unquantized())  # a merge leaves them so
        else:
            is_linear = isinstance(module, torch.nn.Linear)
            is_product = is_linear or _is_conv1d(module) or _holds_experts(name, module)
        if is_product and not _is_adapter_part(model, name):
            names_of[module].append(name)
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    spared = _spared(model)
    chosen, left = [], defaultdict(list)
    for layer, names in names_of.items():
        if any(matches(name, pattern) for name in names for pattern in patterns):
            reason: str | None = "matched by skip"
        elif layer in spared:
            reason = spared[layer]
        elif isinstance(layer, QuantizedModule):
            reason = _unsupported_merged_reason(layer, k_multiple or K_MULTIPLE)
        elif _is_conv1d(layer):
            reason = "Octile has no layer in place of transformers' Conv1D"
        elif _torchtitan.is_experts(layer):
            reason = _torchtitan.unsupported_reason(layer, trainable=k_multiple is None)
        elif not isinstance(layer, torch.nn.Linear):
            reason = _unsupported_experts_reason(layer, k_multiple, owners)
        elif state := quantized_state(layer):
            reason = (
                _unsupported_quantized_reason(layer, state)
                if k_multiple
                else "it is quantized already"
            )
        else:
            reason = _unsupported_reason(layer)
            if k_multiple and not reason:
                reason = _unsupported_inference_reason(layer, k_multiple, owners)
        if reason:
            left[reason].append(names[0] or "the model itself")
        else:
            chosen.append(names)
    return chosen, left


def matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def quantized_state(layer: Module) -> dict[str, torch.Tensor]:
    """The tensors of a linear layer that another library loaded quantized; else none."""
    state = {name: p.detach() for name, p in layer.named_parameters(recurse=False)}
    weights = [state[name] for name in STORED_NAMES[0] if name in state]
    is_quantized = weights and holds_codes(weights[0]) and state.keys() & STORED_NAMES[1]
    if is_quantized and type(layer).__name__ in _QUANTIZED_LINEARS and state.keys() <= {*_STATE}:
        return state
    return {}


def output_heads(model: Module) -> list[Module]:
    finders = [getattr(module, "get_output_embeddings", None) for module in model.modules()]
    return [head for find in finders if find and isinstance(head := find(), Module)]


def kept_unquantized(model: Any) -> list[str]:
    """A pretrained model's heads, what it keeps in float32, and its towers for images or sound."""
    head, kept = model.get_output_embeddings(), set(model._keep_in_fp32_modules or ())
    is_multimodal = "text_config" in model.config.sub_configs
    body = {*model.base_model.modules()} & {
        *(model.get_decoder() if is_multimodal else model).modules()
    }
    return [
        name
        for name, module in model.named_modules()
        if module is head
        or name.rpartition(".")[2] in kept
        or (module not in body and isinstance(module, torch.nn.Linear))
    ]


def _is_adapter_part(model: Module, name: str) -> bool:
    """Whether the named module is among the weights of one of PEFT's layers, such as `lora_A`."""
    module = model
    for part in name.split(".") if name else ():
        if hasattr(module, "adapter_layer_names") and part != "base_layer":
            return True
        module = module.get_submodule(part)
    return False


def _unsupported_merged_reason(layer: QuantizedModule, k_multiple: int) -> str | None:
    for weight in layer._unquantized().values():
        if type(weight) not in (Parameter, QuantizedWeight) or weight.is_meta:
            return "its merged weight is sharded or offloaded"
        if layer.arrangement.turned_shape(weight.shape)[-1] % k_multiple:
            return f"in_features is not a multiple of {k_multiple}"
    return None


def _unsupported_quantized_reason(
    layer: torch.nn.Linear, state: dict[str, torch.Tensor]
) -> str | None:
    if layer.in_features % K_MULTIPLE:
        return f"in_features is not a multiple of {K_MULTIPLE}"
    try:
        stored.read(stored.find(state, STORED_NAMES), (layer.out_features, layer.in_features))
    except ArgumentError as error:
        return str(error)
    return None


def _is_conv1d(module: Module) -> bool:
    """GPT-2's linear layer, which holds its weight transposed."""
    return type(module).__name__ == "Conv1D"


def _holds_experts(name: str, module: Module) -> bool:
    is_named = "expert" in f"{name} {type(module).__name__}".lower()
    is_stacked = _stacked.has_stacks(module) and (is_named or _stacked.is_stacked(module))
    return is_stacked or _torchtitan.is_experts(module)


def _spared(model: Module) -> dict[Module, str]:
    """What stays in high precision in a model with experts, or with quantized layers."""
    linears = {name: m for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    plain = {name: layer for name, layer in linears.items() if not quantized_state(layer)}
    experts: list[Any] = [
        m for m in model.modules() if _stacked.is_stacked(m) or isinstance(m, Experts)
    ]
    if len(plain) < len(linears) or any(
        hasattr(m, "block_size") and hasattr(m, "down_proj_scale_inv") for m in experts
    ):
        return dict.fromkeys(plain.values(), "its checkpoint left it unquantized")
    if not (experts or any(map(_torchtitan.is_experts, model.modules()))):
        return {}
    kept = [
        name for m in model.modules() for name in getattr(m, "_keep_in_fp32_modules", None) or ()
    ]
    spared: dict[Module, str] = {}
    for name, layer in plain.items():
        if _ROUTER.search(name):
            spared[layer] = "a router or a gate"
        elif any(matches(name, pattern) for pattern in kept):
            spared[layer] = "the model keeps it in float32"
    return spared | dict.fromkeys(output_heads(model), "an output head")


def _device_hook(layer: Module) -> Any:
    """accelerate's hook that only moves a layer's inputs to its device, if it has that."""
    hook: Any = vars(layer).get("_hf_hook")
    return hook if type(hook).__name__ == "AlignDevicesHook" and not hook.offload else None


def _has_hooks(layer: Module) -> bool:
    hooks = [value for name, value in vars(layer).items() if name.endswith("_hooks")]
    forward = vars(layer).get("forward")
    is_ours = getattr(forward, "func", None) is _stacked.trainable_forward
    return any(hooks) or (forward is not None and not (is_ours or _device_hook(layer)))


def _unsupported_experts_reason(
    module: Any, k_multiple: int | None, owners: Counter[int]
) -> str | None:
    if not _stacked.is_stacked(module):
        return "stacked experts without transformers' experts interface"
    if _has_hooks(module) or (k_multiple is None and _device_hook(module)):
        return "its hooks would be lost"
    if module.down_proj.dtype not in FLOAT_DTYPES and not hasattr(module, "down_proj_scale_inv"):
        return "its experts are quantized in another way"
    if reason := _stacked.unsupported_reason(
        module, k_multiple or K_MULTIPLE, trainable=k_multiple is None
    ):
        return reason
    if k_multiple and any(owners[id(p)] > 1 for p in module.parameters(recurse=False)):
        return "its weights are tied to another module's"
    return None


def _unsupported_reason(layer: torch.nn.Linear) -> str | None:
    if type(layer) not in (torch.nn.Linear, TrainableLinear):
        return f"a {type(layer).__name__} may compute something else, or be read by its parent"
    if _has_hooks(layer):
        return "its hooks would be lost"
    if layer._buffers or layer._modules or layer._parameters.keys() - {"weight", "bias"}:
        return "its other parameters, buffers or modules would be lost"
    if type(layer.weight) is not Parameter or layer.weight.dtype not in FLOAT_DTYPES:
        return "its weight is not a plain bfloat16, float16 or float32 parameter"
    return None


def _unsupported_inference_reason(
    layer: torch.nn.Linear, k_multiple: int, owners: Counter[int]
) -> str | None:
    if layer.weight.shape[1] % k_multiple:
        return f"in_features is not a multiple of {k_multiple}"
    if owners[id(layer.weight)] > 1:
        return "its weight is tied to another module's"
    return None
