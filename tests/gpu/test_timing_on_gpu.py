import pytest
import torch

from octile.tune import timing


def test_time_follows_the_work():
    source = torch.zeros(2**24, device="cuda")
    sources = timing.copies(source, timing.set_count(2 * source.nbytes))
    replays = {
        "once": timing.Replay(lambda i: sources[i] + 1, len(sources)),
        "eight times": timing.Replay(lambda i: [sources[i] + 1 for _ in range(8)], len(sources)),
    }
    times = timing.compare(replays, timing.Method(rounds=3, rest_ms=0))
    # Bounds that hold while other processes share the card: no Hopper moves 5 TB/s.
    assert 2 * source.nbytes / 5e6 < times["once"] < times["eight times"]


def test_many_captures_reuse_their_memory():
    def capture():
        timing.Replay(lambda i: torch.ones(2**22, device="cuda"), 2, timing.QUICK)

    capture()
    before = torch.cuda.memory_reserved()
    for _ in range(20):
        capture()
    assert torch.cuda.memory_reserved() <= before


def test_timing_goes_on_after_a_failed_capture():
    values = torch.zeros(8, device="cuda")
    with pytest.raises(ZeroDivisionError):
        timing.Replay(lambda i: values + 1 / (1 - i), 2)
    assert timing.measure(lambda i: values + 1, 2, timing.QUICK) > 0
