"""A compiler pass that fuses each RMS norm into the Octile layer that alone reads its result.

It runs after vLLM's own passes, so a norm that they have fused with an all-reduce stays there.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from vllm.compilation.passes.inductor_pass import InductorPass

import octile.nn  # defines `frozen_linear`
import octile.ops.mlp.api  # noqa: F401
from octile.vllm import _norm_ops  # noqa: F401
from octile.vllm._common import logger

_RESHAPES = (torch.ops.aten.reshape.default, torch.ops.aten.view.default)


class _Fusion(NamedTuple):
    operator: Any
    arguments: dict[str, Any]  # those after the norm's
    place: fx.Node
    results: list[list[fx.Node]]  # for each of the operator's results, the nodes that it replaces
    values: list[Any]  # the results as fake tensors
    replaced: list[fx.Node]  # each node comes before those that it reads


class NormFusion(InductorPass):
    def __call__(self, graph: fx.Graph) -> None:
        ir, count = torch.ops.vllm_ir, 0
        norms = ir.rms_norm.default, ir.fused_add_rms_norm.default
        for norm in [node for node in graph.nodes if node.target in norms]:
            given = _arguments(norm)
            normed = _items(norm, 0) if "x_residual" in given else [norm]
            views = _with_views(normed)
            readers = {user for view in views for user in view.users} - {*views}
            if _is_plain(given) and (fusion := self._match(readers, views)):
                _rewrite(norm, fusion, views)
                count += 1
        logger.debug("Octile fused %d norms", count)

    def _match(self, readers: set[fx.Node], views: list[fx.Node]) -> _Fusion | None:
        if len(readers) != 1:
            return None
        (reader,), ours = readers, torch.ops.octile
        if reader.target not in (ours.frozen_linear.default, ours.fused_mlp.default):
            return None
        given, result = _arguments(reader), reader.meta["val"]
        del given["x"]
        if reader.target is ours.frozen_linear.default:
            fused, fits = ours.norm_linear.default, _is_fp8(given["weight"][0])
        else:  # on a cast input, `fused_mlp` gives bfloat16
            fused, fits = ours.norm_mlp.default, result.dtype == torch.bfloat16
            fits = fits and given.pop("x_scale") is None and _is_fp8(given["gate_up"])
        return _Fusion(fused, given, reader, [[reader]], [result], [reader]) if fits else None


def _is_fp8(node: fx.Node) -> bool:
    """Only then is the input always cast."""
    return bool(node.meta["val"].dtype == torch.float8_e4m3fn)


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
    first = {"x": x, "residual": residual, "norm_weight": given["weight"], "eps": given["epsilon"]}
    with graph.inserting_before(fusion.place):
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
