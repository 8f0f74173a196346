"""vLLM's expert layers, as its engine runs them on one GPU, but with no engine started."""

import functools
import importlib
import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.contest import Entry
from benchmarks.report.results import VLLM
from benchmarks.workloads.layers import Experts
from octile.formats import Quantized
from octile.tune.problems import BLOCK, Call

_H200_TILES = (
    "configs/E={experts},N={inner},device_name=NVIDIA_H200,dtype=fp8_w8a8,"
    "block_shape=[128,128].json"
)


def entries() -> list[Entry]:
    """Its Triton layer, which is its default for block-scaled FP8 on one Hopper GPU."""
    return [
        Entry(VLLM, functools.partial(on_block_weights, "TritonExperts"), "engine"),
        Entry(VLLM, _function, "function"),
        Entry(VLLM, _with_h200_tiles, "H200 tiles"),
    ]


@functools.cache
def fused_moe() -> Any:
    """vLLM's package of expert layers, ready for use."""
    # With power-of-two scales, vLLM's Triton layer would not fuse its activation and cast.
    os.environ.setdefault("VLLM_USE_DEEP_GEMM_E8M0", "0")
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(torch.device("cuda", torch.cuda.current_device()))
    return importlib.import_module("vllm.model_executor.layers.fused_moe")


def moe_config(layer: Experts) -> Any:
    config, model = fused_moe().config, layer.case.model
    return config.FusedMoEConfig(
        num_experts=model.experts,
        experts_per_token=model.top_k,
        hidden_dim=model.hidden,
        intermediate_size=model.inner,
        num_local_experts=model.experts,
        num_logical_experts=model.experts,
        activation=config.MoEActivation["SWIGLUOAI" if model.gpt_oss else "SILU"],
        has_bias=model.gpt_oss,
        device=layer.x.device,
        routing_method=config.RoutingMethodType.Renormalize,
        moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=layer.x.dtype,
    )


def as_loaded(layer: Experts) -> dict[str, tuple[Quantized, Tensor | None]]:
    """Each weight and its bias, by vLLM's names. It holds gpt-oss's gate and up interleaved."""
    gate_up, biases = layer.weights.gate_up, layer.weights.biases
    if not layer.case.model.gpt_oss:
        return {"w13": (gate_up, None), "w2": (layer.weights.down, None)}

    def interleaved(tensor: Tensor) -> Tensor:
        if tensor.shape[1] == 1:  # NVFP4's global scale
            return tensor
        return torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2)

    return {
        "w13": (gate_up.map(interleaved), interleaved(biases["gate_up_bias"])),
        "w2": (layer.weights.down, biases["down_bias"]),
    }


def layer_call(layer: Experts, experts: Any, gate_up: Tensor, down: Tensor) -> Call:
    """The cast of the input, `experts`, and their weighted sum."""
    from vllm.forward_context import ForwardContext, override_forward_context
    from vllm.model_executor.layers.fused_moe import modular_kernel, prepare_finalize

    steps = prepare_finalize.MoEPrepareAndFinalizeNoDPEPModular()
    kernel = modular_kernel.FusedMoEKernel(steps, experts)
    context = ForwardContext(no_compile_layers={}, attn_metadata={}, slot_mapping={})

    def call(_: int) -> Tensor:
        with override_forward_context(context):
            return kernel.apply(
                layer.x,
                gate_up,
                down,
                layer.routing_weights,
                layer.expert_ids,
                activation=experts.moe_config.activation,
                global_num_experts=layer.case.experts,
                expert_map=None,
                apply_router_weight_on_input=False,
            )

    return call


def on_block_weights(class_name: str, layer: Experts) -> Call:
    experts = getattr(fused_moe(), class_name)(moe_config(layer), _quant_config(layer))
    return layer_call(layer, experts, layer.weights.gate_up.data, layer.weights.down.data)


def _quant_config(layer: Experts) -> Any:
    scales = layer.weights.gate_up.scale, layer.weights.down.scale
    return fused_moe().config.fp8_w8a8_moe_quant_config(*scales, block_shape=[BLOCK, BLOCK])


def _function(layer: Experts) -> Call:
    """The same GEMMs, with the activation apart from its cast."""
    run = functools.partial(fused_moe().fused_experts, quant_config=_quant_config(layer))
    gate_up, down = layer.weights.gate_up.data, layer.weights.down.data
    return lambda _: run(layer.x, gate_up, down, layer.routing_weights, layer.expert_ids)


def _with_h200_tiles(layer: Experts) -> Call | None:
    """vLLM ships tuned tiles for more models on the H200 than on the H100, whose SMs are alike."""
    path = Path(fused_moe().__file__).parent / _H200_TILES.format(**vars(layer.case.model))
    if "H200" in torch.cuda.get_device_name() or not path.exists():
        return None
    engine, tuned = on_block_weights("TritonExperts", layer), json.loads(path.read_text())
    nearest = min(filter(str.isdigit, tuned), key=lambda m: abs(int(m) - layer.case.tokens))

    def call(index: int) -> Tensor:
        with fused_moe().override_config(tuned[nearest]):
            return engine(index)

    return call
