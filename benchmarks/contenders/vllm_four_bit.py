"""The kernels that vLLM ships for 4-bit weights, each behind the steps that its engine takes."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks.contenders import vllm_experts
from benchmarks.contest import Entry
from benchmarks.report.results import MACHETE, MARLIN, TRITON_KERNELS, W4A8
from benchmarks.workloads.layers import Experts, ExpertsCase, Linear, LinearCase
from octile.tune.problems import BLOCK, Call

_TOP_BITS = 0x88888888 - 2**32  # flipping them turns eight INT4 codes into signed numbers


def linear_entries(case: LinearCase) -> list[Entry]:
    entries = [Entry(MARLIN, _marlin)]
    if case.format == "int4" and case.group == BLOCK:
        entries += [Entry(MACHETE, _machete), Entry(W4A8, _w4a8)]
    return entries


def expert_entries(case: ExpertsCase) -> list[Entry]:
    is_supported = case.format == "mxfp4" and case.model.gpt_oss
    return [Entry(TRITON_KERNELS, _triton_kernels)] if is_supported else []


def _marlin(layer: Linear) -> Call:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4
    from vllm.scalar_type import scalar_types

    case, x, (data, scale, *rest) = layer.case, layer.x, layer.weight
    data = ops.gptq_marlin_repack(data.view(torch.int32).T.contiguous(), case.k, case.n, 4)
    group, global_scale = layer.weight.block[1], None
    scale = marlin_utils.marlin_permute_scales(scale.to(x.dtype).T, case.k, case.n, group)
    if case.format == "mxfp4":
        scale = marlin_utils_fp4.mxfp4_marlin_process_scales(scale)
    elif case.format == "nvfp4":
        scale, factor = marlin_utils_fp4.nvfp4_marlin_process_scales(scale, a_dtype=x.dtype)
        global_scale = marlin_utils_fp4.nvfp4_marlin_process_global_scale(rest[0], x.dtype)
        global_scale = global_scale.flatten() / factor
    kind = scalar_types.uint4b8 if case.format == "int4" else scalar_types.float4_e2m1f
    locks = marlin_utils.marlin_make_workspace_new(x.device, marlin_utils.MARLIN_MAX_BLOCKS_PER_SM)
    weights, scales = layer.copies(data), layer.copies(scale)
    return lambda i: torch.ops.vllm.marlin_gemm(
        *(x, weights[i], None, scales[i], None, global_scale, None, locks, kind.id),
        *(case.tokens, case.n, case.k),
        use_fp32_reduce=marlin_utils.USE_FP32_REDUCE_DEFAULT,
    )


def _machete(layer: Linear) -> Call:
    from vllm import _custom_ops as ops
    from vllm.scalar_type import scalar_types

    x, (data, scale), kind = layer.x, layer.weight, scalar_types.uint4b8
    weights = layer.copies(ops.machete_prepack_B(data.T, x.dtype, kind, scale.dtype))
    scales = layer.copies(scale.T.contiguous())
    return lambda i: ops.machete_mm(x, weights[i], kind, None, scales[i], b_group_size=BLOCK)


def _w4a8(layer: Linear) -> Call:
    """It casts the input with a scale for each token, and rounds the weights to FP8."""
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import quant_utils

    def cast(rows: Tensor) -> Any:
        return ops.scaled_fp8_quant(rows, use_per_token_if_dynamic=True)

    data, scale = layer.weight
    scale, row_scale = quant_utils.convert_bf16_scales_to_fp8(cast, scale)
    weights = layer.copies(ops.cutlass_encode_and_reorder_int4b((data ^ _TOP_BITS).T))
    scales = layer.copies(ops.cutlass_pack_scale_fp8(scale.T.contiguous()))

    def call(i: int) -> Tensor:
        x, x_scale = cast(layer.x)
        return ops.cutlass_w4a8_mm(x, weights[i], scales[i], BLOCK, row_scale, x_scale)

    return call


def _triton_kernels(layer: Experts) -> Call:
    moe_config = vllm_experts.moe_config(layer)  # comes first, since it sets vLLM up
    from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe
    from vllm.model_executor.layers.fused_moe.oracle import mxfp4

    if TRITON_KERNELS not in (repacked := layer.weights.repacked):
        tensors: dict[str, Tensor | None] = {}
        for name, (weight, bias) in vllm_experts.as_loaded(layer).items():
            names = f"{name}_weight", f"{name}_weight_scale", f"{name}_bias"
            tensors.update(zip(names, (*weight.as_bytes(), bias), strict=True))
        repacked[TRITON_KERNELS] = mxfp4.convert_gpt_oss_weight_to_mxfp4_moe_kernel_format(
            mxfp4.Mxfp4MoeBackend.TRITON, SimpleNamespace(**tensors), **tensors
        )
    gate_up, down, *scales_and_biases = repacked[TRITON_KERNELS]
    quant_config = vllm_experts.fused_moe().config.mxfp4_w4a16_moe_quant_config(*scales_and_biases)
    experts = gpt_oss_triton_kernels_moe.OAITritonExperts(moe_config, quant_config)
    return vllm_experts.layer_call(layer, experts, gate_up, down)
