"""Dense inputs that have broken other FP8 libraries."""

import functools
import math

import pytest
import torch
from support.gemm_cases import Case, GemmTensors, check_all
from support.gpu import capture
from support.operands import ones
from support.tensors import POISON, Guarded, assert_same_bits, bits

import octile
from octile._native import abi
from octile.dispatch import ask_plan
from octile.ops.gemm.call import Call, check_call
from octile.ops.gemm.launch import gemm_args

STREAM_K = Case(16, 2560, 8192).using(schedule="stream_k")


@pytest.mark.parametrize("m", [1, 2, 3, 5, 127])
def test_m_that_is_not_a_multiple_of_4(device, m):
    b = ones(256, 256, block_rows=128, device=device)
    rows = torch.arange(1.0, m + 1, device=device)[:, None]
    for strides in [(1, m), (1, -(-m // 4) * 4), (2, 1)]:
        scale = Guarded((m, 2), torch.float32, device, strides).tensor.copy_(rows)
        out = Guarded((m, 256), torch.float32, device, guard=4096)
        octile.gemm((ones(m, 256, device=device).data, scale), b, out=out.tensor)
        assert_same_bits(out.tensor, (256 * rows).expand(m, 256), f"scale strides {strides}")
        out.assert_intact()


@pytest.mark.parametrize("n", [576, 2112])
def test_a_partial_last_block_has_its_own_scale(device, n):
    a, b = (ones(rows, 1024, block_rows=128, device=device) for rows in (1088, n))
    a.scale[-1], b.scale[-1] = 2, 8
    expected = torch.full((1088, n), 1024.0, dtype=torch.bfloat16)
    expected[1024:] *= 2
    expected[:, n - 64 :] *= 8
    assert_same_bits(octile.gemm(a, b), expected)


@pytest.mark.parametrize(("k", "total"), [(192, 384), (16, 64), (144, 192), (1152, 1536)])
@pytest.mark.parametrize("m", [4, 200])
def test_k_tails(device, m, k, total):
    a = ones(m, k, device=device)
    a.scale[:, -1] = 4
    result = octile.gemm(a, ones(256, k, block_rows=128, device=device))
    assert_same_bits(result, torch.full((m, 256), total, dtype=torch.bfloat16))


def test_sliced_operands(device):
    problem = GemmTensors(Case(4, 256, 256), device)
    sliced = []
    for data, scale in (problem.a, problem.b):
        wide = Guarded(data.shape, data.dtype, device, (384, 1)).tensor
        bits(wide).copy_(bits(data))
        sliced.append((wide, scale))
    out = Guarded((4, 256), torch.bfloat16, device, (384, 1))
    assert_same_bits(octile.gemm(*sliced, out=out.tensor), problem.run())
    out.assert_intact()


@pytest.mark.parametrize("m", [4, 200])
def test_padded_weight_scales(device, m):
    problem = GemmTensors(Case(m, 384, 384), device)
    assert problem.b.scale.stride() == (3, 1)
    padded = Guarded((3, 3), torch.float32, device, (4, 1)).tensor.copy_(problem.b.scale)
    assert_same_bits(octile.gemm(problem.a, (problem.b.data, padded)), problem.run())
    problem.check()


@pytest.mark.parametrize("shape", [(0, 128, 128), (8, 0, 128), (8, 136, 0), (0, 0, 0)], ids=str)
def test_nothing_to_do(device, shape):
    m, n, k = shape
    result = octile.gemm(ones(m, k, device=device), ones(n, k, block_rows=128, device=device))
    assert_same_bits(result, torch.zeros(m, n, dtype=torch.bfloat16))
    case = Case(*shape)
    cases = [case, case.but(bias="float32"), case.but(accumulate=True), case.but(batch=0)]
    check_all([*cases, case.but(batch=2, shared_b=True), Case(8, 8, 16, batch=0)], device)


@pytest.mark.parametrize("splits", [2, 3, 64, 65, 200])
@pytest.mark.parametrize("schedule", ["split_k", "stream_k"])
def test_split_counts_end_or_are_refused(schedule, splits):
    """Through the C interface, twice on each of two streams, with workspaces full of 0xFF."""
    problems = [GemmTensors(STREAM_K.using(schedule=schedule, splits=splits), "cuda") for _ in "12"]
    streams, launches, workspaces = [torch.cuda.Stream() for _ in problems], [], []
    for problem, stream in zip(problems, streams, strict=True):
        call = Call(abi.Layout.DENSE, problem.a, problem.b, options=problem.case.options)
        args = gemm_args(call, check_call(call), problem.out)
        try:
            size = ask_plan(args).workspace_bytes
        except octile.UnsupportedError as refusal:
            assert splits > 8 and "split" in str(refusal)
            return
        workspaces.append(torch.full((size,), POISON, dtype=torch.uint8, device="cuda"))
        args.workspace, args.workspace_bytes = workspaces[-1].data_ptr(), size
        args.stream = stream.cuda_stream
        launches.append(args)
    torch.cuda.synchronize()
    for args in launches * 2:
        abi.check(abi.library().octile_gemm(bytes(args)))
    torch.cuda.synchronize()
    for problem in problems:
        problem.check()


@pytest.mark.parametrize("m", [16, 512])
def test_a_gemm_waits_for_the_cast_before_it(m):
    """The cast is slow, and the GEMM reads the rows that it writes last."""
    x = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")
    cast = octile.quantize(x)
    a, b = [tensor[-m:] for tensor in cast], GemmTensors(Case(1, 512, 4096), "cuda").b
    torch.cuda.synchronize()
    expected = octile.gemm(a, b)
    assert expected.isfinite().all()
    differing = torch.zeros((), dtype=torch.int64, device="cuda")

    def once():
        bits(cast.data).fill_(POISON)
        cast.scale.fill_(math.nan)
        octile.quantize(x, out=cast)
        differing.add_((octile.gemm(a, b, options=octile.Options(pdl=True)) != expected).sum())

    graph = capture(*[once] * 10)
    for _ in range(100):
        graph.replay()
    assert differing.item() == 0


def test_graphs_keep_their_workspace():
    small = [GemmTensors(STREAM_K.but(n=n), "cuda") for n in (640, 2560)]
    graphs = [capture(problem.run) for problem in small]
    STREAM_K.but(m=2100, n=4096, k=2048).check("cuda")
    sizes = [2**power for power in range(9, 26)]
    canaries = [torch.full((size,), 7, dtype=torch.uint8, device="cuda") for size in sizes * 2]
    for problem, graph in zip(small, graphs, strict=True):
        problem.refill()
        graph.replay()
        problem.check()
        assert_same_bits(problem.result(), problem.run())
    assert all((canary == 7).all() for canary in canaries)


@pytest.mark.parametrize(("m", "n", "k"), [(66_000, 32_768, 128), (524_416, 128, 4096)])
def test_past_2_to_the_31_elements(m, n, k):
    tail = GemmTensors(Case(300, n, k).using(batch_invariant=True), "cuda")
    data = torch.zeros(m, k, dtype=torch.uint8, device="cuda")
    scale = torch.ones(k // 128, m, device="cuda").T
    data[-300:], scale[-300:] = bits(tail.a.data), tail.a.scale
    a = (data.view(torch.float8_e4m3fn), scale)
    result = octile.gemm(a, tail.b, options=tail.case.options)
    assert_same_bits(result[-300:], tail.run())
    assert not result[:-300].any()


needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@needs_two_gpus
def test_tensors_on_a_gpu_that_is_not_the_current_one():
    with torch.cuda.device(0):
        check_all([Case(64, 256, 512), STREAM_K, STREAM_K], "cuda:1")
        assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("other", ["cpu", pytest.param("cuda:1", marks=needs_two_gpus)])
def test_tensors_on_two_devices(other):
    operand = functools.partial(ones, 128, 128)
    octile.gemm(operand(device="cuda:0"), operand(device="cuda:0"))
    with pytest.raises(octile.ArgumentError, match=f"b's data is on {other} but a is on cuda:0"):
        octile.gemm(operand(device="cuda:0"), operand(device=other))
