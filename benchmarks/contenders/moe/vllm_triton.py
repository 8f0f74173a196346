"""vLLM's Triton layer, its default for block-scaled FP8 on one Hopper GPU."""

import json
from pathlib import Path

import torch

from benchmarks.contenders.moe import in_vllm
from benchmarks.report.results import VLLM
from benchmarks.workloads.experts import Layer, LayerCall, LayerCase, LayerEntry

_H200_TILES = (
    "configs/E={experts},N={inner},device_name=NVIDIA_H200,dtype=fp8_w8a8,"
    "block_shape=[128,128].json"
)


def entries(case: LayerCase) -> list[LayerEntry]:
    return [
        LayerEntry(VLLM, _engine, variant="engine"),
        LayerEntry(VLLM, _function, variant="function"),
        LayerEntry(VLLM, _with_h200_tiles, variant="H200 tiles"),
    ]


def _engine(layer: Layer) -> LayerCall:
    in_vllm.start()
    from vllm.model_executor.layers.fused_moe import TritonExperts

    experts = TritonExperts(in_vllm.moe_config(layer), in_vllm.block_quant_config(layer))
    return in_vllm.layer_call(layer, experts, layer.weights.gate_up.data, layer.weights.down.data)


def _function(layer: Layer) -> LayerCall:
    """The same GEMMs, with the activation apart from its cast."""
    in_vllm.start()
    from vllm.model_executor.layers.fused_moe import fused_experts

    gate_up, down = layer.weights.gate_up.data, layer.weights.down.data
    x, expert_ids, weights = layer.feed.tensors
    config = in_vllm.block_quant_config(layer)
    return lambda _: fused_experts(x, gate_up, down, weights, expert_ids, quant_config=config)


def _with_h200_tiles(layer: Layer) -> LayerCall | None:
    """vLLM ships tuned tiles for more models on the H200 than on the H100, whose SMs are alike."""
    engine = _engine(layer)
    from vllm.model_executor.layers import fused_moe

    path = Path(fused_moe.__file__).parent / _H200_TILES.format(**vars(layer.case.model))
    if "H200" in torch.cuda.get_device_name() or not path.exists():
        return None
    tuned = json.loads(path.read_text())
    nearest = min(filter(str.isdigit, tuned), key=lambda m: abs(int(m) - layer.case.tokens))

    def call(index: int) -> torch.Tensor:
        with fused_moe.override_config(tuned[nearest]):
            return engine(index)

    return call
