"""Counts the checks of a stress part, and names any that fails or hangs."""

import collections
import contextlib
import faulthandler
import os
import threading
import time

from support.gpu import context_is_lost

HANG_SECONDS = 40
SHOWN_FAILURES = 8


class Tally:
    def __init__(self):
        self.counts = collections.Counter(failures=0)
        self._running = None
        self._done = threading.Event()

    def __enter__(self):
        faulthandler.enable()
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._done.set()
        print(", ".join(f"{name}: {count}" for name, count in self.counts.items()), flush=True)

    @contextlib.contextmanager
    def check(self, kind, label):
        """Counts a check of `kind`. A failure is printed with `label`, and the part goes on."""
        self._running = (label, time.monotonic())
        try:
            yield
            self.counts[kind] += 1
        except Exception as error:
            self.counts["failures"] += 1
            lost = context_is_lost()
            if lost or self.counts["failures"] <= SHOWN_FAILURES:
                print(f"FAILED {label}\n{type(error).__name__}: {error}", flush=True)
            if lost:
                raise SystemExit(1) from None
        finally:
            self._running = None

    def progress(self):
        """Tells that a long check is still moving."""
        self._running = (self._running[0], time.monotonic())

    def _watch(self):
        while not self._done.wait(1):
            running = self._running
            if running and time.monotonic() - running[1] > HANG_SECONDS:
                print(f"HUNG {running[0]}", flush=True)
                os._exit(1)
