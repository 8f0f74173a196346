"""A compiler pass that fuses each RMS norm into the Octile layer that alone reads its result.

It runs after vLLM's own passes, so a norm that they have fused with an all-reduce stays there.
"""

import inspect
import operator
import sys
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.model_executor.layers.fused_moe.runner.moe_runner_interface import MoERunnerInterface

from octile.vllm import _norm_ops  # noqa: F401
from octile.vllm._router import OctileRunner

_RESHAPES = (torch.ops.aten.reshape.default, torch.ops.aten.view.default)


class _Fusion(NamedTuple):
    operator: Any
    arguments: dict[str, Any]  # those after the norm's
    results: list[list[fx.Node]]  # for each of the operator's results, the nodes that it replaces
    values: list[Any]  # the results as fake tensors
    replaced: list[fx.Node]  # each node comes before those that it reads


class NormFusion(InductorPass):
    def __init__(self, config: Any) -> None:
        # One compiled graph may serve several layers, so all that hold experts must be alike.
        layers = config.compilation_config.static_forward_context.values()
        runners = [layer for layer in layers if isinstance(layer, MoERunnerInterface)]
        are_ours = all(isinstance(runner, OctileRunner) for runner in runners)
        self._hold_gates = {runner.gate is not None for runner in runners if are_ours}

    def uuid(self) -> str:
        """A part of the key under which a compiled graph is cached."""
        source = inspect.getsource(sys.modules[__name__])
        return str(self.hash_source(source, str(sorted(self._hold_gates))))

    def __call__(self, graph: fx.Graph) -> None:
        norms = torch.ops.vllm_ir.rms_norm.default, torch.ops.vllm_ir.fused_add_rms_norm.default
        for norm in [node for node in graph.nodes if node.target in norms]:
            given = _arguments(norm)
            views = _with_views(_items(norm, 0) if "x_residual" in given else [norm])
            readers = {user for view in views for user in view.users} - {*views}
            fusion = _with_dense(readers, views) or _with_experts(readers, views, self._hold_gates)
            if fusion and _is_plain(given):
                _rewrite(norm, fusion, views)


def _with_dense(readers: set[fx.Node], views: list[fx.Node]) -> _Fusion | None:
    linear, mlp = torch.ops.octile.frozen_linear.default, torch.ops.octile.fused_mlp.default
    if len(readers) != 1 or (reader := next(iter(readers))).target not in (linear, mlp):
        return None
    given, result = _arguments(reader), reader.meta["val"]
    if given.pop("x") not in views:
        return None
    if reader.target is linear:
        fused, fits = torch.ops.octile.norm_linear.default, True
    else:  # on a cast input, `fused_mlp` gives bfloat16
        is_cast = given["gate_up"].meta["val"].dtype == torch.float8_e4m3fn
        fused, fits = torch.ops.octile.norm_mlp.default, given.pop("x_scale") is None
        fits = fits and (result.dtype == torch.bfloat16 or not is_cast)
    return _Fusion(fused, given, [[reader]], [result], [reader]) if fits else None


def _with_experts(readers: set[fx.Node], views: list[fx.Node], hold: set[bool]) -> _Fusion | None:
    """`hold` tells whether the layers hold their gates. If not, the model has multiplied by it."""
    plain, with_shared = (
        torch.ops.vllm.moe_forward.default,
        torch.ops.vllm.moe_forward_shared.default,
    )
    for layer in readers:
        if layer.target is with_shared:
            given, results = _arguments(layer), [_items(layer, 0), _items(layer, 1)]
            values = [*layer.meta["val"]]
        elif (
            layer.target is auto_functionalized and layer.args[0] is plain and not _items(layer, 1)
        ):
            given, results = {**layer.kwargs}, [[], _items(layer, 0)]
            values = [layer.meta["val"][0].new_empty(0), layer.meta["val"][0]]
        else:
            continue
        logits, shared = given["router_logits"], given["shared_experts_input"]
        if given["hidden_states"] not in views or (shared is not None and shared not in views):
            return None
        if hold == {True} and readers == {layer}:
            gate, replaced = (None, None), [*layer.users, layer]
        elif hold == {False} and readers == {layer, logits} and [*logits.users] == [layer]:
            gate, replaced = _gate_of(logits, views), [*layer.users, layer, logits]
        else:
            return None
        if not gate or given["hidden_dim_unpadded"]:
            return None
        arguments = {"gate": gate[0], "gate_bias": gate[1], "has_shared": shared is not None}
        arguments |= {name: given[name] for name in ("input_ids", "layer_name")}
        return _Fusion(torch.ops.octile.norm_experts.default, arguments, results, values, replaced)
    return None


