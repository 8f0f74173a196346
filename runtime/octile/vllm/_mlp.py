"""Runs a model's dense feed-forward blocks as `octile.fused_mlp`, eager or compiled."""

import copy
import math
import operator
from typing import Any

import torch
from torch import Tensor, fx
from vllm.config import get_current_vllm_config
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers import activation as activations
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear

import octile
from octile.vllm import CAST_SWITCH, read_switch
from octile.vllm._common import add_mixin, constant_options
from octile.vllm._linear import OctileFp8Kernel, PackedLinear, runners, unsupported_reason


class FusedMlp:
    """A mixin for a block that is just `down(activation(gate_up(x)))`."""

    is_joined = False  # whether a layer of experts runs it as one more of its own

    def configure(self, gate_up: Any, activation: octile.Activation, down: Any) -> None:
        self._projections = gate_up, down  # in a tuple, so that they are not registered again
        self._kernels = _kernel_of(gate_up), _kernel_of(down)
        is_4_bit = self._kernels[0].format.is_4_bit
        self._activation = activation
        self._options = constant_options(read_switch(CAST_SWITCH) if is_4_bit else None)
        self._inner_dtype = gate_up.params_dtype if is_4_bit else None
        self._mlp = octile.fused_mlp

    def weights(self) -> tuple[Any, Any]:
        gate_up, down = self._projections
        return self._kernels[0].weight_of(gate_up), self._kernels[1].weight_of(down)

    def is_like_an_expert(self, activation: octile.Activation) -> bool:
        """Whether it has this activation, and neither biases nor an all-reduce."""
        gate_up, down = self._projections
        has_bias = gate_up.bias is not None or down.bias is not None
        reduces = down.reduce_results and down.tp_size > 1
        return self._activation == activation and not (has_bias or reduces)

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = *args, *kwargs.values()  # models name their one argument differently
        gate_up, down = self._projections
        y = self._mlp(
            x,
            *self.weights(),
            activation=self._activation,
            gate_up_bias=gate_up.bias,
            down_bias=down.bias if down.tp_rank == 0 else None,
            inner_dtype=self._inner_dtype,
            options=self._options,
        )
        if down.reduce_results and down.tp_size > 1:
            y = tensor_model_parallel_all_reduce(y)
        return y


def take_over_mlps(model: torch.nn.Module) -> None:
    if get_current_vllm_config().lora_config:  # its adapters will wrap the projections
        return
    block: Any
    for block in model.modules():
        if not any(_translate(child) for child in block.children()):
            continue
        steps = _steps(block)
        if len(steps) == 3 and _can_fuse(steps[0], steps[2]) and (middle := _translate(steps[1])):
            add_mixin(block, FusedMlp)
            block.configure(steps[0], middle, steps[2])


def _translate(layer: Any) -> octile.Activation | None:
    if type(layer) is activations.SiluAndMul:
        return octile.Activation()
    if type(layer) is activations.SiluAndMulWithClamp and layer.swiglu_limit > 0:
        return octile.Activation("silu", layer.alpha, layer.swiglu_limit, layer.beta)
    if type(layer) is activations.GeluAndMul:
        return octile.Activation("gelu_tanh" if layer.approximate == "tanh" else "gelu")
    if type(layer) is activations.SituAndMul:
        return octile.Activation("situ", soft_limits=(layer.beta, layer.linear_beta))
    return None


def _kernel_of(layer: Any) -> Any:
    """Octile's part among those that run the layer, or None if vLLM does more than call it."""
    is_rotated = any(True for _ in layer.children())  # by compressed-tensors' Hadamard transforms
    if is_rotated or unsupported_reason(layer):
        return None
    ours = (each for each in runners(layer) if isinstance(each, (OctileFp8Kernel, PackedLinear)))
    return next(ours)


def _can_fuse(gate_up: Any, down: Any) -> bool:
    if (type(gate_up), type(down)) != (MergedColumnParallelLinear, RowParallelLinear):
        return False
    first, second = _kernel_of(gate_up), _kernel_of(down)
    if first is None or second is None or first.format.is_4_bit != second.format.is_4_bit:
        return False
    multiple = math.lcm(16, first.format.k_multiple, second.format.k_multiple)
    return (
        down.input_is_parallel
        and not (gate_up.gather_output or gate_up.skip_bias_add or down.skip_bias_add)
        and gate_up.input_size == down.output_size
        and gate_up.input_size % multiple == down.input_size_per_partition % multiple == 0
    )


class _ChildrenTracer(fx.Tracer):
    def is_leaf_module(self, m: torch.nn.Module, module_qualified_name: str) -> bool:
        return True


def _steps(block: torch.nn.Module) -> list[Any]:
    """The children through which `forward` passes its input in turn, if it does nothing else."""
    try:
        value, *nodes = _ChildrenTracer().trace(copy.copy(block)).nodes
    except Exception:  # a model's code may raise anything on a symbolic input
        return []
    steps: list[Any] = []
    is_pair = False  # a linear layer returns its result and its bias
    for node in nodes:
        if node.target is operator.getitem and not node.users:
            continue
        if is_pair and node.target is operator.getitem and node.args == (value, 0):
            is_pair = False
        elif is_pair or node.args != (value,) or node.kwargs:
            return []
        elif node.op == "call_module":
            steps.append(block.get_submodule(node.target))
            is_pair = getattr(steps[-1], "return_bias", False)
        elif node.op != "output":
            return []
        value = node
    return steps
