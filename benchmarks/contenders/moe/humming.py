"""Humming's GEMMs in vLLM's expert layer for them, with the tiles that Humming chooses."""

import functools
import json
from typing import Any

import torch

from benchmarks.contenders.formats.humming import input_schema, weight_schema
from benchmarks.contenders.moe import in_vllm
from benchmarks.report.format_classes import MXFP4
from benchmarks.report.results import BFLOAT16, HUMMING, PER_128
from benchmarks.workloads.experts import (
    BLOCK,
    FEW_TOKENS,
    Layer,
    LayerCall,
    LayerCase,
    LayerEntry,
)


def entries(case: LayerCase) -> list[LayerEntry]:
    """Uncast inputs save launches, and sorted rows suit many tokens."""
    variants = {"indexed": (PER_128, "indexed")}
    if case.tokens <= FEW_TOKENS:
        variants["bfloat16"] = (BFLOAT16, "indexed")
    else:
        variants["grouped"] = (PER_128, "grouped")
    return [
        LayerEntry(HUMMING, functools.partial(layer_call, *arguments), variant=name)
        for name, arguments in variants.items()
    ]


def layer_call(mode: str, layout: str, layer: Layer) -> LayerCall:
    """`layout` is "indexed" or "grouped"."""
    in_vllm.start()
    from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe
    from vllm.model_executor.layers.quantization.utils.humming import get_humming_moe_quant_config

    key, repacked = (HUMMING, mode), layer.weights.repacked
    if key not in repacked:
        repacked[key] = _repack(layer, mode)
    module, class_name = repacked[key], f"Humming{layout.title()}Experts"
    tune = {"init_humming_moe": lambda experts: _tune(experts, layer.case.choices)}
    kind = type(class_name, (getattr(fused_humming_moe, class_name),), tune)
    experts = kind(in_vllm.moe_config(layer), get_humming_moe_quant_config(module))
    return in_vllm.layer_call(layer, experts, module.w13_weight, module.w2_weight)


def _tune(experts: Any, rows: int) -> None:
    """Humming's tiles for these rows alone. vLLM would compile those for every number of rows."""
    from humming.tune import get_heuristics_config

    gemm_type = experts.humming_gemm_type()
    experts.compute_config_str = json.dumps({"gemm_type": gemm_type.value})
    for name, config in experts.humming_configs.items():
        intervals = [[0, 1 << 30, get_heuristics_config(config, rows, gemm_type=gemm_type)]]
        setattr(experts, f"{name}_tuning_config", intervals)
        setattr(experts, f"{name}_tuning_config_str", json.dumps(intervals))


def _repack(layer: Layer, mode: str) -> Any:
    """With bfloat16 input, FP8 blocks become what vLLM makes of them: a scale for each row.

    With FP8 input the scales stay in blocks, for which Humming has tiles of its own.
    """
    from humming.schema.fp8 import Fp8WeightSchema
    from vllm.model_executor.layers.quantization.utils.humming import (
        convert_to_humming_moe_kernel_format,
    )

    module: Any = torch.nn.Module()
    module.moe_config, module.params_dtype = in_vllm.moe_config(layer), layer.x.dtype
    weights, inputs = Fp8WeightSchema(weight_block_size=(BLOCK, BLOCK)), input_schema(mode)
    if layer.case.mxfp4:
        weights = weight_schema(MXFP4)
    elif mode != BFLOAT16:
        weights = weights.to_humming_schema(layer.x.dtype)
    for name, (data, scale) in (("w13", layer.weights.gate_up), ("w2", layer.weights.down)):
        tensors = {"weight": data, "weight_scale_inv": scale}
        if layer.case.mxfp4 or mode != BFLOAT16:
            tensors = {"weight": data.view(torch.int32), "weight_scale": scale}
        for suffix, tensor in tensors.items():
            setattr(module, f"{name}_{suffix}", torch.nn.Parameter(tensor, requires_grad=False))
    convert_to_humming_moe_kernel_format(
        module, weight_schema=weights, input_schema=inputs, allow_input_schema_fallback=False
    )
    return module
