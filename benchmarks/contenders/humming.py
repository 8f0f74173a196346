"""Humming's GEMMs with the tiles that it chooses: behind its own cast, or in vLLM's expert layer.

A mode is the form in which the GEMM takes its input: uncast, or as FP8 under one of two scalings.
"""

import functools
import json
from typing import Any

import torch
from torch import Tensor

from benchmarks.contenders import vllm_experts
from benchmarks.contest import Entry
from benchmarks.report.results import BFLOAT16, HUMMING, HUMMING_MODES, PER_128, PER_TOKEN
from benchmarks.workloads.layers import FEW_TOKENS, Experts, ExpertsCase, Linear, LinearCase
from octile.formats import Quantized
from octile.tune.problems import BLOCK, Call

_NVFP4_SCALES = {"bs_dtype": "float8e4m3", "weight_scale_2_type": "tensor"}
# For each of Octile's formats, Humming's schema of the weight and the modes it has kernels for.
_FORMATS: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    "mxfp4": ({"b_dtype": "float4e2m1", "bs_dtype": "float8e8m0"}, (BFLOAT16, PER_128, PER_TOKEN)),
    "int4": ({"b_dtype": "uint4"}, (BFLOAT16, PER_128, PER_TOKEN)),
    "nvfp4": ({"b_dtype": "float4e2m1", **_NVFP4_SCALES}, (BFLOAT16,)),
    "mxfp8": ({"b_dtype": "float8e4m3", "bs_dtype": "float8e8m0"}, (BFLOAT16, PER_TOKEN)),
    "per_row": ({"b_dtype": "float8e4m3"}, (PER_TOKEN,)),
}
_LOCKS = 2048  # for stream-K, as many as Humming's own layer has
_ALL_ROWS = (0, 1 << 30)  # one choice of tiles for every number of rows, so that only it compiles


def linear_entries(case: LinearCase) -> list[Entry]:
    """With many rows, its TMA can load scales that are stored M-major."""
    modes = _modes(case.format, case.format != "int4" or case.group == BLOCK)
    variants = [(mode, False) for mode in modes]
    if PER_128 in modes and case.tokens > FEW_TOKENS:
        variants.append((PER_128, True))
    return [
        Entry(HUMMING_MODES[mode], functools.partial(_linear, mode, m_major), "M-major" * m_major)
        for mode, m_major in variants
    ]


def expert_entries(case: ExpertsCase) -> list[Entry]:
    """Uncast input saves launches on few tokens, and rows grouped by expert suit many."""
    few = case.tokens <= FEW_TOKENS
    layouts = ("indexed",) if few else ("indexed", "grouped")
    if case.format == "block":
        ways = [(HUMMING, PER_128, layout, layout) for layout in layouts]
        ways += [(HUMMING, BFLOAT16, "indexed", BFLOAT16)] if few else []
    else:
        modes = _modes(case.format, case.format != "int4" and case.model.hidden % BLOCK == 0)
        ways = [(HUMMING_MODES[mode], mode, each, each) for mode in modes for each in layouts]
    return [
        Entry(name, functools.partial(_experts, mode, layout), variant)
        for name, mode, layout, variant in ways
    ]


def _modes(format: str, fits_128: bool) -> list[str]:
    """A scale for each 128 inputs needs whole blocks, and with INT4 groups of that size."""
    return [mode for mode in _FORMATS[format][1] if fits_128 or mode != PER_128]


def _input_schema(mode: str) -> Any:
    from humming.schema import HummingInputSchema

    if mode == BFLOAT16:
        return HummingInputSchema()
    group = BLOCK if mode == PER_128 else 0
    return HummingInputSchema(a_dtype="float8e4m3", input_scale_group_size=group)


def _weight_schema(weight: Quantized) -> Any:
    from humming.schema import HummingWeightSchema

    group = max(weight.block[1], 0)  # 0 stands for whole rows
    return HummingWeightSchema(**_FORMATS[weight.name][0], weight_scale_group_size=group)


def _tensors(weight: Quantized) -> dict[str, Tensor]:
    data, scale, *rest = weight
    scale = scale.bfloat16() if weight.name == "per_row" else scale
    tensors = {"weight": data.view(torch.int32), "weight_scale": scale}
    return tensors | ({"weight_scale_2": rest[0].flatten()} if weight.name == "nvfp4" else {})


