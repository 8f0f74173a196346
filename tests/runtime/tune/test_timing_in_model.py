import pytest
import torch
from support.fake_cuda import FakeGpu

from octile.tune import timing, timing_in_model


def input_sets():
    return [
        (torch.randn(3, 5).bfloat16(), torch.randint(9, (3, 1)), torch.randn(2, 3).T)
        for _ in range(3)
    ]


def test_each_call_finds_its_own_set_in_the_same_tensors():
    sets = input_sets()
    feed = timing_in_model.Feed(sets)
    tensors = list(feed.tensors)
    call = feed.before(lambda index: [each.clone() for each in tensors])
    for index in (2, 0, 1):
        torch.testing.assert_close(call(index), sets[index], rtol=0, atol=0)
    assert {(each.data_ptr() - tensors[0].data_ptr()) % 512 for each in tensors} == {0}


def test_the_time_of_writing_the_inputs_is_subtracted(monkeypatch):
    gpu, feed = FakeGpu(monkeypatch), timing_in_model.Feed(input_sets())
    monkeypatch.setattr(feed, "write", lambda index: gpu.spend(30))
    calls = {us: lambda index, us=us: gpu.spend(us) for us in (10, 200)}
    assert timing_in_model.compare(calls, feed) == pytest.approx({10: 10, 200: 200}, rel=0.01)
    assert timing.measure(feed.before(calls[10]), feed.sets) == pytest.approx(40, rel=0.01)
    assert timing_in_model.measure(calls[10], feed) == pytest.approx(10, rel=0.01)
