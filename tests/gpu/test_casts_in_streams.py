"""What a cast does to its stream and to device memory."""

import pytest
import torch
from support.casts import assert_same_cast
from support.gpu import capture
from support.tensors import assert_same_bits, relative_error
from torch.utils._pytree import tree_leaves

import octile
from octile import reference

CALLS = {
    "1x128": lambda module, x: module.quantize(x),
    "128x1": lambda module, x: module.quantize(x, (128, 1)),
    "128x128": lambda module, x: module.quantize(x, (128, 128)),
    "MX dim0": lambda module, x: module.quantize(x, (1, 32)),
    "MX dim1": lambda module, x: module.quantize(x, (32, 1)),
    "both": lambda module, x: module.quantize_both(x),
    "silu": lambda module, x: module.silu_mul_quantize(x),
    "scale_dim0": lambda module, x: module.scale_dim0(x),
    "scale_dim1": lambda module, x: module.scale_dim1(x),
}


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


@pytest.mark.parametrize("name", CALLS)
def test_a_sliced_and_transposed_input_needs_no_memory_but_the_results(name):
    x = normal(3, 4, 512, 256)[:, :2].mT
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    results = tree_leaves(CALLS[name](octile, x))
    assert torch.cuda.memory_stats()["allocation.all.allocated"] - before == len(results)


@pytest.mark.parametrize("name", CALLS)
def test_a_graph_replays_on_new_values(name):
    x, results = normal(256, 512), []
    graph = capture(lambda: results.extend(tree_leaves(CALLS[name](octile, x))))
    x.normal_()
    graph.replay()
    for actual, expected in zip(results, tree_leaves(CALLS[name](reference, x)), strict=True):
        assert_same_bits(actual, expected)


def test_dependent_casts_wait_for_each_other():
    """Each kernel starts early, and reads what the one before it is still writing."""

    def chain(module, x):
        for block in [(1, 128), (32, 1), (128, 128), (1, 32)] * 4:
            x = module.scale_dim1(module.dequantize(module.quantize(x, block)))[0]
        return x

    x, results = normal(1024, 2048), []
    graph = capture(lambda: results.append(chain(octile, x)))
    for _ in range(5):
        x.normal_()
        graph.replay()
        assert_same_bits(results[0], chain(reference, x))


def test_a_graph_of_masked_silu_follows_new_counts():
    x = normal(3, 40, 512)
    counts = torch.zeros(3, dtype=torch.int32, device="cuda")
    out, expected = (reference.silu_mul_quantize(x * 0) for _ in range(2))
    graph = capture(lambda: octile.silu_mul_quantize(x, counts=counts, out=out))
    counts.copy_(torch.tensor([40, 0, 17]))
    graph.replay()
    assert_same_cast(out, reference.silu_mul_quantize(x, counts=counts, out=expected))


def test_column_wise_casts_are_gemm_operands():
    a, b = normal(256, 200), normal(256, 136)
    product = octile.gemm(octile.quantize(a, (128, 1)).T, octile.quantize(b, (128, 1)).T)
    assert relative_error(product, a.double().T @ b.double()) < 0.05


@pytest.mark.parametrize("name", CALLS)
def test_past_two_to_the_31_elements(name):
    x = torch.empty(524416, 4096, dtype=torch.bfloat16, device="cuda")
    x[-128:].normal_()
    whole, alone = (tree_leaves(CALLS[name](octile, part)) for part in (x, x[-128:]))
    if name == "scale_dim1":
        whole[1], alone[1] = whole[1].view(4096, -1).T, alone[1].view(4096, -1).T
    for actual, expected in zip(whole, alone, strict=True):
        assert_same_bits(actual[-len(expected) :], expected)
    del x, whole, actual
    torch.cuda.empty_cache()


def test_one_row_past_two_to_the_31_elements_and_back():
    x = torch.empty(1, 2**31 + 256, dtype=torch.bfloat16, device="cuda")
    x[:, -256:].normal_()
    expected = reference.dequantize(reference.quantize(x[:, -256:]))
    assert_same_bits(octile.dequantize(octile.quantize(x))[:, -256:], expected)
    del x
    torch.cuda.empty_cache()
