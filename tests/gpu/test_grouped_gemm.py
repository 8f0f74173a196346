"""Grouped GEMM under the dispatcher's own choices."""

import random

import pytest
import torch
from support.formats import expert
from support.gemm_cases import OUT_DTYPES, Case, GemmTensors, check_all
from support.gemm_fuzz import GROUPED_GRANULARITY, random_case, random_sizes
from support.gpu import capture
from support.operands import OUT_LAYOUTS, SCALE_LAYOUTS
from support.tensors import assert_same_bits, relative_error

import octile

ROUTED = Case(0, 264, 400, sizes=(150, 0, 1, 128, 37, 0))
ROW_CASES = [
    *[ROUTED.but(layout="offsets", alignment=alignment) for alignment in (1, 64, 128)],
    *[ROUTED.but(layout="indices", alignment=alignment) for alignment in (16, 32, 64, 128)],
    ROUTED.but(layout="masked"),
]
K_CASE = Case(133, 264, 0, layout="k_grouped", sizes=(256, 0, 128, 640))
ONE_OF_EACH = [ROW_CASES[0], ROW_CASES[3], ROW_CASES[-1]]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda c: f"{c.layout}{c.alignment}")


@each([*ROW_CASES, K_CASE])
def test_layouts(device, case):
    cases = [case, case.but(m=1111), case.but(a_dtype="float8_e5m2", sliced=True)]
    check_all([*cases, case.but(n=1), case.but(n=0), case.but(k=0), case.but(sizes=())], device)


@each([*ONE_OF_EACH, K_CASE])
def test_outputs_and_scale_strides(device, case):
    cases = [case.but(out_dtype=dtype, out=out) for dtype in OUT_DTYPES for out in OUT_LAYOUTS]
    check_all(cases + [case.but(scales=(layout, layout)) for layout in SCALE_LAYOUTS], device)


def test_k_groups_accumulate_and_may_end_in_a_tail(device):
    cases = [K_CASE.but(accumulate=True, out_dtype=dtype) for dtype in OUT_DTYPES]
    check_all([*cases, K_CASE.but(sizes=(128, 176)), K_CASE.but(k=2048)], device)


@each(ONE_OF_EACH)
def test_a_wrong_expected_m_changes_no_bit(device, case):
    results = []
    for expected_m in (None, 0, 1, 20, 192, 100_000):
        problem = GemmTensors(case.but(expected_m=expected_m), device)
        problem.run()
        problem.check()
        results.append(problem.result())
        assert_same_bits(results[-1], results[0], problem.case)


@each([*ONE_OF_EACH, K_CASE])
def test_new_results(device, case):
    problem = GemmTensors(case.but(out_dtype="float32"), device)
    problem.run()
    arguments = {"out_dtype": torch.float32}
    for _ in range(2):  # checked, then cached
        if case.layout == "k_grouped":
            result = octile.k_grouped_gemm(problem.a, problem.b, problem.routing, **arguments)
        else:
            result = octile.grouped_gemm(problem.a, problem.b, problem.groups(), **arguments)
        assert_same_bits(result.masked_fill(~problem.valid, 0), problem.result())


@pytest.mark.parametrize("groups", [1024, 1500])
@each([*ONE_OF_EACH, K_CASE])
def test_many_skewed_groups(device, case, groups):
    draw = random.Random(groups)
    sizes = [draw.choice([0, 0, 0, 0, 1, 5]) for _ in range(groups)]
    sizes[-1] = 9
    if case.layout == "k_grouped":
        case = case.but(m=8, sizes=tuple(128 * (size > 1) for size in sizes))
    else:
        sizes[draw.randrange(groups)] = 40 if case.layout == "masked" else 3000
        case = case.but(k=32, sizes=tuple(sizes))
    check_all([case.but(n=24)], device)


@pytest.mark.parametrize("layout", GROUPED_GRANULARITY)
def test_random_routings(device, layout):
    check_all([random_case(seed, layout=layout) for seed in range(20)], device)


@each([*ROW_CASES, K_CASE])
def test_one_graph_serves_every_routing(case):
    draw, along_k = random.Random(0), case.layout == "k_grouped"
    problem = GemmTensors(case.but(k=2048) if along_k else case.but(m=2500), "cuda")
    graph = capture(problem.run)
    for _ in range(5):
        sizes = random_sizes(draw, len(case.sizes), 130)
        problem.reroute(tuple(128 * (size % 4) for size in sizes) if along_k else sizes)
        graph.replay()
        problem.check()


@pytest.mark.parametrize(
    ("layout", "alignment", "routing", "sizes"),
    [
        ("offsets", 1, [-5, 40, 20, 2**31 - 1, 90], (0, 40, 0, 260, 0)),
        ("offsets", 64, [10, -(2**31), 100, 290, 2**31 - 1], (10, 0, 36, 162)),
        ("masked", 1, [-1, 301, 2**31 - 1, -(2**31), 7], (0, 300, 300, 0, 7)),
        ("k_grouped", 1, [-128, 200, 100, 2**31 - 1, 256], (0, 200, 0, 200, 0)),
    ],
)
def test_routing_out_of_range_is_clamped(device, layout, alignment, routing, sizes):
    problem = GemmTensors(Case(300, 136, 400, layout, (0,) * 5, alignment), device)
    problem.case = problem.case.but(sizes=sizes)
    problem.routing.copy_(torch.tensor(routing))
    problem.refill()
    problem.run()
    problem.check()


@pytest.mark.parametrize("alignment", [16, 128])
def test_indices_in_any_order(device, alignment):
    problem = GemmTensors(Case(0, 136, 256, "offsets", (128,) * 4), device)
    indices = torch.randint(-3, 7, (512,), generator=torch.manual_seed(0)).to(device)
    groups = octile.Indices(indices, alignment)
    octile.grouped_gemm(problem.a, problem.b, groups, out=problem.out)
    for group in range(4):
        b, rows = expert(problem.b, group), indices == group
        expected = octile.gemm(problem.a, b, options=octile.Options(batch_invariant=True))
        assert relative_error(problem.out[rows], expected[rows]) < 1e-3
    problem.guarded.assert_intact()


def test_groups_that_start_anywhere(device):
    """Rows that are sorted but not padded, under the default alignment, and ragged K groups."""
    sizes = (5, 0, 300, 1, 130, 77)
    cases = [Case(0, 264, 256, "indices", sizes, alignment=128, gap=gap) for gap in (0, 2, 135)]
    ragged = K_CASE.but(sizes=sizes, k=640)
    cases += [ragged, ragged.but(accumulate=True, formats=("per_row", "per_row"))]
    check_all([*cases, ragged.but(formats=("mxfp8", "mxfp4"))], device)
