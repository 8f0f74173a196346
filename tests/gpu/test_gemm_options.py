"""Run-time settings, streams, threads and CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.gemm_cases import Case, GemmTensors, check_all
from support.gemm_instances import dense_case, gemm_instances
from support.gpu import capture
from support.tensors import assert_same_bits

import octile
from octile import Options

SCHEDULES = ["data_parallel", "split_k", "stream_k"]
LARGE = Case(1500, 2200, 1296)


@pytest.mark.parametrize(
    "shape",
    [(1, 2112, 7168), (16, 576, 7168), (128, 4096, 7168), (1000, 7168, 2048), (4224, 4096, 1536)],
    ids=str,
)
def test_model_shapes(shape):
    case = Case(*shape)
    check_all([case, case.using(constant_b=True), case.using(pdl=False)], "cuda")


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_forced_schedules_repeat_their_bits(schedule):
    for case in (Case(16, 576, 7168), Case(200, 1000, 4096), LARGE):
        problem = GemmTensors(case.but(out_dtype="float32").using(schedule=schedule), "cuda")
        first = problem.run().clone()
        problem.check()
        for _ in range(5):
            problem.reset()
            assert_same_bits(problem.run(), first, problem.case)


@pytest.mark.parametrize("family", ["tuned", "collective"])
def test_raster_and_swizzle_change_no_bit(family):
    kernels = [kernel for kernel in gemm_instances() if kernel.family == family]
    if not kernels:
        pytest.skip(f"this library has no {family} instance")
    granularity = tuple(kernels[0].manifest["granularities"][0])
    case = dense_case(kernels[0], granularity, "data_parallel").but(m=1500, n=2200, k=272)
    expected = case.check("cuda")
    for raster in ("heuristic", "along_m", "along_n"):
        for swizzle in (1, 2, 4, 8):
            varied = case.using(raster=raster, swizzle=swizzle)
            assert_same_bits(GemmTensors(varied, "cuda").run(), expected, varied)


def test_sm_limits():
    limits = (1, 2, 3, 67, 131, 10_000)
    check_all([c.using(sm_limit=n) for c in (LARGE, Case(9, 576, 7168)) for n in limits], "cuda")


def test_constant_b_still_waits_for_a():
    """Each product's scales are the output of the product before it."""
    first = GemmTensors(Case(16, 56, 16384, out_dtype="float32").using(constant_b=True), "cuda")
    second = GemmTensors(Case(16, 2112, 7168).using(constant_b=True), "cuda")
    second.a = octile.Scaled(second.a.data, first.out)
    graph = capture(first.reset, first.run, second.run)
    for _ in range(20):
        graph.replay()
        second.check()


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_graphs_replay_with_new_inputs(schedule):
    problem = GemmTensors(Case(48, 1000, 4096, bias="bfloat16").using(schedule=schedule), "cuda")
    graph = capture(problem.run)  # with no call before it
    for _ in range(3):
        problem.refill()
        graph.replay()
        problem.check()


def test_the_current_stream_is_used():
    problem = GemmTensors(Case(64, 256, 512), "cuda")
    problem.run()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        problem.refill()
        problem.run()
        problem.check()


def test_a_thread_that_has_made_no_cuda_call():
    problem = GemmTensors(Case(65, 264, 528), "cuda")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(problem.run).result()
    problem.check()


def test_a_refusal_leaves_out_alone():
    problem = GemmTensors(Case(64, 256, 512, accumulate=True), "cuda")
    with pytest.raises(octile.OctileError, match="no_such_kernel"):
        problem.run(Options(kernel="no_such_kernel"))
    assert_same_bits(problem.out, problem.initial)
