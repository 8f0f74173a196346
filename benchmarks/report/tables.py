"""Writes a run's rows as Markdown, for the terminal and for the manual."""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tabulate import tabulate

from benchmarks.report import results, summaries
from benchmarks.report.results import (
    BFLOAT16,
    CEILING,
    COMPILED,
    CONSTANT_B,
    NOT_OURS,
    OCTILE,
    OCTILE_CAST,
    Row,
    Run,
)
from benchmarks.report.summaries import Summary

Cells = dict[str, str]


class _Layout(NamedTuple):
    cells: Callable[[Row, Cells], Cells]  # takes a row and the cells of its contenders' times
    notes: Callable[[Sequence[Row]], list[str]] = lambda rows: []
    in_manual: bool = True  # if not, the manual shows only the notes


def provenance(run: Run) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    return f"`{run['command']}` on {run['card']}; {versions}."


def render(table: str, rows: Sequence[Row], for_terminal: bool = False) -> str:
    """A table, its summary and its failures. The terminal also gets the kernels' names."""
    if not rows:
        return "Not measured."
    layout, names = _LAYOUTS.get(table, _GEMMS), _contenders(rows)
    lines = []
    for row in rows if for_terminal or layout.in_manual else ():
        times = {f"{name}, µs": _time(row, name) for name in names}
        lines.append(layout.cells(row, times) | (_kernels(row) if for_terminal else {}))
    markdown = tabulate(lines, headers="keys", tablefmt="github", disable_numparse=True)
    notes = "\n".join(filter(None, [*layout.notes(rows), *_failures(rows)]))
    return "\n\n".join(filter(None, [markdown, notes.strip()]))


def _against_peers(classes: Sequence[Summary], more: Callable[[Row], Cells]) -> _Layout:
    """A row's speedup is against the peers of the first class that includes it."""

    def cells(row: Row, times: Cells) -> Cells:
        summary = next((each for each in classes if each.includes(row)), Summary(""))
        speedup = {"Speedup": _ratio(summary.speedup(row))}
        return {"Problem": row["problem"].removesuffix(", offsets")} | times | speedup | more(row)

    return _Layout(cells, lambda rows: [each.line(rows) for each in classes])


def _ratios(*columns: tuple[str, str, str]) -> _Layout:
    """Each column is a title, and the two contenders whose times it divides."""

    def cells(row: Row, times: Cells) -> Cells:
        ratios = {title: _ratio(results.speedup(row, b, [a])) for title, a, b in columns}
        figures = {title: f"{value:.1f}" for title, value in row.get("figures", {}).items()}
        return {"Problem": row["problem"]} | times | ratios | figures

    return _Layout(cells)


def _rates(row: Row) -> Cells:
    speedup = results.speedup(row, CONSTANT_B)
    cells = {"With constant_b": _ratio(speedup)} if CONSTANT_B in row["us"] else {}
    return cells | {
        "TFLOPS": _rate(row["flops"] / 1e6, row),
        "GB/s": _rate(row["bytes"] / 1e3, row),
    }


def _weights(row: Row) -> Cells:
    return {"Weights, MB": f"{row['bytes'] / 1e6:.0f}"}


def _expert_costs(row: Row) -> Cells:
    if "launches" not in row:
        return _weights(row)
    return _weights(row) | {
        "Launches": str(row["launches"]),
        "Workspace, MB": f"{row['workspace_bytes'] / 1e6:.1f}",
        "Host, µs": f"{row['host_us']:.0f}",
    }


def _four_bit(row: Row, times: Cells) -> Cells:
    speedup = results.speedup(row, peers=results.peers_of_default(row))
    with_cast = results.speedup(row, results.CAST_INPUT, results.FORMAT_PEERS)
    cells = {"Speedup": _ratio(speedup) + " (cast)" * (OCTILE in row["cast_by"])}
    cells["With cast_input"] = _ratio(with_cast)
    return {"Problem": row["problem"]} | times | cells | _weights(row)


def _engine(row: Row, times: Cells) -> Cells:
    baseline, ours = (figures := row["figures"]).values()
    if isinstance(ours, str):
        return {"Measure": row["problem"]} | figures | {"Ratio": ""}
    cells = {name: f"{value:.2f}" for name, value in figures.items()}
    return {"Measure": row["problem"]} | cells | {"Ratio": _ratio(baseline / ours)}


def _decoder_layer(row: Row, times: Cells) -> Cells:
    speedup = {"Speedup": _ratio(results.speedup(row))}
    return {"Model": row["problem"], "Step": row["step"]} | times | speedup


def _alignment(row: Row, times: Cells) -> Cells:
    cells = {"Problem": row["problem"].removesuffix(", offsets"), "Layout": row["layout"]}
    cells |= {f"At {title}": time for title, time in times.items()}
    return cells | {"Speedup": _ratio(results.alignment_speedup(row))}


