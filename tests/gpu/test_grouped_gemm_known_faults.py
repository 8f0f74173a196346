"""Grouped inputs that have broken other FP8 libraries."""

import math

import pytest
import torch
from support.gemm_cases import ROW_GROUPED, Case, GemmTensors, check_all
from support.gemm_instances import gemm_instances, granularities
from support.operands import ones
from support.tensors import Guarded, assert_same_bits, bits

import octile
from octile import Options


@pytest.mark.parametrize("layout", [*ROW_GROUPED, "k_grouped"])
def test_every_group_is_empty(device, layout):
    case = Case(128, 256, 256, layout, (0, 0, 0), alignment=16 if layout == "indices" else 1)
    check_all([case, case.but(m=0)], device)


@pytest.mark.parametrize("capacity", [8, 16, 32])
def test_small_masked_capacity(device, capacity):
    counts = (capacity, 1, 0, capacity)
    weights = torch.arange(1.0, 5, device=device).view(4, 1, 1).expand(4, 256, 256)
    b = (weights.to(torch.float8_e4m3fn).contiguous(), torch.ones(4, 2, 2, device=device))
    out = Guarded((4, capacity, 256), torch.bfloat16, device)
    expected = out.tensor.clone()
    for group, count in enumerate(counts):
        expected[group, :count] = 256 * (group + 1)
    groups = octile.Masked(torch.tensor(counts, dtype=torch.int32, device=device))
    octile.grouped_gemm(ones(4, capacity, 256, device=device), b, groups, out=out.tensor)
    assert_same_bits(out.tensor, expected)
    out.assert_intact()


@pytest.mark.parametrize("dropped", [0, 16, 96, 128, 256])
def test_a_dropped_row_leaves_its_group_whole(device, dropped):
    problem = GemmTensors(Case(0, 256, 256, "indices", (100, 200), alignment=128), device)
    problem.routing[dropped], problem.valid[dropped] = -1, False
    problem.run()
    kept = problem.valid[:, 0]
    whole = GemmTensors(problem.case, device).run()
    assert_same_bits(problem.out[kept], whole[kept])


@pytest.mark.parametrize("padding", [-1, 2, 2**31 - 1, -(2**31)])
def test_padding_indices(device, padding):
    problem = GemmTensors(Case(0, 256, 256, "indices", (100, 128), alignment=256), device)
    assert problem.routing.tolist() == [0] * 100 + [-1] * 156 + [1] * 128
    problem.routing[100:256] = padding
    octile.grouped_gemm(problem.a, problem.b, octile.Indices(problem.routing), out=problem.out)
    problem.check()


@pytest.mark.parametrize(
    ("layout", "alignment"),
    [("offsets", 1), ("offsets", 64), ("indices", 16), ("indices", 128), ("masked", 1)],
)
def test_garbage_in_padding(device, layout, alignment):
    problem = GemmTensors(Case(200, 256, 256, layout, (1, 0, 33), alignment), device)
    problem.poison_padding(0, 0.0)
    problem.run()
    problem.check()
    expected = problem.result()
    for scale in (math.nan, math.inf, 3e38):
        problem.poison_padding(0x7F, scale)
        problem.reset()
        problem.run()
        assert_same_bits(problem.result(), expected, f"padding scales of {scale}")


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_empty_k_groups(device, dtype, accumulate):
    case = Case(128, 128, 0, "k_grouped", (0, 128, 0, 256, 0), out_dtype=dtype)
    problem = GemmTensors(case.but(accumulate=accumulate), device)
    problem.run()
    problem.check()
    untouched = problem.initial if accumulate else torch.zeros_like(problem.out)
    assert_same_bits(problem.out[::2], untouched[::2])


@pytest.mark.parametrize("accumulate", [False, True])
def test_k_groups_do_not_race(accumulate):
    case = Case(768, 2048, 0, "k_grouped", (128, 128, 256, 256, 128, 256, 256, 256))
    problem = GemmTensors(case.but(out_dtype="float32", accumulate=accumulate), "cuda")
    first = problem.run().clone()
    problem.check()
    differing = torch.zeros_like(first, dtype=torch.bool)
    for _ in range(200):
        problem.reset()
        differing |= bits(problem.run()) != bits(first)
    assert not differing.any(), f"{int(differing.sum())} elements changed between runs"


def test_clusters_do_not_span_two_k_groups():
    problem = GemmTensors(Case(192, 3072, 0, "k_grouped", (128, 256)), "cuda")
    expected = problem.run().clone()
    problem.check()
    for kernel in gemm_instances():
        serves = kernel.family == "tuned" and (1, 1) in granularities(kernel)
        if serves and kernel.manifest["a_dtype"] == "e4m3":
            problem.reset()
            assert_same_bits(problem.run(Options(kernel=kernel.name)), expected, kernel.name)


@pytest.mark.parametrize("layout", ROW_GROUPED)
def test_experts_past_2_to_the_31_elements(layout):
    groups, n, k = 130, 4096, 4096
    alone = GemmTensors(Case(0, n, k, layout, (20,), 16 if layout == "indices" else 1), "cuda")
    among = GemmTensors(alone.case.but(n=1, sizes=(0,) * (groups - 1) + (20,)), "cuda")
    data = torch.zeros(groups, n, k, dtype=torch.uint8, device="cuda")
    scale = torch.ones(groups, n // 128, k // 128, device="cuda")
    data[-1], scale[-1] = bits(alone.b.data[0]), alone.b.scale[0]
    a = [t.expand(groups, -1, -1).contiguous() for t in alone.a] if layout == "masked" else alone.a
    result = octile.grouped_gemm(a, (data.view(torch.float8_e4m3fn), scale), among.groups())
    assert_same_bits(result[-1:] if layout == "masked" else result, alone.run())
