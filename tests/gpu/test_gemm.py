"""Dense GEMM under the dispatcher's own choices."""

import pytest
import torch
from support.gemm_cases import OUT_DTYPES, Case, GemmTensors, check_all
from support.gemm_fuzz import GRANULARITIES, random_case
from support.operands import OUT_LAYOUTS, SCALE_LAYOUTS
from support.tensors import Guarded, assert_same_bits, bits

import octile

SMALL, LARGE = Case(5, 264, 656), Case(333, 392, 400)


@pytest.mark.parametrize("a_dtype", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("granularity", GRANULARITIES, ids=str)
def test_granularities_and_operand_types(device, granularity, a_dtype):
    cases = [SMALL, LARGE, Case(1, 1, 16), Case(64, 128, 128), LARGE.but(batch=2)]
    check_all([case.but(granularity=granularity, a_dtype=a_dtype) for case in cases], device)


@pytest.mark.parametrize("out", OUT_LAYOUTS)
@pytest.mark.parametrize("out_dtype", OUT_DTYPES)
def test_outputs_bias_and_accumulation(device, out_dtype, out):
    cases = [
        case.but(out_dtype=out_dtype, out=out, bias=bias, accumulate=accumulate)
        for case in (SMALL, LARGE, LARGE.but(n=131))
        for bias, accumulate in [(None, True), ("bfloat16", False), (out_dtype, True)]
    ]
    check_all(cases, device)


@pytest.mark.parametrize("granularity", GRANULARITIES, ids=str)
@pytest.mark.parametrize("case", [SMALL, LARGE.but(batch=2)], ids=["small", "large"])
def test_scale_strides_change_no_bit(device, case, granularity):
    case = case.but(granularity=granularity).using(schedule="data_parallel")
    results = [case.but(scales=(layout, layout)).check(device) for layout in SCALE_LAYOUTS]
    for layout, result in zip(SCALE_LAYOUTS, results, strict=True):
        assert_same_bits(result, results[0], layout)


def test_extreme_values(device):
    cases = [
        case.but(extreme=True, a_dtype=a_dtype, out_dtype="float32", seed=seed)
        for case in (SMALL, LARGE)
        for seed, a_dtype in enumerate(["float8_e4m3fn", "float8_e5m2"])
    ]
    check_all(cases, device)


def test_one_b_for_a_batch(device):
    cases = [
        case.but(batch=3, shared_b=True, scales=(scales, "fast"), granularity=granularity)
        for case in (SMALL, SMALL.but(m=1), LARGE.but(m=128))
        for scales in ("fast", "stacked", "row_major")
        for granularity in [(1, 128), (128, 128)]
    ]
    check_all(cases, device)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 0, 2, 3), (0, 2, 1, 3), (2, 1, 0, 3)], ids=str)
def test_leading_dimensions_in_any_order(device, order):
    problem = GemmTensors(Case(24, 136, 272).using(batch_invariant=True), device)
    expected = problem.run().view(2, 3, 4, -1).permute(order)
    a = [tensor.unflatten(0, (2, 3, 4)).permute(order) for tensor in problem.a]
    for _ in range(2):  # checked, then cached
        assert_same_bits(octile.gemm(a, problem.b, options=problem.case.options), expected)
        out = Guarded(expected.shape, expected.dtype, device, expected.stride())
        octile.gemm(a, problem.b, out=out.tensor, options=problem.case.options)
        assert_same_bits(out.tensor, expected)
        out.assert_intact()


@pytest.mark.parametrize("dim", [0, 1], ids=["batch", "rows"])
@pytest.mark.parametrize("which", [0, 1], ids=["a", "b"])
def test_expanded_operands(device, which, dim):
    problem = GemmTensors(Case(70, 136, 272, batch=3, granularity=(1, 1)), device)
    operands = [problem.a, problem.b]
    operands[which] = octile.Scaled(*(t.narrow(dim, 0, 1).expand_as(t) for t in operands[which]))
    problem.a, problem.b = operands
    problem.run()
    problem.check()


def test_strides_of_size_one_dimensions_are_ignored(device):
    problem = GemmTensors(Case(1, 1, 64, batch=1), device)
    expected = problem.run()
    a, b = [
        (data.as_strided(data.shape, (7, 3, 1)), scale.as_strided(scale.shape, (5, 0, 9)))
        for data, scale in (problem.a, problem.b)
    ]
    out = torch.empty_strided((1, 1, 1), (0, 0, 13), dtype=torch.bfloat16, device=device)
    assert_same_bits(octile.gemm(a, b, out=out), expected)


def test_new_results(device):
    problem = GemmTensors(SMALL.but(out_dtype="float32", bias="float32"), device)
    bias = problem.bias.requires_grad_()
    expected = problem.run()
    for dtype in [None, None, torch.float16, torch.float32]:
        result = octile.gemm(list(problem.a), tuple(problem.b), bias=bias, out_dtype=dtype)
        assert result.is_contiguous() and not result.requires_grad
        torch.testing.assert_close(result, expected.to(dtype or torch.bfloat16))


def test_a_repeated_call_uses_its_own_tensors(device):
    case = SMALL.but(bias="float32")
    problems = [GemmTensors(case.but(seed=seed), device) for seed in range(3)]
    for problem in problems:
        assert problem.run() is problem.out
    for problem in problems:
        problem.check()


def test_a_repeated_call_is_still_checked(device):
    problem = GemmTensors(Case(8, 16, 128), device)
    problem.run()
    before = bits(problem.a.data).clone()
    overlapping = bits(problem.a.data).flatten()[:256].view(torch.bfloat16).view(8, 16)
    with pytest.raises(octile.ArgumentError, match="out overlaps a's data"):
        octile.gemm(problem.a, problem.b, out=overlapping, options=problem.case.options)
    assert torch.equal(bits(problem.a.data), before)
    shifted = Guarded((8, 128), torch.float8_e4m3fn, device, offset=4).tensor
    problem.a = octile.Scaled(shifted, problem.a.scale)
    with pytest.raises(octile.ArgumentError, match="16-byte aligned"):
        problem.run()


def test_autograd_notices_that_out_changed(device):
    problem = GemmTensors(SMALL, device)
    for _ in range(2):
        weight = torch.ones((), device=device, requires_grad=True)
        loss = (weight * problem.out).sum()
        problem.run()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_inference_mode(device):
    with torch.inference_mode():
        check_all([SMALL, SMALL], device)


@pytest.mark.parametrize("granularity", [(1, 128), (1, 1)], ids=str)
def test_batch_invariant_rows_do_not_depend_on_m(device, granularity):
    case = Case(1100, 576, 2048, granularity=granularity, out_dtype="float32", bias="float32")
    problem = GemmTensors(case.using(batch_invariant=True), device)
    whole = problem.run()
    for start, m in [(0, 1), (7, 3), (40, 16), (301, 64), (500, 130), (0, 512)]:
        rows = [tensor[start : start + m] for tensor in problem.a]
        part = octile.gemm(
            rows, problem.b, bias=problem.bias, out_dtype=whole.dtype, options=problem.case.options
        )
        assert_same_bits(part, whole[start : start + m], f"{m} rows from {start}")


@pytest.mark.parametrize("seed", range(0, 60, 15))
def test_random_problems(device, seed):
    check_all([random_case(seed + i, layout="dense") for i in range(15)], device)