def _agreement(row: Row, times: Cells) -> Cells:
    ratio = results.speedup(row, "first", ["second"])
    difference = f"{abs(ratio - 1):.1%}" if ratio else ""
    return {"Problem": row["problem"]} | times | {"Difference": difference}


def _held_out(row: Row, times: Cells) -> Cells:
    return {"Problem": row["problem"]} | times | {"Choices timed": str(row["tried"])}


def _cast(row: Row, times: Cells) -> Cells:
    rates = results.cast_bandwidths(row)
    cells = {"Cast": row["cast"], "Size": "{rows}x{columns}".format(**row)}
    for name, label in ((OCTILE_CAST, OCTILE), (COMPILED, COMPILED)):
        cells[f"{label}, µs"] = _time(row, name)
        cells[f"{label}, GB/s"] = f"{rates[name]:.0f}" if name in rates else ""
    both = OCTILE_CAST in rates and CEILING in rates
    return cells | {
        "Speedup": _ratio(results.speedup(row, OCTILE_CAST, [COMPILED])),
        "Of the ceiling": f"{rates[OCTILE_CAST] / rates[CEILING]:.2f}" if both else "",
    }


_GEMMS = _against_peers(summaries.GEMMS, _rates)
_EXPERTS = _against_peers(summaries.EXPERTS, _expert_costs)
_OVER_BFLOAT16 = ("Speedup", BFLOAT16, OCTILE)
_LAYOUTS = {
    "vllm-layers": _Layout(_decoder_layer, summaries.decoder_layers),
    "vllm": _Layout(_engine),
    "transformers": _Layout(_engine),
    "moe-layer": _EXPERTS,
    "moe-layer-others": _EXPERTS,
    "four-bit": _Layout(_four_bit, summaries.four_bit),
    "four-bit-others": _Layout(_four_bit, summaries.four_bit),
    "mx": _against_peers(summaries.FORMATS, _weights),
    "inference": _ratios(_OVER_BFLOAT16),
    "training": _ratios(_OVER_BFLOAT16, ("torchao's speedup", BFLOAT16, results.TORCHAO)),
    "expert-training": _ratios(_OVER_BFLOAT16),
    "large-expert-training": _ratios(),
    "eager-training": _ratios(("Octile over bfloat16", OCTILE, BFLOAT16)),
    **dict.fromkeys(
        ("cliffs", "compiled-cliffs", "host-cliffs"),
        _ratios(
            ("Over the round size", OCTILE, results.ROUND), ("Speedup", results.PYTORCH, OCTILE)
        ),
    ),
    "norm": _ratios(("Speedup", COMPILED, OCTILE)),
    "in-model": _against_peers(summaries.IN_MODEL, lambda row: {}),
    "alignment-scan": _Layout(_alignment, summaries.alignment_scan, in_manual=False),
    "held-out": _Layout(_held_out, summaries.held_out, in_manual=False),
    "casts": _Layout(_cast),
    "host": _ratios((f"Octile over {results.SCALED_MM}", OCTILE, results.SCALED_MM)),
    "host-linear": _ratios(("Octile over bfloat16", OCTILE, BFLOAT16)),
    "agreement": _Layout(_agreement),
}


def _contenders(rows: Sequence[Row]) -> list[str]:
    """Ours first, and then the others in their usual order. One that only failed is there too."""
    names = {name for row in rows for name in row.get("us", ())} | {
        _contender(name) for row in rows for name in row.get("failures", ())
    }
    return sorted(names - set(NOT_OURS)) + [name for name in NOT_OURS if name in names]


def _contender(entry_name: str) -> str:
    return entry_name.partition(" (")[0]


def _time(row: Row, name: str) -> str:
    """With the fastest variant, except for CUTLASS, whose variants are long instance names."""
    if (us := row["us"].get(name)) is None:
        return "missing" if name in map(_contender, row.get("failures", ())) else ""
    variant = row.get("variants", {}).get(name) if name != results.CUTLASS else None
    return f"{us:.{2 if us < 10 else 1}f}" + (f" ({variant})" if variant else "")


def _kernels(row: Row) -> Cells:
    keys = ("kernel", "schedule", "splits", "down_kernel", "down_splits")
    parts = [f"/ {row[k]}" if "splits" in k else row[k] for k in keys if row.get(k, 1) != 1]
    return {"Octile's kernels / splits": " ".join(parts)} if parts else {}


def _failures(rows: Sequence[Row]) -> list[str]:
    counts = collections.Counter(item for row in rows for item in row.get("failures", {}).items())
    return [
        f"- {name} failed on {count} of {len(rows)} rows: {message}"
        for (name, message), count in counts.items()
    ]


def _rate(amount: float, row: Row) -> str:
    return f"{amount / row['us'][OCTILE]:.0f}" if OCTILE in row["us"] else ""


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"
