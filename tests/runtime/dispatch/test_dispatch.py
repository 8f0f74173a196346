"""Properties of the library's selector, over seeded random problems."""

import ctypes
import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.gemm_fuzz import GRANULARITIES, GROUPED_GRANULARITY
from support.gemm_instances import A_DTYPES, gemm_instances, granularities
from support.gemv_cases import gemv_instances

import octile
from octile import Options
from octile._native import abi
from octile.dispatch import contiguous_args
from octile.options import pack_options

WORKSPACE_LIMIT = 32_000_000
seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def sizes(bits):
    return st.integers(0, bits).flatmap(lambda power: st.integers(2**power, 2 ** (power + 1)))


def optional(strategy):
    return st.none() | strategy


depths = sizes(11).map(lambda size: 16 * size)
schedules = optional(st.sampled_from(["data_parallel", "split_k", "stream_k"]))


@st.composite
def problems(draw):
    layout = draw(st.sampled_from(["dense", "dense", *GROUPED_GRANULARITY]))
    return {
        "m": draw(sizes(16)),
        "n": draw(sizes(15)),
        "k": draw(depths),
        "layout": layout,
        "granularity": GROUPED_GRANULARITY.get(layout) or draw(st.sampled_from(GRANULARITIES)),
        "batch": draw(st.just(1) | sizes(7)),
        "a_dtype": draw(st.sampled_from(list(A_DTYPES.values()))),
        "out_dtype": draw(st.sampled_from(["bfloat16", "float16", "float32"])),
    }


def assert_legal(plan, problem):
    (kernel,) = [kernel for kernel in octile.kernels() if kernel.name == plan.kernel]
    one_row = 1 in (problem["m"], problem["n"])  # its scales fit either block size
    assert problem["granularity"] in granularities(kernel) or one_row
    assert problem["a_dtype"] == A_DTYPES[kernel.manifest["a_dtype"]]
    assert plan.schedule in kernel.manifest["schedules"]
    assert problem["layout"] == "dense" or plan.schedule != "stream_k"
    assert problem["layout"] != "k_grouped" or plan.schedule == "data_parallel"
    if kernel.family == "gemv":
        assert (problem["layout"], problem["batch"], plan.workspace_bytes) == ("dense", 1, 0)
        assert problem["m"] <= kernel.manifest["tile"][0]
    assert 0 <= plan.workspace_bytes < WORKSPACE_LIMIT
    assert plan.rule and plan.reason and plan.splits >= 1


@seeded
@given(problems(), optional(st.integers(1, 200)), st.booleans())
def test_every_valid_problem_gets_a_legal_plan(problem, sm_limit, batch_invariant):
    options = Options(sm_limit=sm_limit, batch_invariant=batch_invariant)
    plan = octile.explain(**problem, options=options)
    assert_legal(plan, problem)
    assert plan == octile.explain(**problem, options=options)


@seeded
@given(problems(), schedules, optional(sizes(7)), optional(sizes(7)), optional(st.integers(0)))
def test_options_are_honoured_or_refused_with_a_reason(problem, schedule, splits, sms, index):
    kernel = None if index is None else gemm_instances()[index % len(gemm_instances())].name
    options = Options(kernel=kernel, schedule=schedule, splits=splits, sm_limit=sms)
    try:
        plan = octile.explain(**problem, options=options)
    except (octile.UnsupportedError, octile.ArgumentError) as refusal:
        assert len(str(refusal).split()) > 5
        assert (kernel, schedule, splits) != (None, None, None)
        return
    assert_legal(plan, problem)
    assert kernel in (None, plan.kernel)
    if plan.splits > 1:
        assert schedule in (None, plan.schedule) and plan.splits <= (splits or plan.splits)


@seeded
@given(
    sizes(15), depths, st.sampled_from(GRANULARITIES), schedules, st.lists(sizes(17), max_size=9)
)
def test_the_workspace_bound_holds_for_every_m(n, k, granularity, schedule, rows):
    options, args = Options(schedule=schedule), contiguous_args(1, n, k, 1, granularity)
    args.options, bound = pack_options(options), ctypes.c_int64(-1)
    abi.check(abi.library().octile_gemm_workspace_bound(ctypes.byref(args), ctypes.byref(bound)))
    assert 0 <= bound.value < WORKSPACE_LIMIT
    for m in rows:
        plan = octile.explain(m, n, k, granularity=granularity, options=options)
        assert plan.workspace_bytes <= bound.value


@seeded
@given(problems(), sizes(16))
def test_batch_invariant_sums_in_one_order_at_every_m(problem, other_m):
    options = Options(batch_invariant=True)
    plans = [octile.explain(**problem | {"m": m}, options=options) for m in (problem["m"], other_m)]
    assert plans[0].splits == plans[1].splits
    assert all(plan.schedule != "stream_k" and plan.kernel.startswith("tuned") for plan in plans)


@seeded
@given(sizes(10), sizes(13), sizes(14), depths, st.booleans())
def test_recommended_alignments_can_be_used(groups, expected_m, n, k, psum):
    alignment = octile.recommended_alignment(groups, expected_m, n, k, psum=psum)
    assert alignment in (16, 32, 64, 128) or (psum and alignment >= 1)


