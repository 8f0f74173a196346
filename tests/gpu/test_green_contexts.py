"""Streams of green contexts, which have some of the card's SMs and perhaps only small clusters."""

import contextlib
import ctypes
import functools
from ctypes import byref, c_uint, c_void_p

import pytest
import torch
from support.gemm_cases import Case, GemmTensors
from support.gemm_instances import gemm_instances
from support.tensors import assert_same_bits

import octile
from octile import Options
from octile.dispatch import ask_plan, contiguous_args

SM_RESOURCE = DEFAULT_STREAM = NON_BLOCKING = IGNORE_COSCHEDULING = 1  # from cuda.h
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
# SMs, and the flags of the split. Without coscheduling, the driver allows no large cluster.
SLICES = [(16, 0), (64, 0), (6, IGNORE_COSCHEDULING), (24, IGNORE_COSCHEDULING)]
SHAPES = [(1, 2112, 7168), (16, 576, 7168), (200, 1000, 4096), (1000, 2304, 2048)]
GROUPS = (130, 0, 1, 64, 300)


def driver(name, *arguments):
    status = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    assert status == 0, f"{name} failed with {status}"


class GreenContext:
    def __init__(self, sms, flags):
        torch.zeros(1, device="cuda")  # starts the driver and the primary context
        device = torch.cuda.current_device()
        card, part = (ctypes.c_uint64 * 64)(), (ctypes.c_uint64 * 64)()  # opaque CUdevResources
        description, handle, stream, self.context = (c_void_p() for _ in range(4))
        driver("cuDeviceGetDevResource", device, card, SM_RESOURCE)
        driver("cuDevSmResourceSplitByCount", part, byref(c_uint(1)), card, None, flags, sms)
        driver("cuDevResourceGenerateDesc", byref(description), part, 1)
        driver("cuGreenCtxCreate", byref(handle), description, device, DEFAULT_STREAM)
        driver("cuGreenCtxStreamCreate", byref(stream), handle, NON_BLOCKING, 0)
        driver("cuCtxFromGreenCtx", byref(self.context), handle)
        self.stream = torch.cuda.ExternalStream(stream.value)

    @contextlib.contextmanager
    def on_its_stream(self):
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            yield
        self.stream.synchronize()

    @contextlib.contextmanager
    def as_current_context(self):
        """The default stream then belongs to it, as after PyTorch's `set_context`."""
        torch.cuda.synchronize()
        driver("cuCtxPushCurrent_v2", self.context)
        try:
            yield
            driver("cuStreamSynchronize", None)
        finally:
            driver("cuCtxPopCurrent_v2", byref(c_void_p()))


# They are never destroyed, since PyTorch's allocator keeps their streams.
green_context = functools.cache(GreenContext)


@pytest.fixture(params=SLICES, ids=str)
def green(request):
    return green_context(*request.param)


def plan_on(stream, *shape):
    args = contiguous_args(*shape, 1, (1, 128))
    args.stream = stream
    return ask_plan(args)


def check(problem, scope):
    problem.reset()
    with scope():
        problem.run()
    problem.check()


def test_plans_count_only_the_contexts_sms():
    shape = (4096, 7168, 2048)
    whole = plan_on(None, *shape)
    half, eighth = (plan_on(green_context(sms, 0).stream.cuda_stream, *shape) for sms in (64, 16))
    assert half.rule == eighth.rule == "cost model"
    assert eighth.estimated_us > 2 * half.estimated_us > 2 * whole.estimated_us
    with green_context(16, 0).as_current_context():
        assert plan_on(None, *shape) == eighth
    assert plan_on(None, *shape) == whole


@pytest.mark.parametrize("schedule", [None, "data_parallel", "split_k", "stream_k"])
def test_a_call_moves_between_the_card_and_a_slice(green, schedule):
    """Python remembers each call's workspace, whose size differs between them."""
    for shape in SHAPES:
        problem = GemmTensors(Case(*shape, options=Options(schedule=schedule)), "cuda")
        for scope in (contextlib.nullcontext, green.on_its_stream, contextlib.nullcontext):
            check(problem, scope)


@pytest.mark.parametrize("schedule", [None, "stream_k"])
def test_the_default_stream_follows_the_current_context(green, schedule):
    for m, n, k in SHAPES:
        problem = GemmTensors(Case(m, n + 64, k, options=Options(schedule=schedule)), "cuda")
        for scope in (green.as_current_context, contextlib.nullcontext, green.as_current_context):
            check(problem, scope)


def test_a_forced_split_runs_or_is_refused_with_the_reason(green):
    kernel = next(
        each.name
        for each in gemm_instances()
        if (each.family, each.manifest["a_dtype"]) == ("tuned", "e4m3")
        and "split_k" in each.manifest["schedules"]
        and [1, 128] in each.manifest["granularities"]
    )
    ran = []
    for splits in range(2, 9):
        options = Options(kernel=kernel, schedule="split_k", splits=splits)
        try:
            check(GemmTensors(Case(16, 576, 7168, options=options), "cuda"), green.on_its_stream)
            ran.append(splits)
        except octile.OctileError as error:
            assert "larger cluster than this green context" in str(error)
    assert ran == list(range(2, 2 + len(ran)))
    if green is green_context(64, 0):
        assert 8 in ran


@pytest.mark.parametrize("layout", ["offsets", "masked"])
def test_grouped_gemm(green, layout):
    check(GemmTensors(Case(0, 1024, 512, layout, GROUPS), "cuda"), green.on_its_stream)


def test_casts_keep_their_bits(green):
    x = torch.randn(2, 4096, 1024, device="cuda", dtype=torch.bfloat16)
    counts = torch.full((2,), 4096, device="cuda", dtype=torch.int32)

    def casts():
        return [*octile.quantize(x, (128, 128)), *octile.silu_mul_quantize(x, counts=counts)]

    with green.on_its_stream():
        results = casts()
    for result, expected in zip(results, casts(), strict=True):
        assert_same_bits(result, expected, "a cast on a green context")


def test_a_contexts_first_call_can_be_captured():
    """The library asks the driver about a new context in the middle of the capture."""
    green = green_context(32, 0)
    problem = GemmTensors(Case(200, 1000, 4096), "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=green.stream):
        problem.run()
    problem.reset()
    with green.on_its_stream():
        graph.replay()
    problem.check()


def test_planning_for_the_default_stream_leaves_a_capture_valid():
    """While a blocking stream is captured, most uses of the default stream end the capture."""
    problem = GemmTensors(Case(16, 576, 7168), "cuda")
    blocking = c_void_p()
    driver("cuStreamCreate", byref(blocking), 0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.ExternalStream(blocking.value)):
        for default_stream in (None, LEGACY_STREAM, PER_THREAD_STREAM):
            plan_on(default_stream, 16, 576, 7168)
        problem.run()
    graph.replay()
    problem.check()
