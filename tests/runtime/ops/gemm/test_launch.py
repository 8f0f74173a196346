"""What the runtime hands to the library, checked without a GPU."""

import gc
import itertools

import pytest
import torch
from support.emulated_library import STREAM, emulate
from support.gemm_cases import Case, GemmTensors, check_all
from support.gemm_fuzz import random_case
from support.gemm_instances import dense_case, gemm_instances, granularities
from support.operands import ones
from support.tensors import assert_same_bits

import octile
from octile._native import cache
from octile.ops.gemm import launch

B = ones(8, 128, block_rows=128, device="cpu")


@pytest.fixture
def launches(monkeypatch):
    return emulate(monkeypatch)


def test_structs_describe_random_problems(launches):
    cases = [random_case(seed) for seed in range(30)]
    check_all([case.but(seed=seed) for case in cases for seed in (0, 1)], "cpu")
    assert len(launches) == 60 and {args.stream for args in launches} == {STREAM}


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_leading_dimensions_in_any_order(launches, order):
    problem = GemmTensors(Case(24, 16, 144), "cpu")
    a = [tensor.unflatten(0, (2, 3, 4)).permute(*order, 3) for tensor in problem.a]
    for _ in range(2):
        assert_same_bits(octile.gemm(a, problem.b), octile.reference.gemm(a, problem.b))


def test_leading_dimensions_become_rows_where_strides_allow(launches):
    data, scale = ones(2, 3, 5, 128, device="cpu")
    octile.gemm((data, scale), B)
    octile.gemm((data[:, :, :1], scale[:, :, :1]), B)
    octile.gemm((data[:, :, :4], scale[:, :, :4]), B)
    octile.gemm(ones(3, 256, 128, block_rows=128, device="cpu"), B)
    octile.gemm(ones(3, 200, 128, block_rows=128, device="cpu"), B)
    shapes = [(args.batch, args.m) for args in launches]
    assert shapes == [(1, 30), (1, 6), (6, 4), (1, 768), (3, 200)]


def test_a_repeated_call_is_planned_once(launches, monkeypatch):
    plans, ask_plan = [], launch.ask_plan
    monkeypatch.setattr(launch, "ask_plan", lambda args: plans.append(args) or ask_plan(args))
    outs = torch.zeros(3, 9, dtype=torch.bfloat16)
    for out in (outs[:1, :8], outs[:1, :8], outs[1:2, :8]):
        octile.gemm(ones(1, 128, device="cpu"), B, out=out)
    assert [args.out.data % 16 for args in plans] == [0, 2]


def test_a_repeated_call_is_still_checked(launches):
    a = ones(8, 128, device="cpu")
    buffer = torch.ones(2, 64)
    a = (a.data, buffer[0, :8, None])
    octile.gemm(a, B, out=buffer[1].view(8, 8))
    with pytest.raises(octile.ArgumentError, match="out overlaps a's scale"):
        octile.gemm(a, B, out=buffer[0].view(8, 8))
    with pytest.raises(octile.ArgumentError, match="out requires grad"):
        octile.gemm(a, B, out=torch.zeros(8, 8, requires_grad=True))
    assert len(launches) == 1


@pytest.mark.parametrize("has_guards", [True, False])
def test_calls_that_differ_only_in_layout_are_told_apart(launches, monkeypatch, has_guards):
    if not has_guards:
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    case = Case(24, 136, 272)
    others = [{"sliced": True}, {"out": "padded"}, {"out_dtype": "float32"}]
    others += [{"scales": ("row_major", "strided")}, {"a_dtype": "float8_e5m2"}]
    check_all([each for other in others for each in [case] * 3 + [case.but(**other)] * 3], "cpu")
    assert len(launches) == 30


def test_shapes_with_equal_element_counts_and_strides_are_told_apart(launches):
    data, scale = ones(64, 128, device="cpu")
    for rows, k in [(8, 128)] * 3 + [(16, 64)] * 3 + [(8, 128)]:
        operand = (data[:rows, :k], scale[:rows])
        assert octile.gemm(operand, operand).tolist() == [[k] * rows] * rows


def test_a_remembered_call_keeps_its_instance_name(launches):
    name = octile.explain(8, 8, 128).kernel
    for _ in range(3):
        octile.gemm(ones(8, 128, device="cpu"), B, options=octile.Options(kernel=name))
        gc.collect()
        assert launches[-1].options.kernel == name.encode()


def test_the_cache_is_bounded(launches, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHED", 4)
    for m in range(1, 12):
        octile.gemm(ones(m, 128, device="cpu"), B)
        assert 1 <= len(cache.planned_calls) <= 4


def test_a_workspace_is_passed_only_where_the_plan_needs_one(launches):
    case = Case(16, 256, 8192)
    check_all([case.using(schedule="data_parallel"), case.using(schedule="stream_k")], "cpu")
    needed = octile.explain(16, 256, 8192, options=octile.Options(schedule="stream_k"))
    assert [args.workspace_bytes for args in launches] == [0, needed.workspace_bytes]
    assert [bool(args.workspace) for args in launches] == [False, True]


def test_one_row_runs_on_an_instance_of_either_block_size(launches):
    kernels = [kernel for kernel in gemm_instances() if kernel.manifest["a_dtype"] == "e4m3"]
    kernels = [kernel for kernel in kernels if [128, 128] in kernel.manifest["granularities"]]
    for kernel in kernels:
        options = octile.Options(kernel=kernel.name)
        assert octile.gemm(ones(1, 128, device="cpu"), B, options=options).eq(128).all()
    assert len(launches) == len(kernels) > 0


def test_every_instances_stream_k_case_splits_some_tile():
    """Only partial sums need more workspace than the same case does with whole tiles."""

    def workspace(kernel, granularity, schedule):
        case = dense_case(kernel, granularity, schedule)
        settings = {"granularity": granularity, "a_dtype": case.a_dtype, "options": case.options}
        return octile.explain(case.m, case.n, case.k, **settings).workspace_bytes

    streaming = [each for each in gemm_instances() if "stream_k" in each.manifest["schedules"]]
    unsplit = [
        (kernel.name, each)
        for kernel in streaming
        for each in granularities(kernel)
        if workspace(kernel, each, "stream_k") <= workspace(kernel, each, "data_parallel")
    ]
    assert streaming and not unsplit
