"""CUDA graphs and events on a simulated clock, so that timing code runs without a GPU."""

import contextlib
from types import SimpleNamespace

import torch

from octile.tune import timing

LAUNCH_MS = 0.002


class FakeGpu:
    """`spend` stands for a kernel. Every graph replay also costs `LAUNCH_MS`."""

    def __init__(self, monkeypatch):
        self.now_ms, self.capturing, self.rests = 0.0, None, []
        stream = SimpleNamespace(wait_stream=lambda other: None)
        fakes = {
            "CUDAGraph": lambda: _Graph(self),
            "Event": lambda enable_timing, external=False: _Event(self),
            "current_device": lambda: 0,
            "current_stream": lambda: stream,
            "stream": lambda stream: contextlib.nullcontext(),
            "_sleep": lambda cycles: None,
            "synchronize": lambda: None,
        }
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, name, fake)

        def context(device):
            return stream, _Graph(self)

        context.cache_clear = lambda: None
        monkeypatch.setattr(timing, "capture_context", context)
        monkeypatch.setattr(timing, "time", SimpleNamespace(sleep=self.rests.append))

    def spend(self, microseconds):
        if self.capturing:
            self.capturing.ms += microseconds / 1e3
        else:
            self.now_ms += microseconds / 1e3

    def taking(self, microseconds, function):
        """`function`, as if it also launched a kernel of this length."""
        return lambda *arguments: self.spend(microseconds) or function(*arguments)


class _Graph:
    def __init__(self, gpu):
        self.gpu, self.ms = gpu, LAUNCH_MS

    def pool(self):
        return None

    def capture_begin(self, pool, capture_error_mode):
        assert not self.gpu.capturing
        self.gpu.capturing = self

    def capture_end(self):
        self.gpu.capturing = None

    def replay(self):
        self.gpu.now_ms += self.ms


class _Event:
    def __init__(self, gpu):
        self.gpu = gpu

    def record(self):
        self.ms = self.gpu.capturing.ms if self.gpu.capturing else self.gpu.now_ms

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return end.ms - self.ms
