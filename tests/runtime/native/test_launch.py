"""What every operation's launches share: the device switch, the cache and tensors' versions."""

import contextlib

import pytest
import torch
from support.cast_fuzz import check_random_cast
from support.emulated_library import emulate
from support.operands import ones

import octile
from octile._native import abi, launch
from octile.ops.cast import spec as cast_spec


@pytest.fixture
def current(monkeypatch):
    """A stack whose top is the current device."""
    stack = [0]

    @contextlib.contextmanager
    def device(index):
        stack.append(index)
        try:
            yield
        finally:
            stack.pop()

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(launch, "current_device", lambda: stack[-1])
    monkeypatch.setattr(launch, "current_stream", lambda index: 100 + index)
    return stack


def launch_on(index, function, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: index, raising=False)
    x, data = torch.ones(2, 4)
    tensors = {"x.data": x}, {"data.data": data}
    launch.Launch(function, abi.CastArgs(), *tensors, allocates=False).first([])


@pytest.mark.parametrize("index", [0, 1])
def test_a_call_runs_on_the_given_device_and_its_stream(current, index, monkeypatch):
    seen = []

    def function(packed):
        seen.append((abi.CastArgs.from_buffer_copy(packed).stream, current[-1]))

    launch_on(index, function, monkeypatch)
    assert seen == [(100 + index, index)] and current == [0]


@pytest.mark.parametrize("index", [0, 1])
def test_a_failure_restores_the_device_and_raises_the_message_of_the_library(
    current, index, monkeypatch
):
    with pytest.raises(octile.ArgumentError, match="NULL"):
        launch_on(index, lambda packed: abi.library().octile_gemm(None), monkeypatch)
    assert current == [0]


def test_structs_describe_random_casts_when_new_and_when_repeated(monkeypatch):
    launches = emulate(monkeypatch)
    for seed in range(90):
        for _ in range(2):
            check_random_cast(seed, "cpu")
    assert {args.op for args in launches} == set(cast_spec.Op)


def test_a_repeated_cast_skips_its_checks(monkeypatch):
    launches = emulate(monkeypatch)
    octile.quantize(torch.ones(4, 128))
    monkeypatch.delattr("octile.ops.cast.launch.prepare")
    assert octile.quantize(torch.full((4, 128), 448.0)).scale.eq(1).all() and len(launches) == 2


def test_leading_dimensions_past_the_structs_two_take_more_launches(monkeypatch):
    launches = emulate(monkeypatch)
    x = torch.randn(3, 4, 5, 6, 128)[:2, :3, :4]
    for _ in range(2):
        q = octile.quantize(x)
        assert torch.equal(octile.dequantize(q), octile.reference.dequantize(q))
        assert torch.equal(q.scale, octile.reference.quantize(x).scale)
    assert len(launches) == 2 * (2 + 1)


@pytest.mark.parametrize("operation", ["quantize", "silu_mul_quantize", "gemm"])
def test_autograd_sees_every_write(monkeypatch, operation):
    emulate(monkeypatch)
    q, out = ones(4, 128, device="cpu"), torch.ones(4, 4)
    write, written = {
        "quantize": (lambda: octile.quantize(torch.ones(4, 128), out=q), q.scale),
        "silu_mul_quantize": (lambda: octile.silu_mul_quantize(torch.ones(4, 256), out=q), q.scale),
        "gemm": (lambda: octile.gemm(q, q, out=out), out),
    }[operation]
    for _ in range(3):  # checked, then found by its exact key, then by its coarse one
        loss = (torch.ones(1, requires_grad=True) * written).sum()
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_each_stream_gets_its_plans_workspace_and_a_stale_size_is_asked_again(monkeypatch):
    emulate(monkeypatch)
    needed, stream, seen = {1: 64, 2: 0}, [1], []
    monkeypatch.setattr(launch, "current_stream", lambda device: stream[0])

    def function(packed):
        args = abi.GemmArgs.from_buffer_copy(packed)
        seen.append((args.stream, args.workspace_bytes, bool(args.workspace)))
        return abi.INVALID if args.workspace_bytes < needed[args.stream] else 0

    x, out = torch.ones(2, 4)
    tensors = {"a.data": x}, {"out.data": out}
    prepared = launch.Launch(
        function, abi.GemmArgs(), *tensors, allocates=True, workspace_bytes=needed.get
    )
    prepared.first("key")
    stream[0] = 2
    launch.repeat("key", [x])
    needed[2] = 32
    assert launch.repeat("key", [x])[0].shape == out.shape
    assert seen == [(1, 64, True), (2, 0, False), (2, 0, False), (2, 32, True)]
