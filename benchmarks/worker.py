"""Runs functions in another process, so that a stall or a fault on the GPU ends only that one."""

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

HOST_SECONDS = 90.0  # for a step that may import a peer and compile its kernels
GPU_SECONDS = 10.0  # for one that only waits for kernels

Result = TypeVar("Result")
_parent: Connection | None = None


class WorkerLostError(RuntimeError):
    """The process stalled, died or raised. `culprit` is the name that it announced last."""

    def __init__(self, culprit: str, reason: str) -> None:
        super().__init__(reason)
        self.culprit = culprit


def announce(name: str = "", seconds: float = HOST_SECONDS) -> None:
    """In a worker, says whose step begins now and how long it may take."""
    if _parent:
        _parent.send(("step", (name, seconds)))


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


class Worker:
    """Its process starts at the first call, and again after it was lost."""

    def __init__(self) -> None:
        self._child: tuple[BaseProcess, Connection] | None = None

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        _, pipe = self._child = self._child or _start()
        name, seconds = "", HOST_SECONDS
        try:
            pipe.send((function, arguments))
            while pipe.poll(seconds):
                kind, content = pipe.recv()
                if kind == "result":
                    return content
                if kind == "error":
                    reason = content
                    break
                name, seconds = content
            else:
                reason = f"stalled for {seconds:g} s"
        except (EOFError, OSError):
            reason = "its process died"
        self.stop()
        raise WorkerLostError(name, reason)

    def stop(self) -> None:
        if self._child:
            (process, pipe), self._child = self._child, None
            process.kill()
            process.join()
            pipe.close()


def _start() -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _serve(parent: Connection) -> None:
    global _parent
    _parent = parent
    while True:
        try:
            function, arguments = parent.recv()
        except EOFError:
            return
        try:
            parent.send(("result", function(*arguments)))
        except Exception as error:
            traceback.print_exc()
            parent.send(("error", first_line(error)))
