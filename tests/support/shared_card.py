"""Graphs that mix every kind of call on one workspace, while other processes use the card.

A switch between processes writes L2 back to memory in the middle of a call. Together with the
expert layer, which discards lines from L2, that can bring old contents back into the workspace.
"""

import contextlib
import itertools
import subprocess
import sys
from unittest import mock

import torch

import octile
from octile import Options
from octile._native import launch
from support.gemm_cases import Case, GemmTensors
from support.gpu import capture
from support.linear_cases import LinearCase, LinearTensors
from support.moe_cases import MoeCase, MoeTensors
from support.tensors import bits

WORKSPACE_BYTES = 2**26
# It ends when the test closes its input, or dies.
NEIGHBOUR = """
import select, sys, torch
x = torch.zeros(1 << 24, device="cuda")
print(flush=True)
while not select.select([sys.stdin], [], [], 0.0005)[0]:
    x.add_(1), torch.cuda.synchronize()
"""
TENSORS = {Case: GemmTensors, LinearCase: LinearTensors, MoeCase: MoeTensors}
STREAM_K = Options(schedule="stream_k")


@contextlib.contextmanager
def neighbours(count=2):
    """Processes that each launch a short kernel about twice a millisecond."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-c", NEIGHBOUR]
        started = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(count)]
        assert all(each.stdout.readline() for each in started), "a neighbour failed to start"
        yield
        assert all(each.poll() is None for each in started), "a neighbour ended early"


def _checked(case):
    """The call of a case whose result agrees with float64."""
    problem = TENSORS[type(case)](case, "cuda")
    problem.run()
    problem.check()
    return problem.run if isinstance(case, Case) else problem.call


def stream_k_calls():
    """Calls that wait on flags in the workspace, each with those at another offset."""
    gemm = Case(64, 512, 4096, options=STREAM_K)
    cases = {
        "stream-K": gemm.using(kernel="tuned_128x128_block_e4m3_c1x1_r1", splits=4),
        "stream-K in clusters": gemm.but(m=256).using(kernel="tuned_128x128_block_e4m3_c2x1_r1"),
        "stream-K on MXFP4": gemm.but(m=16, formats=(None, "mxfp4")),
        "stream-K behind a fold": gemm.but(formats=("mxfp8", None)),
    }
    calls = {name: _checked(case) for name, case in cases.items()}
    x = torch.randn(48, 4096, dtype=torch.bfloat16, device="cuda")
    weight = GemmTensors(gemm, "cuda").b
    cast = {
        "stream-K behind a cast": lambda: octile.gemm(octile.quantize(x), weight, options=STREAM_K)
    }
    return calls | cast


def layer_calls():
    """The first two discard several megabytes of the workspace."""
    layer = MoeCase(160, 8, 2048, 128, 8)
    int4 = layer.but(formats=("int4_32", "int4_32"), packed=True)
    cases = {
        "expert layer": layer,
        "MXFP4 expert layer": layer.but(tokens=96, formats=("mxfp4", "mxfp4"), packed=True),
        "gathering expert layer": layer.but(tokens=64, top_k=2).using(kernel=_first("gather")),
        "direct expert layer": layer.but(tokens=1),
        "INT4 expert layer in FP8": int4.but(tokens=600, top_k=2).using(cast_input=True),
        "streaming expert layer": int4.but(tokens=1),
    }
    return {name: _checked(case) for name, case in cases.items()}


def other_calls():
    gemm = Case(64, 512, 1024)
    cases = {
        "split-K": gemm.using(schedule="split_k", splits=4),
        "CUTLASS": gemm.using(kernel=_first("collective"), schedule="split_k", splits=2),
        "grouped GEMM": gemm.but(m=0, layout="offsets", sizes=(5, 0, 70), formats=("mxfp8", None)),
        "K-grouped GEMM": gemm.but(layout="k_grouped", sizes=(128, 896), formats=(None, "mxfp8")),
        "gemv": gemm.but(m=2).using(kernel=_first("gemv")),
        "NVFP4 linear in FP8": LinearCase(2048, 2048, 1024, "nvfp4").using(cast_input=True),
    }
    x = torch.randn(64, 1024, dtype=torch.bfloat16, device="cuda")
    weight = GemmTensors(gemm, "cuda").b
    casts = {
        "linear layer": lambda: octile.quantized_linear(x, weight),
        "norm and cast": lambda: octile.rms_norm_quantize(x, x[0]).data,
    }
    return {name: _checked(case) for name, case in cases.items()} | casts


def _first(word):
    """The first instance for e4m3 operands in blocks that has this word in its name."""
    fits = (k.name for k in octile.kernels() if [1, 128] in k.manifest.get("granularities", ()))
    return next(name for name in fits if word in name and "e5m2" not in name)


class Mix:
    """A graph of some calls on one workspace, which counts the replays that change any bit."""

    def __init__(self, calls, workspace):
        self._wrong = torch.zeros((), dtype=torch.int64, device="cuda")
        self._calls = calls
        self._expected = self._run()

        def run_and_compare():
            self._wrong += (self._run() != self._expected).any()

        with mock.patch.object(launch, "_allocate_workspace", lambda size, **_: workspace[:size]):
            self._graph = capture(run_and_compare)

    def _run(self):
        results = [call() for call in self._calls]
        return torch.cat([bits(result).flatten().view(torch.int64) for result in results])

    def count_wrong(self, replays):
        self._wrong.zero_()
        for _ in range(replays):
            self._graph.replay()
        return int(self._wrong)


def new_workspace():
    return torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")


def mixes():
    """Every call that waits on flags with every layer, and the other calls each between two."""
    waiting, layers, workspace = stream_k_calls(), layer_calls(), new_workspace()
    chosen = list(itertools.product(waiting.items(), layers.items()))
    chosen += zip(
        itertools.cycle(waiting.items()), other_calls().items(), itertools.cycle(layers.items())
    )
    return {", ".join(dict(each)): Mix(list(dict(each).values()), workspace) for each in chosen}
