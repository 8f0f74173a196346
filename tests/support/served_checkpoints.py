"""Checkpoints in each layout that the vLLM plugin takes, written tensor by tensor."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

import octile
from octile.scaled import FP4
from support.tiny_models import edited_config

_QUANTIZED = re.compile(r"_proj(_with_mqa)?\.weight$")
_IGNORED = ["lm_head", r"re:.*mlp\.gate$"]


class Layout(NamedTuple):
    config: dict
    cast: Callable  # from values to the weight, and its tensors in the file by their last names


def _block(values, name="weight_scale_inv"):
    pair = octile.quantize(values, (128, 128))
    return pair, {"weight": pair.data, name: pair.scale}


def _channel(values, shape=(-1, 1)):
    data, scale = octile.quantize(values, (1, -1))
    return (data, scale), {"weight": data, "weight_scale": scale.view(shape)}


def _tensor(values):
    scale = values.float().abs().max() / 448
    data = (values.float() / scale).to(torch.float8_e4m3fn)
    input_scale = torch.tensor(0.05, dtype=torch.float32)
    return (data, scale), {"weight": data, "weight_scale": scale, "input_scale": input_scale}


def _mx(values, dtype):
    data, scale = pair = octile.quantize(values, (1, 32), dtype=dtype)
    stored = {"weight_packed": data.view(torch.uint8)} if dtype == FP4 else {"weight": data}
    return pair, stored | {"weight_scale": scale.view(torch.uint8)}


def _nvfp4(values, is_modelopt):
    data, scale, factor = octile.Nvfp4.quantize(values)
    factor = factor * (0.75 + values.float().abs().max() % 0.25)  # not just a power of two
    weight = octile.Nvfp4(data, scale, factor)
    data, one = data.view(torch.uint8), torch.ones((), dtype=torch.float32)
    if is_modelopt:
        stored = {"weight": data, "weight_scale_2": factor.view(()), "input_scale": one / 256}
    else:
        stored = {"weight_packed": data, "weight_global_scale": 1 / factor.view(1)}
        stored["input_global_scale"] = 256 * one.view(1)
    return weight, stored | {"weight_scale": scale}


def _compressed(format, weights, inputs, cast):
    group = {"format": format, "weights": weights, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "format": format, "ignore": _IGNORED}
    return Layout(config | {"config_groups": {"all": group | {"targets": ["Linear"]}}}, cast)


def _compressed_int4(group, symmetric):
    def cast(values):
        weight = octile.Int4.quantize(values, group, symmetric=symmetric)
        names = "weight_packed", "weight_scale", "weight_zero_point"
        stored = dict(zip(names, weight.to_compressed_tensors(), strict=False))
        return weight, stored | {"weight_shape": torch.tensor(values.shape)}

    sizes = {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
    weights = {"type": "int", "num_bits": 4, "symmetric": symmetric} | sizes
    return _compressed("pack-quantized", weights, None, cast)


def _awq_or_gptq(method, group):
    def cast(values):
        weight = octile.Int4.quantize(values, group, symmetric=method == "gptq")
        tensors = weight.to_awq() if method == "awq" else weight.to_gptq()
        return weight, dict(zip(("qweight", "qzeros", "scales", "g_idx"), tensors, strict=False))

    own = {"zero_point": True} if method == "awq" else {"sym": True, "desc_act": False}
    return Layout({"quant_method": method, "bits": 4, "group_size": group} | own, cast)


def _modelopt(algorithm, cast):
    config = {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": 16}
    return Layout(config | {"ignore": ["lm_head", "*mlp.gate"]}, cast)


def _floats(bits, strategy, **rest):
    return {"type": "float", "num_bits": bits, "symmetric": True, "strategy": strategy} | rest


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_MX = {"group_size": 32, "scale_dtype": "torch.uint8"}
_mxfp8 = functools.partial(_mx, dtype=torch.float8_e4m3fn)
_NVFP4 = _floats(4, "tensor_group", group_size=16)
LAYOUTS = {
    "awq": _awq_or_gptq("awq", 128),
    "gptq": _awq_or_gptq("gptq", 128),
    "int4": _compressed_int4(32, True),
    "int4_zero_points": _compressed_int4(128, False),
    "int4_channel": _compressed_int4(-1, True),
    "nvfp4": _compressed(
        "nvfp4-pack-quantized", _NVFP4, _NVFP4 | {"dynamic": "local"}, lambda w: _nvfp4(w, False)
    ),
    "modelopt_nvfp4": _modelopt("NVFP4", lambda values: _nvfp4(values, True)),
    "modelopt_nvfp4_weights": _modelopt("W4A16_NVFP4", lambda values: _nvfp4(values, True)),
    "mxfp4": _compressed(
        "mxfp4-pack-quantized", _floats(4, "group", **_MX), None, lambda values: _mx(values, FP4)
    ),
    "mxfp8": _compressed("mxfp8-quantized", _floats(8, "group", **_MX), None, _mxfp8),
    "modelopt_mxfp8": _modelopt("MXFP8", _mxfp8),
    "block": Layout(_FP8 | {"weight_block_size": [128, 128]}, _block),
    "channel": _compressed(
        "float-quantized", _floats(8, "channel"), _floats(8, "token", dynamic=True), _channel
    ),
    "tensor": _compressed("float-quantized", _floats(8, "tensor"), _floats(8, "tensor"), _tensor),
    "fp8_tensor": Layout(_FP8 | {"activation_scheme": "static"}, _tensor),
    "modelopt_tensor": _modelopt("FP8", _tensor),
}


def write(model, layouts, folder, share_scales=False):
    """A quantized checkpoint, and one of its values in bfloat16. Returns both folders.

    `layouts` is a name, or for compressed-tensors a name for each decoder layer. With
    `share_scales`, all weights have the same largest value, and so the same global scale, which
    vLLM's own kernels need of the projections that it joins.
    """
    quantized, wide = folder / "quantized", folder / "wide"
    model.save_pretrained(wide)
    tensors, stored = load_file(wide / "model.safetensors"), {}
    for key, tensor in tensors.items():
        if not _QUANTIZED.search(key):
            stored[key] = tensor
            continue
        name = layouts if isinstance(layouts, str) else layouts[int(key.split(".")[2])]
        if share_scales:
            tensor.clamp_(-0.25, 0.25)[0, 0] = 0.25
        weight, parts = LAYOUTS[name].cast(tensor)
        stored |= {key.removesuffix("weight") + last: t.contiguous() for last, t in parts.items()}
        tensors[key] = octile.dequantize(weight)
    save_file(tensors, wide / "model.safetensors", {"format": "pt"})
    quantized.mkdir()
    save_file(stored, quantized / "model.safetensors", {"format": "pt"})
    (quantized / "config.json").write_text((wide / "config.json").read_text())
    with edited_config(quantized) as config:
        config["quantization_config"] = _config(layouts)
    return quantized, wide


def _config(layouts):
    if isinstance(layouts, str):
        return LAYOUTS[layouts].config
    groups = {
        name: LAYOUTS[name].config["config_groups"]["all"]
        | {"targets": [rf"re:model\.layers\.{index}\..*_proj$"]}
        for index, name in enumerate(layouts)
    }
    return LAYOUTS[layouts[0]].config | {"format": "mixed-precision", "config_groups": groups}
