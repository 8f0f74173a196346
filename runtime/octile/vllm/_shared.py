"""Decides how a layer's shared experts join the routed experts' sum, in place of vLLM's add.

A shared expert that is like a routed one becomes one more of them. Any other gets the routed sum
added into its result.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.utils import is_weights_pre_processed

from octile.vllm._linear import LINEARS, OctileFp8Kernel, runners
from octile.vllm._mlp import FusedMlp


def can_add(runner: Any) -> bool:
    """Whether vLLM does nothing between the two results and their sum, but scale the routed one."""
    moe = runner.moe_config
    return (
        runner._shared_experts is not None
        and type(runner.routed_experts).forward_modular is RoutedExperts.forward_modular
        and runner._quant_method.is_local
        and runner.routed_input_transform is None
        and runner.routed_output_transform is None
        and not runner.routed_experts.apply_router_weight_on_input
        and not moe.is_sequence_parallel
        and moe.hidden_dim == moe.hidden_dim_unpadded
        # In float16, vLLM divides the shared result instead, and the model makes up for that.
        and (runner.routed_scaling_factor == 1 or moe.in_dtype != torch.float16)
    )


def add_takes_a_launch(runner: Any) -> bool:
    """The compiler fuses vLLM's add into the next norm, unless an all-reduce lies between them, or
    that norm is Octile's, as it is in a model with FP8 linears."""
    linears = (each for each in runner._shared_experts.modules() if isinstance(each, LINEARS))
    is_fp8 = any(isinstance(runners(each)[-1], OctileFp8Kernel) for each in linears)
    return is_fp8 or max(runner.moe_config.tp_size, runner.moe_config.ep_size) > 1


def join(runner: Any) -> bool:
    """Moves a shared expert's weights behind the routed experts', if the two are alike.

    vLLM's parameters become views of that memory, so loads and reloads still reach it.
    """
    experts, shared = runner.routed_experts, runner._shared_experts
    method, block = experts.quant_method, shared._layer
    if not (
        isinstance(block, FusedMlp)
        and not block.is_joined
        and block.is_like_an_expert(method.activation)
        and experts.expert_map is None
        and runner.router.eplb_state is None
        and all(getattr(experts, f"{name}_bias", None) is None for name in ("w13", "w2"))
        and _may_move_weights()
    ):
        return False
    stacks, matrices = ([*up, *down] for up, down in (method.weights(experts), block.weights()))
    if len(stacks) != len(matrices) or not all(map(_fits_behind, stacks, matrices)):
        return False
    owners = {(p.data_ptr(), p.nbytes): p for p in (*experts.parameters(), *shared.parameters())}
    places = [(each.data_ptr(), each.nbytes) for each in (*stacks, *matrices)]
    if not owners.keys() >= set(places):  # a tensor is only a part of its parameter
        return False
    for pair in zip(places, places[len(stacks) :], strict=False):
        sizes = [size for _, size in pair]
        memory = stacks[0].new_empty(sum(sizes), dtype=torch.uint8)
        for parameter, part in zip(map(owners.__getitem__, pair), memory.split(sizes), strict=True):
            moved = part.view(parameter.dtype).as_strided(parameter.shape, parameter.stride())
            parameter.data = moved.copy_(parameter.data)
    block.is_joined = True
    return True


def _may_move_weights() -> bool:
    """Offloaded and cached weights are not this engine's to move. Sleep mode's pool would keep the
    memory that they leave."""
    config = get_current_vllm_config()
    offload = config.offload_config
    is_offloaded = offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size
    uses_pool = config.model_config.enable_cumem_allocator
    return not (is_offloaded or uses_pool or is_weights_pre_processed())


def _fits_behind(stack: Tensor, matrix: Tensor) -> bool:
    """Whether `matrix` is laid out like each of the stack's, and those lie end to end."""
    form = matrix.dtype, matrix.shape, matrix.numel()
    if (stack.dtype, stack.shape[1:], stack.stride(0)) != form:
        return False
    strides = zip(matrix.shape, stack.stride()[1:], matrix.stride(), strict=True)
    is_dense = matrix.is_contiguous() or (matrix.dim() == 2 and matrix.T.is_contiguous())
    return is_dense and all(size == 1 or one == other for size, one, other in strides)


def with_shared_expert(weight: Any) -> Any:
    """A joined layer's weight, with the matrix that follows its last."""
    return type(weight)(*[t.as_strided((len(t) + 1, *t.shape[1:]), t.stride()) for t in weight])
