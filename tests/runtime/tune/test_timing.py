import weakref

import pytest
import torch
from support.fake_cuda import FakeGpu

from octile.tune import timing


@pytest.fixture
def gpu(monkeypatch):
    return FakeGpu(monkeypatch)


@pytest.mark.parametrize("set_bytes", [21_000, 2_500_000, 80_000_000, 160_000_000, 10**9])
def test_sets_outsize_the_cache(set_bytes):
    count = timing.set_count(set_bytes)
    assert count >= 2 and count * set_bytes > timing.COLD_BYTES
    assert count == 2 or (count - 1) * set_bytes <= timing.COLD_BYTES


def test_copies_keep_strides_and_share_no_memory():
    scale = torch.rand(3, 8).T[:5]
    copies = timing.copies(scale, 4)
    copies[1].zero_()
    assert [torch.equal(copy, scale) for copy in copies] == [True, False, True, True]
    assert {copy.stride() for copy in copies} == {(1, 8)}
    assert {(copy.data_ptr() - copies[0].data_ptr()) % 512 for copy in copies} == {0}


@pytest.mark.parametrize(("microseconds", "sets"), [(3, 5), (3, 700), (40, 3), (5000, 2)])
def test_launching_the_graph_hardly_shows(gpu, microseconds, sets):
    measured = timing.measure(lambda i: gpu.spend(microseconds), sets)
    assert measured == pytest.approx(microseconds, rel=0.011)
    assert gpu.rests == [0.03] * 7


def test_a_graph_holds_whole_passes_and_64_short_calls(gpu):
    graphs = {}

    def call(index):
        gpu.spend(3)
        graphs.setdefault(gpu.capturing, []).append(index)

    timing.Replay(call, 5)
    assert list(graphs.values())[-1] == [0, 1, 2, 3, 4] * 13


def test_each_set_keeps_a_result_alive(gpu):
    alive = weakref.WeakSet()

    def call(index):
        alive.add(result := torch.empty(1))
        return result

    replay = timing.Replay(call, 5)
    assert len(alive) == 5
    del replay
    assert not alive


def test_rounds_rotate_the_order_and_give_the_median():
    order = []

    class Scripted:
        def __init__(self, name, *samples):
            self.name, self.samples = name, iter(samples)

        def sample(self, method):
            order.append(self.name)
            return next(self.samples)

    replays = {
        "a": Scripted("a", 1, 90, 2),
        "b": Scripted("b", 5, 4, 6),
        "c": Scripted("c", 7, 7, 0),
    }
    assert timing.compare(replays, timing.Method(rounds=3)) == {"a": 2, "b": 5, "c": 7}
    assert "".join(order) == "abcbcacab"


def test_a_failure_ends_the_capture(gpu):
    with pytest.raises(ZeroDivisionError):
        timing.Replay(lambda index: 1 / (1 - index), 3)
    assert gpu.capturing is None


@pytest.mark.parametrize(
    ("set_bytes", "count"), [(10**6, 161), (10**7, 64), (10**8, 10), (10**9, 2)]
)
def test_streamed_weights_take_more_sets(set_bytes, count):
    assert timing.streamed_set_count(set_bytes) == count
