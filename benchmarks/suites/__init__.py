"""The tables that each suite measures, and the function that measures each table."""

import functools
from collections.abc import Callable, Iterable, Sequence

from benchmarks.report.results import Row
from benchmarks.settings import Settings
from benchmarks.suites import (
    against_peers,
    agreement,
    alignments,
    casts,
    held_out,
    host_cost,
    linears,
    moe_layer,
    mx,
    schedules,
)
from benchmarks.suites.cases import CASES

MEASUREMENTS: dict[str, Callable[[Settings], Iterable[Row]]] = {
    **{table: functools.partial(against_peers.run, table) for table in CASES},
    **{table: functools.partial(moe_layer.run, table) for table in moe_layer.CASES},
    "in-model": linears.layers,
    "in-model-decode": linears.decode_gemms,
    "mx": mx.run,
    "groupwise-schedules": schedules.run,
    "small-groups-alignment": alignments.small_groups,
    "alignment-scan": alignments.scan,
    "alignment-survey": alignments.survey,
    "agreement": agreement.run,
    "host": host_cost.run,
    "held-out": held_out.run,
    "casts": lambda settings: casts.run(settings.method, settings.compiled_casts, settings.device),
}

# A name stands for its members; a suite's own name among them is its main table.
_MEMBERS = {
    "in-model": ("in-model", "in-model-decode"),
    "groupwise": ("groupwise", "groupwise-schedules"),
    "wgrad": ("wgrad", "wgrad-grouped"),
    "small-groups": ("small-groups", "small-groups-alignment"),
    "dense": ("groupwise", "decode", "batch", "prefill", "ragged", "wgrad"),
    "grouped": ("small-groups", "moe-decode", "moe-batch", "moe-prefill", "wgrad-grouped"),
    "gemm": ("dense", "grouped"),
    "moe-layers": tuple(moe_layer.CASES),
    "all": (
        "agreement",
        "in-model",
        "gemm",
        "row-major",
        "host",
        "casts",
        "alignment-scan",
        "held-out",
        "moe-layers",
        "mx",
    ),
}
NAMES = tuple({**MEASUREMENTS, **_MEMBERS})


def tables_of(names: Sequence[str]) -> list[str]:
    """The tables that these suites measure, in order and each once."""
    tables = [
        table
        for name in names
        for member in _MEMBERS.get(name, (name,))
        for table in ([member] if member == name else tables_of([member]))
    ]
    return list(dict.fromkeys(tables))
