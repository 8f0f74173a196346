"""A whole benchmark run on the CPU: small problems, a simulated clock and stand-in peers."""

import collections
import dataclasses
import sys
from types import SimpleNamespace

import pytest
import torch
from support.fake_cuda import FakeGpu

import octile
from benchmarks import contest, measure, warm_up, worker
from benchmarks.contenders import deepgemm, pytorch
from benchmarks.contest import Settings
from benchmarks.cost_model import shapes as cost_shapes
from benchmarks.suites import alignments, gemms, host, table
from benchmarks.workloads.gemm import InModelCase
from octile.tune import timing
from octile_gen.shapes import GRANULARITIES, Shape

PLAN = octile.Plan("tuned_a", "model", "", "data_parallel", 1, "along_m", 8, 0, 1.0)
MANIFEST = {
    "tile": [64, 192],
    "granularities": [list(pair) for pair in GRANULARITIES],
    "schedules": ["data_parallel", "split_k", "stream_k"],
}
GEMMS = {name: getattr(octile, name) for name in ("gemm", "grouped_gemm", "k_grouped_gemm")}


class FakeDeepGemm:
    """Computes with the reference, and insists on the layouts that DeepGEMM documents."""

    def __init__(self, gpu):
        self.gpu, self.alignment, self.pdl = gpu, 128, False

    def set_pdl(self, enabled):
        self.pdl = enabled

    def set_mk_alignment_for_contiguous_layout(self, alignment):
        self.alignment = alignment

    def fp8_gemm_nt(self, a, b, d, c=None, recipe=(1, 128, 128), *, compiled_dims):
        assert (c is d and d.dtype == torch.float32) == (recipe[1] == 1)
        self._spend(120, a, b)
        GEMMS["gemm"](a, b, out=d, accumulate=c is d)

    def m_grouped_fp8_gemm_nt_contiguous(self, a, b, d, layout, *, use_psum_layout, **hints):
        assert len(d) % self.alignment == 0
        self._spend(100 + self.alignment + use_psum_layout, a, b)
        groups = octile.Offsets if use_psum_layout else octile.Indices
        GEMMS["grouped_gemm"](a, b, groups(layout, self.alignment), out=d)

    def m_grouped_fp8_fp4_gemm_nt_masked(self, a, b, d, counts, expected_m, *, compiled_dims):
        self._spend(150, a, b)
        GEMMS["grouped_gemm"](a, b, octile.Masked(counts), out=d)

    def k_grouped_fp8_gemm_nt_contiguous(self, a, b, d, ks, ks_tensor, *, c, compiled_dims):
        assert c is d and ks_tensor.tolist() == ks
        self._spend(90, a, b)
        ends = ks_tensor.cumsum(0).int()
        operands = []
        for flat, scale in (a, b):
            parts = flat.view(torch.uint8).split([len(scale) * k for k in ks])
            data = torch.cat([part.view(len(scale), -1) for part in parts], dim=1)
            operands.append((data.view(flat.dtype), scale))
        GEMMS["k_grouped_gemm"](*operands, ends, out=d, accumulate=True)

    def _spend(self, microseconds, a, b):
        assert self.pdl and type(a) is type(b) is tuple
        self.gpu.spend(microseconds)