def _linear(mode: str, m_major: bool, layer: Linear) -> Call:
    from humming.forward import humming_forward
    from humming.transform import prepare_and_transform_humming_tensors
    from humming.tune import get_heuristics_config

    case, x = layer.case, layer.x
    config, tensors = prepare_and_transform_humming_tensors(
        _tensors(layer.weight),
        case.n,
        case.k,
        _weight_schema(layer.weight),
        _input_schema(mode),
        torch_dtype=x.dtype,
    )
    copies = {name: layer.copies(tensor) for name, tensor in tensors.items()}
    locks = torch.zeros(_LOCKS, dtype=torch.int32, device=x.device)
    compute = json.dumps({"gemm_type": "dense", "use_m_major_input_scale": m_major})
    tiles = get_heuristics_config(config, case.tokens, use_m_major_input_scale=m_major)
    tuning = json.dumps([[*_ALL_ROWS, tiles]])

    def call(index: int) -> Tensor:
        weights = {name: each[index] for name, each in copies.items()}
        return humming_forward(
            config, x, **weights, locks=locks, compute_config=compute, tuning_config=tuning
        )

    return call


def _experts(mode: str, layout: str, layer: Experts) -> Call:
    moe_config = vllm_experts.moe_config(layer)  # comes first, since it sets vLLM up
    from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe
    from vllm.model_executor.layers.quantization.utils.humming import get_humming_moe_quant_config

    key, repacked = (HUMMING, mode), layer.weights.repacked
    if key not in repacked:
        repacked[key] = _repack(layer, mode)
    module, class_name = repacked[key], f"Humming{layout.title()}Experts"
    tune = {"init_humming_moe": lambda experts: _choose_tiles(experts, layer.case.choices)}
    kind = type(class_name, (getattr(fused_humming_moe, class_name),), tune)
    experts = kind(moe_config, get_humming_moe_quant_config(module))
    return vllm_experts.layer_call(layer, experts, module.w13_weight, module.w2_weight)


def _choose_tiles(experts: Any, rows: int) -> None:
    from humming.tune import get_heuristics_config

    gemm_type = experts.humming_gemm_type()
    experts.compute_config_str = json.dumps({"gemm_type": gemm_type.value})
    for name, config in experts.humming_configs.items():
        intervals = [[*_ALL_ROWS, get_heuristics_config(config, rows, gemm_type=gemm_type)]]
        setattr(experts, f"{name}_tuning_config", intervals)
        setattr(experts, f"{name}_tuning_config_str", json.dumps(intervals))


def _repack(layer: Experts, mode: str) -> Any:
    """With bfloat16 input, FP8 blocks become what vLLM makes of them: a scale for each row.

    With FP8 input the scales stay in blocks, for which Humming has tiles of its own.
    """
    from humming.schema.fp8 import Fp8WeightSchema
    from vllm.model_executor.layers.quantization.utils.humming import (
        convert_to_humming_moe_kernel_format,
    )

    module: Any = torch.nn.Module()
    module.moe_config, module.params_dtype = vllm_experts.moe_config(layer), layer.x.dtype
    weights, inputs = Fp8WeightSchema(weight_block_size=(BLOCK, BLOCK)), _input_schema(mode)
    as_checkpoint = layer.case.format == "block" and mode == BFLOAT16
    if layer.case.format != "block":
        weights = _weight_schema(layer.weights.down)
    elif not as_checkpoint:
        weights = weights.to_humming_schema(layer.x.dtype)
    for name, (weight, bias) in vllm_experts.as_loaded(layer).items():
        tensors = _tensors(weight) | ({} if bias is None else {"bias": bias})
        if as_checkpoint:
            tensors = {"weight": weight.data, "weight_scale_inv": weight.scale}
        for suffix, tensor in tensors.items():
            setattr(module, f"{name}_{suffix}", torch.nn.Parameter(tensor, requires_grad=False))
    convert_to_humming_moe_kernel_format(
        module, weight_schema=weights, input_schema=inputs, allow_input_schema_fallback=False
    )
    return module
