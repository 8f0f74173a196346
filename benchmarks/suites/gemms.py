"""Single GEMMs: back to back, and behind a plain kernel as in a model."""

from collections.abc import Iterable, Iterator, Sequence

from benchmarks.contenders import cutlass, deepgemm, ours, pytorch
from benchmarks.contest import Entry, Settings, hold
from benchmarks.cost_model import shapes
from benchmarks.report.results import CONSTANT_B, Row
from benchmarks.suites.table import Table
from benchmarks.workloads.gemm import GemmCase, InModelCase
from octile.tune.problems import Problem
from octile.tune.search import search
from octile_gen.shapes import GRANULARITIES, Shape

# (N, K) of DeepSeek-V3's linear layers.
_WEIGHTS = (
    (2112, 7168),
    (576, 7168),
    (24576, 1536),
    (32768, 512),
    (7168, 16384),
    (4096, 7168),
    (7168, 2048),
)
_GRADIENTS = ((4096, 7168), (7168, 2048))
# (N, K) in the order of a decoder layer's calls, with the projections that engines merge as one.
_MODELS = {
    "DeepSeek-V3 over 8 GPUs": (
        (2112, 7168),  # q_a and kv_a
        (3072, 1536),  # q_b
        (4096, 512),  # kv_b
        (7168, 2048),  # o
        (512, 7168),  # the shared expert's gate and up
        (7168, 256),  # its down
    ),
    "Qwen3-8B": ((6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)),
}
AGREEMENT_SHAPES = (Shape(16, 576, 7168), Shape(128, 4096, 7168), Shape(4096, 4096, 7168))


def _entries(case: GemmCase, settings: Settings) -> list[Entry]:
    entries = [ours.entry(), *deepgemm.entries(case.shape)]
    if not case.row_major_scales:  # of the peers, only DeepGEMM takes those as they are
        entries += pytorch.entries(case.shape) + cutlass.entries(case.shape)
    if case.constant_b:
        entries.append(ours.entry(CONSTANT_B, ours.LINEAR_OPTIONS))
    if settings.layouts:
        entries += ours.padded_entries(case.shape)
    if settings.yardsticks:
        entries += pytorch.yardsticks(case.shape)
    return entries


def _in_model_entries(case: InModelCase, settings: Settings) -> list[Entry]:
    yardsticks = pytorch.yardsticks(case.shapes[0]) if len(case.shapes) == 1 else []
    return [ours.entry(), *deepgemm.entries(case.shapes[0]), *yardsticks]


def _table(cases: Iterable[GemmCase]) -> Table:
    return Table(list(cases), _entries)


def _dense(rows: Sequence[int], **flags: bool) -> Table:
    return _table(GemmCase(Shape(m, n, k), **flags) for m in rows for n, k in _WEIGHTS)


def _grouped(*problems: tuple[int, int, int, int]) -> Table:
    return _table(GemmCase(Shape(m, n, k, layout="offsets", groups=g)) for g, m, n, k in problems)


_DECODE_SHAPES = [Shape(m, n, k) for m in (1, 16) for each in _MODELS.values() for n, k in each]
TABLES = {
    "in-model": Table(
        [
            InModelCase(f"{model}, M = {m}", tuple(Shape(m, n, k) for n, k in weights))
            for model, weights in _MODELS.items()
            for m in (1, 8, 16, 64, 256, 2048)
        ],
        _in_model_entries,
    ),
    "in-model-decode": Table(
        [InModelCase(str(shape), (shape,)) for shape in _DECODE_SHAPES], _in_model_entries
    ),
    "groupwise": _table(GemmCase(Shape(1024, 512, 1024, each)) for each in GRANULARITIES),
    "decode": _dense((1, 16), constant_b=True),
    "batch": _dense((64, 128, 512)),
    "prefill": _dense((4096,)),
    "ragged": _dense((1000, 3072, 4224)),
    "row-major": _dense((16, 128, 4096), row_major_scales=True),
    "wgrad": _table(GemmCase(Shape(m, n, 4096, (1, 1))) for m, n in _GRADIENTS),
    # DeepGEMM, the only peer here, always adds into float32, so Octile does too.
    "wgrad-grouped": _table(
        GemmCase(Shape(m, n, 4096, (1, 1), "k_grouped", 8), accumulate=True) for m, n in _GRADIENTS
    ),
    "small-groups": _table(
        GemmCase(Shape(128, n, k, layout="offsets", groups=4, group_sizes=(150, 110, 140, 120)))
        for n in (3072, 4096, 6144, 7168)
        for k in (128, 256)
    ),
    "moe-decode": _grouped(
        (32, 20, 4096, 4096), (32, 20, 7168, 3072), (128, 32, 1536, 2048), (128, 32, 2048, 768)
    ),
    "moe-batch": _grouped((32, 192, 4096, 4096), (32, 192, 7168, 3072), (128, 256, 1536, 2048)),
    "moe-prefill": _grouped((4, 8192, 4096, 4096), (8, 4096, 7168, 3072)),
}


def agreement(settings: Settings) -> Iterator[Row]:
    """One call against itself, which shows how small a difference the method can see."""
    entries = [ours.entry("first"), ours.entry("second")]
    for shape in AGREEMENT_SHAPES:
        yield hold(GemmCase(shape).workload(settings.device), entries, settings.method)


def held_out(settings: Settings) -> Iterator[Row]:
    """The dispatcher's choice against the tuner's, on shapes that it was not fitted to."""
    for shape in shapes.held_out():
        outcome = search(Problem(shape, device=settings.device), within=1.5)
        yield {
            "problem": str(shape),
            "us": {"dispatched": outcome.dispatched_us, "best": outcome.times[outcome.best]},
            "tried": len(outcome.samples),
            "failures": {f"Octile ({choice.kernel})": "wrong result" for choice in outcome.wrong},
        }