def _gate_of(logits: fx.Node, views: list[fx.Node]) -> Any:
    """The weight and the bias, if the logits are just a linear layer's result."""
    aten = torch.ops.aten
    bias: Any = None
    operands: Any = logits.args[:2]
    if logits.target is aten.addmm.default and not logits.kwargs:
        bias, *operands = logits.args
    elif logits.target not in (aten.mm.default, aten.mm.dtype):
        return None
    x, turned = operands
    is_linear = x in views and turned.target is aten.permute.default and turned.args[1] == [1, 0]
    is_vector = bias is None or bias.meta["val"].shape == logits.meta["val"].shape[1:]
    return (turned.args[0], bias) if is_linear and is_vector else None


def _is_plain(norm: dict[str, Any]) -> bool:
    """Whether Octile's kernels compute this norm."""
    if norm["weight"] is None or norm["variance_size"] is not None:
        return False
    x, weight = norm["x"].meta["val"], norm["weight"].meta["val"]
    if x.dim() != 2 or weight.shape != x.shape[1:] or not isinstance(norm["epsilon"], float):
        return False
    if "x_residual" not in norm:
        return True
    residual = norm["x_residual"]
    return residual is not norm["x"] and residual.meta["val"].dtype == x.dtype and x.is_contiguous()


def _rewrite(norm: fx.Node, fusion: _Fusion, views: list[fx.Node]) -> None:
    graph, given = norm.graph, _arguments(norm)
    x, residual, results, sum_value = given["x"], None, [*fusion.results, []], None
    if "x_residual" in given:
        # The sum goes into x. The residual is often an input of the graph, which would be copied.
        x, residual = given["x_residual"], x
        results[-1], sum_value = _items(norm, 1), norm.meta["val"][1]
    place = next(node for node in fusion.replaced if node.target is not operator.getitem)
    first = {"x": x, "residual": residual, "norm_weight": given["weight"], "eps": given["epsilon"]}
    with graph.inserting_before(place):
        call = graph.call_function(
            auto_functionalized, (fusion.operator,), first | fusion.arguments
        )
        call.meta["val"] = *fusion.values, sum_value
        for index, nodes in enumerate(results):
            for node in nodes:
                item = graph.call_function(operator.getitem, (call, index))
                item.meta["val"] = call.meta["val"][index]
                node.replace_all_uses_with(item)
    for node in dict.fromkeys([*fusion.replaced, *reversed(views), *norm.users, norm]):
        graph.erase_node(node)


def _arguments(node: fx.Node) -> dict[str, Any]:
    """An operator's arguments by name, with its defaults."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    given = {each.name: value for each, value in zip(schema, node.args, strict=False)}
    return {each.name: each.default_value for each in schema} | given | node.kwargs


def _items(node: fx.Node, index: int) -> list[fx.Node]:
    return [
        each for each in node.users if each.target is operator.getitem and each.args[1] == index
    ]


def _with_views(nodes: list[fx.Node]) -> list[fx.Node]:
    """The nodes, and then the reshapes of them that leave the matrix as it is."""
    found = [*nodes]
    for node in found:
        for user in node.users:
            if user.target in _RESHAPES and user.meta["val"].dim() == 2:
                columns = user.meta["val"].shape[1], node.meta["val"].shape[-1]
                if all(isinstance(each, int) for each in columns) and columns[0] == columns[1]:
                    found.append(user)
    return found