@pytest.mark.parametrize(
    ("problem", "options", "cause"),
    [
        ({"layout": "masked", "batch": 4}, {"schedule": "stream_k"}, "data_parallel|split_k"),
        ({"layout": "k_grouped", "batch": 4}, {"splits": 2}, "data_parallel"),
        ({"out_dtype": "float32"}, {"splits": 16}, "at most 8 splits"),
        ({}, {"sm_limit": 1, "splits": 2}, "sm_limit"),
    ],
)
def test_a_refusal_names_its_real_cause(problem, options, cause):
    with pytest.raises(octile.UnsupportedError, match=cause):
        octile.explain(64, 4096, 4096, options=octile.Options(**options), **problem)


@pytest.mark.parametrize(
    "options",
    [{"batch_invariant": True}, {"sm_limit": 100}, {"schedule": "data_parallel"}, {"splits": 1}],
)
def test_a_small_weight_gets_a_gemv_instance_unless_the_options_shape_the_work(options):
    for b_format in ("block", "mxfp4"):
        problem = {"m": 2, "n": 576, "k": 768, "b_format": b_format}
        assert octile.explain(**problem).kernel.startswith("gemv")
        assert octile.explain(**problem, options=Options(**options)).kernel.startswith("tuned")


@pytest.mark.parametrize("b_format", ["block", "mxfp4"])
def test_a_large_weight_gets_a_tuned_instance(b_format):
    for m, n, k in [(1, 151936, 4096), (8, 28672, 8192), (5, 25576, 2816)]:
        assert octile.explain(m, n, k, b_format=b_format).kernel.startswith("tuned")


@pytest.mark.parametrize(
    ("problem", "options", "cause"),
    [
        ({"m": 17}, {}, "no more rows than its tile"),
        ({"batch": 2}, {}, "one matrix"),
        ({"layout": "offsets"}, {}, "only dense"),
        ({"a_dtype": "float8_e5m2"}, {}, "other FP8 type"),
        ({}, {"batch_invariant": True}, "batch_invariant"),
        ({}, {"sm_limit": 100}, "sm_limit"),
        ({}, {"splits": 2}, "lacks that schedule"),
    ],
)
def test_a_forced_gemv_instance_names_what_it_cannot_do(problem, options, cause):
    options = Options(kernel=gemv_instances()[0].name, **options)
    with pytest.raises(octile.UnsupportedError, match=cause):
        octile.explain(**{"m": 4, "n": 256, "k": 512} | problem, options=options)


@pytest.mark.parametrize("m", [1, 8, 16, 32, 64])
@pytest.mark.parametrize(("n", "k"), [(7168, 5120), (3584, 18944), (2560, 4096), (2048, 2048)])
def test_a_swapped_tile_fits_the_rows(m, n, k):
    kernel = octile.explain(m, n, k).kernel
    assert "swapped" not in kernel or kernel.startswith(f"tuned_{max(m, 8)}x")


def test_groups_that_cannot_have_rows_cost_nothing():
    few, many = (octile.explain(8, 4096, 7168, layout="offsets", batch=g) for g in (8, 256))
    assert (few.kernel, few.estimated_us) == (many.kernel, many.estimated_us)


def test_the_alignment_is_128_outside_the_measured_family():
    assert octile.recommended_alignment(4, 128, 4096, 256) == 64
    assert octile.recommended_alignment(4, 128, 4096, 256, psum=True) == 128
    for sizes in [
        (16, 128, 4096, 256),
        (8, 64, 4096, 256),
        (4, 512, 4096, 256),
        (4, 128, 64, 1024),
    ]:
        assert octile.recommended_alignment(*sizes) == 128


def test_instances_have_distinct_names_that_start_with_their_family():
    kernels = octile.kernels()
    assert len({kernel.name for kernel in kernels}) == len(set(kernels)) == len(kernels) > 0
    assert all(kernel.name.startswith(kernel.family) for kernel in kernels)


def test_a_plan_prints_each_field():
    plan = octile.explain(16, 4096, 7168)
    printed = dict(line.split(maxsplit=1) for line in str(plan).splitlines())
    assert list(printed) == list(dataclasses.asdict(plan)) and printed["kernel"] == plan.kernel


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("m is -1", {"m": -1}),
        ("n is 18446744073709551617", {"n": 2**64 + 1}),
        ("k must be an int", {"k": 128.0}),
        ("multiple of 16", {"k": 100}),
        ("granularity is", {"granularity": (1, 64)}),
        ("layout is 'psum'", {"layout": "psum"}),
        ("out_dtype is 'int8'", {"out_dtype": "int8"}),
        ("nonesuch", {"options": Options(kernel="nonesuch")}),
    ],
)
def test_explain_names_a_bad_argument(message, changes):
    with pytest.raises(octile.OctileError, match=message):
        octile.explain(**{"m": 16, "n": 128, "k": 128} | changes)