def fake_scaled_mm(gpu, a, b, a_scale, a_recipe, b_scale, b_recipe):
    """Insists on cuBLASLt's layout of scales, then computes with the reference."""
    operands = []
    for data, scale, recipe in ((a, a_scale, a_recipe), (b.T, b_scale, b_recipe)):
        assert scale.stride(0) == 1 and len(scale) % 4 == 0
        assert scale.shape[1] == 1 or scale.stride(1) == len(scale)
        blockwise = recipe == torch.nn.functional.ScalingType.BlockWise128x128
        operands.append((data, scale.T[:, : data.shape[1] // 128] if blockwise else scale))
    gpu.spend(200)
    return GEMMS["gemm"](*operands)


@pytest.fixture
def gpu(monkeypatch):
    """Octile takes 100 us, or 80 with `constant_b`; stock CUTLASS 160 and cuBLASLt 200."""
    gpu = FakeGpu(monkeypatch)

    def timed(gemm):
        def call(*arguments, options=None, **keywords):
            chosen = options or octile.Options()
            gpu.spend(160 if chosen.kernel else 80 if chosen.constant_b else 100)
            return gemm(*arguments, **keywords)

        return call

    def explain(*sizes, options=None, **keywords):
        return octile.Plan(**vars(PLAN) | {"kernel": (options and options.kernel) or PLAN.kernel})

    for name, gemm in GEMMS.items():
        monkeypatch.setattr(octile, name, timed(gemm))
    kernels = [octile.KernelInfo(f"{kind}_a", kind, MANIFEST) for kind in ("tuned", "collective")]
    monkeypatch.setattr(octile, "kernels", lambda: kernels)
    monkeypatch.setattr(octile, "explain", explain)
    monkeypatch.setattr(octile, "recommended_alignment", lambda g, m, n, k, psum: min(m, 128))
    monkeypatch.setattr(torch.nn.functional, "scaled_mm", lambda *a: fake_scaled_mm(gpu, *a))
    monkeypatch.setitem(sys.modules, "deep_gemm", FakeDeepGemm(gpu))
    monkeypatch.setattr(timing, "COLD_BYTES", 0)
    monkeypatch.setattr(contest, "_printed_failures", set())
    deepgemm.library.cache_clear()
    yield gpu
    deepgemm.library.cache_clear()


@pytest.fixture
def in_process(monkeypatch):
    """Runs the workers' jobs here. A job that exits stands for a lost process."""

    class InProcess(worker.Worker):
        def call(self, function, *arguments):
            try:
                return function(*arguments)
            except SystemExit as death:
                raise worker.WorkerLostError(announced[-1], "its process died") from death

    announced = []
    monkeypatch.setattr(worker, "announce", lambda name="", seconds=0: announced.append(name))
    monkeypatch.setattr(table, "_worker", InProcess())
    monkeypatch.setattr(warm_up, "Worker", InProcess)
    monkeypatch.setattr(warm_up, "_MOST_WORKERS", 1)
    monkeypatch.setattr(warm_up, "gc", SimpleNamespace(collect=lambda: None))  # it is slow
    monkeypatch.setattr(table, "_losses", collections.Counter())


@pytest.fixture
def small_suites(gpu, monkeypatch):
    """Shrinks every table to at most four small problems."""
    shapes = [Shape(m, n, k) for m in (1, 6, 64) for n, k in ((136, 256), (48, 128), (16, 384))]
    in_model = {
        "in-model": [InModelCase("Tiny", tuple(shapes[i : i + 3])) for i in (0, 3, 6)],
        "in-model-decode": [InModelCase(str(shape), (shape,)) for shape in shapes[:3]],
    }

    def shrink(case):
        sizes = {"m": min(case.shape.m, 130), "n": 136, "k": 256}
        shape = dataclasses.replace(case.shape, **sizes, groups=min(case.shape.groups, 4))
        return dataclasses.replace(case, shape=shape)

    for name, each in gemms.TABLES.items():
        kept = each.cases if name == "groupwise" else (each.cases[0], each.cases[-1])
        monkeypatch.setattr(each, "cases", in_model.get(name) or list(map(shrink, kept)))
    for name, values in {"GROUPS": (2,), "ROWS": (16, 192), "N": (16,), "K": (128,)}.items():
        monkeypatch.setattr(alignments, name, values)
    monkeypatch.setattr(pytorch, "_read_weights", lambda p: (p, lambda _: gpu.spend(70)))
    monkeypatch.setattr(gemms, "AGREEMENT_SHAPES", [Shape(16, 16, 128)])
    monkeypatch.setattr(cost_shapes, "held_out", lambda: [Shape(16, 16, 128)])
    monkeypatch.setattr(host, "GEMM_SHAPES", [Shape(16, 16, 128)])
    monkeypatch.setattr(host, "LINEAR_SHAPES", [Shape(2, 128, 128)])
    monkeypatch.setattr(host, "_BURST_CALLS", 1)
    monkeypatch.setattr(host, "_BURSTS", 2)


@pytest.fixture
def measured(gpu):
    """A table's rows. The run must succeed, unless the test expects Octile to fail."""

    def rows_of(name, succeeds=True, **settings):
        record = {"tables": {}}
        method = timing.Method(rounds=1, warm_ms=0.1, timed_ms=0.3, graph_calls=1)
        chosen = Settings(method, device="cpu", **settings)
        assert measure.measure_table(name, chosen, record, None) == succeeds
        return record["tables"][name]

    return rows_of
