"""The function that measures each table, and the suites that name several tables."""

import functools
from collections.abc import Callable, Iterable, Sequence

from benchmarks.contest import Settings
from benchmarks.report.results import Row
from benchmarks.suites import alignments, casts, cliffs, engines, gemms, host, layers, modules, vllm

TABLES: dict[str, Callable[[Settings], Iterable[Row]]] = {
    "vllm-layers": vllm.decoder_layers,
    "vllm": vllm.whole_model,
    "transformers": engines.transformers,
    **layers.TABLES,
    "inference": modules.inference,
    "training": modules.training,
    "expert-training": modules.expert_training,
    "large-expert-training": modules.large_expert_training,
    "eager-training": host.training,
    "cliffs": cliffs.cliffs,
    "compiled-cliffs": functools.partial(cliffs.cliffs, compiled=True),
    "host-cliffs": cliffs.host_cliffs,
    "norm": modules.norm,
    **gemms.TABLES,
    "alignment-scan": alignments.scan,
    "held-out": gemms.held_out,
    "casts": casts.TABLE,
    "host": host.gemms,
    "host-linear": host.linears,
    "agreement": gemms.agreement,
}

# A suite that has a table's name includes that table.
_SUITES = {
    "in-model": ("in-model", "in-model-decode"),
    "wgrad": ("wgrad", "wgrad-grouped"),
    "host": ("host", "host-linear"),
    "dense": ("groupwise", "decode", "batch", "prefill", "ragged", "wgrad"),
    "grouped": ("small-groups", "moe-decode", "moe-batch", "moe-prefill", "wgrad-grouped"),
    "gemm": ("dense", "grouped"),
    "four-bit": ("four-bit", "four-bit-others"),
    "moe-layers": ("moe-layer", "moe-layer-others"),
    "all": tuple(t for t in TABLES if t not in ("vllm-layers", "vllm", "transformers")),
}
NAMES = tuple({**TABLES, **_SUITES})


def tables_of(names: Sequence[str]) -> list[str]:
    """The tables that these suites measure, in order and each once."""
    tables = [
        table
        for name in names
        for member in _SUITES.get(name, (name,))
        for table in ([member] if member == name else tables_of([member]))
    ]
    return list(dict.fromkeys(tables))
