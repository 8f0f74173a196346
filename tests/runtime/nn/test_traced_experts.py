"""Both passes of trainable and frozen experts under compilers, transforms and CUDA graphs."""

import pytest
import torch
from support.calls import also_emulated, assert_same_results
from support.trained_experts import (
    biased,
    frozen_layer,
    layer_of,
    step,
    with_biases,
)

import octile

device = also_emulated
pytestmark = pytest.mark.filterwarnings("error:.*needs a gradient")


class Trained(torch.nn.Module):
    def forward(self, *layer):
        return with_biases(*layer)


def both_kinds(device, kind, tokens=70):
    if kind == "trainable":
        return Trained(), biased(layer_of(device, 2 * tokens)), (0, 1, 2, 4, 5, 6)
    return *frozen_layer(device, kind, tokens=tokens), (0, 2)


@pytest.mark.parametrize("kind", ["trainable", "block", "mxfp4"])
def test_compiled_and_exported_experts_give_eagers_gradients(device, kind):
    layer, inputs, learned = both_kinds(device, kind)
    expected = step(layer, inputs, learned)
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_results(step(compiled, inputs, learned), expected)
    others = both_kinds(device, kind, 33)[1]
    assert_same_results(step(compiled, others, learned), step(layer, others, learned))
    exported = torch.export.export(layer, tuple(inputs)).module()
    assert_same_results(step(exported, inputs, learned), expected)


@pytest.mark.parametrize("kind", ["trainable", "block"])
def test_torch_func_is_refused_by_name(kind):
    layer, (x, *rest), _ = both_kinds("cpu", kind)
    with pytest.raises(octile.UnsupportedError, match=r"torch\.func"):
        torch.func.grad(lambda x: layer(x, *rest).float().sum())(x)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["trainable", "block", "mxfp4"])
def test_both_passes_are_captured_so_nothing_synchronizes(kind):
    layer, inputs, learned = both_kinds("cuda", kind)
    inputs = [t.requires_grad_(i in learned) for i, t in enumerate(inputs)]

    def both_passes():
        y = layer(*inputs)
        return y.detach(), *torch.autograd.grad(y, [inputs[i] for i in learned], y.detach())

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        both_passes()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = both_passes()
    ids = next(each for each in inputs if not each.is_floating_point())
    ids.copy_(ids.flip(0))
    graph.replay()
    assert_same_results(results, both_passes())
