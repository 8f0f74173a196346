"""Humming's dense GEMM behind its own cast, with the tiles that it chooses."""

import functools
import json
from typing import Any

import torch
from torch import Tensor

from benchmarks.report.format_classes import MXFP4, MXFP8, PER_CHANNEL
from benchmarks.report.results import BFLOAT16, HUMMING_MODES, PER_128, PER_TOKEN
from benchmarks.workloads.experts import BLOCK, FEW_TOKENS, LayerCall
from benchmarks.workloads.linear import Linear, LinearCase, LinearEntry

# Humming has no kernel for MXFP8 weights with per-128 input.
_MODES = {MXFP4: tuple(HUMMING_MODES), MXFP8: (BFLOAT16, PER_TOKEN), PER_CHANNEL: (PER_TOKEN,)}
_LOCKS = 2048  # for stream-K, as many as Humming's own layer has


def input_schema(mode: str) -> Any:
    from humming.schema import HummingInputSchema

    if mode == BFLOAT16:
        return HummingInputSchema()
    group = BLOCK if mode == PER_128 else 0
    return HummingInputSchema(a_dtype="float8e4m3", input_scale_group_size=group)


def weight_schema(format: str) -> Any:
    from humming.schema import HummingWeightSchema

    if format == PER_CHANNEL:
        return HummingWeightSchema(b_dtype="float8e4m3")
    b_dtype = "float4e2m1" if format == MXFP4 else "float8e4m3"
    return HummingWeightSchema(b_dtype=b_dtype, bs_dtype="float8e8m0", weight_scale_group_size=32)


def entries(case: LinearCase) -> list[LinearEntry]:
    """With many rows, its TMA can load scales that are stored M-major."""
    variants = [(mode, False) for mode in _MODES[case.format]]
    if PER_128 in _MODES[case.format] and case.tokens > FEW_TOKENS:
        variants.append((PER_128, True))
    return [
        LinearEntry(HUMMING_MODES[mode], functools.partial(_call, mode, tma), "M-major" * tma)
        for mode, tma in variants
    ]


def _call(mode: str, m_major: bool, layer: Linear) -> LayerCall:
    from humming.forward import humming_forward
    from humming.transform import prepare_and_transform_humming_tensors
    from humming.tune import get_heuristics_config

    case, x, (data, scale) = layer.case, layer.x, layer.weight
    scale = scale.to(x.dtype) if case.format == PER_CHANNEL else scale
    config, tensors = prepare_and_transform_humming_tensors(
        {"weight": data.view(torch.int32), "weight_scale": scale},
        case.n,
        case.k,
        weight_schema(case.format),
        input_schema(mode),
        torch_dtype=x.dtype,
    )
    copies = {name: layer.copies(tensor) for name, tensor in tensors.items()}
    locks = torch.zeros(_LOCKS, dtype=torch.int32, device=x.device)
    compute = json.dumps({"gemm_type": "dense", "use_m_major_input_scale": m_major})
    # Left to itself, it would compile the tiles for every number of rows.
    tiles = get_heuristics_config(config, case.tokens, use_m_major_input_scale=m_major)
    tuning = json.dumps([[0, 1 << 30, tiles]])

    def call(index: int) -> Tensor:
        weights = {name: each[index] for name, each in copies.items()}
        y: Tensor = humming_forward(
            config, x, **weights, locks=locks, compute_config=compute, tuning_config=tuning
        )
        return y

    return call
