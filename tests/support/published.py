"""INT4 and NVFP4 weights as quantizers publish them, written apart from Octile's own writers."""

import torch

import octile

GROUP = 32


def compressed(layout, weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "symmetric": True} | weights}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": group},
    }


_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False, "sym": False}
_NVFP4 = {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}
FOUR_BIT_CONFIGS = {
    "int4": compressed("pack-quantized", _INT4),
    "int4_zero_points": compressed("pack-quantized", _INT4 | {"symmetric": False}),
    "gptq": _GPTQ,
    "gptq_symmetric": _GPTQ | {"sym": True},
    "gptqmodel": _GPTQ | {"meta": {"quantizer": ["gptqmodel:2.2.0"]}},
    "gptq_v2": _GPTQ | {"checkpoint_format": "gptq_v2"},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True},
    "nvfp4": compressed("nvfp4-pack-quantized", _NVFP4),
    "modelopt_nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
}


def _words(codes, nibbles=range(8)):
    """Column i of each eight goes into the nibble `nibbles[i]`."""
    return (codes.long().unflatten(-1, (-1, 8)) << 4 * torch.tensor(nibbles)).sum(-1).int()


def publish(values, layout):
    """A matrix's rounded values in float32, and its tensors by their names in a layer."""
    parts = _nvfp4 if "nvfp4" in layout else _int4
    rounded, tensors = parts(values.detach().float(), layout)
    return rounded, {name: tensor.contiguous() for name, tensor in tensors.items()}


def _int4(values, layout):
    groups = values.unflatten(1, (-1, GROUP))
    scale = ((groups.amax(2) - groups.amin(2)) / 15).bfloat16()
    zeros = (-groups.amin(2) / scale).round().clamp(1, 15)
    if layout in ("int4", "gptq_symmetric"):
        zeros = torch.full_like(zeros, 8)
    if layout == "gptqmodel":
        zeros[::3] = 0  # these borrow from their neighbours
    codes = (groups / scale[..., None] + zeros[..., None]).round().clamp(0, 15)
    rounded, codes = ((codes - zeros[..., None]) * scale[..., None]).flatten(1), codes.flatten(1)
    if layout == "awq":
        qweight, qzeros = (_words(each.T, (0, 4, 1, 5, 2, 6, 3, 7)) for each in (codes, zeros))
        return rounded, {"qweight": qweight, "scales": scale.T, "qzeros": qzeros}
    if layout.startswith("gptq"):
        qzeros = _words(zeros.T) - 0x11111111 * (layout != "gptq_v2")
        g_idx = torch.arange(codes.shape[1])
        tensors = {"qweight": _words(codes).T, "scales": scale.T, "qzeros": qzeros}
        return rounded, tensors | {"g_idx": g_idx.int() // GROUP}
    tensors = {"weight_packed": _words(codes), "weight_scale": scale}
    if layout == "int4_zero_points":
        tensors["weight_zero_point"] = _words(zeros.T).T
    return rounded, tensors | {"weight_shape": torch.tensor(values.shape)}


def _nvfp4(values, layout):
    """Each matrix has a global scale of its own, which is no power of two."""
    divisor = 448 * 6 / values.abs().max()
    weight = octile.Nvfp4.quantize(values * divisor * 0.999)
    assert weight.global_scale == 1
    data, rounded = weight.data.view(torch.uint8), weight.values() * (1 / divisor)
    if layout == "nvfp4":
        tensors = {"weight_packed": data, "weight_scale": weight.scale}
        return rounded, tensors | {"weight_global_scale": divisor[None]}
    tensors = {"weight": data, "weight_scale": weight.scale, "weight_scale_2": 1 / divisor}
    return rounded, tensors | {"input_scale": torch.tensor(0.5)}
