"""Writes a run's rows as Markdown, for the terminal and for the manual."""

import collections
import statistics
from collections.abc import Callable, Mapping, Sequence

from tabulate import tabulate

from benchmarks.report import format_classes, results
from benchmarks.report.results import (
    CONSTANT_B,
    CUTLASS,
    OCTILE,
    PEERS,
    SCALED_MM,
    YARDSTICK,
    Row,
    Run,
)

_TILE_K = 128
_LOSS_LIMIT = 0.98
_TOKEN_CLASSES = {
    "1": range(1, 2),
    "16 and 128": range(2, 129),
    "1,024 and 4,096": range(129, 4097),
}
_LINEAR_TOKEN_CLASSES = {
    "1 to 16": range(1, 17),
    "64 and 256": range(17, 257),
    "2,048": range(257, 2049),
}


def provenance(run: Run) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    return f"`{run['command']}` on {run['card']}; {versions}."


def render(table: str, rows: Sequence[Row], detailed: bool = False) -> str:
    """A table and its notes. `detailed` adds instance names, and all of the alignment scan."""
    if not rows:
        return "Not measured."
    parts = _RENDERERS.get(table, _against_peers)(rows, detailed)
    return "\n\n".join(filter(None, [*parts, _failures(rows)]))


def overview(tables: Mapping[str, Sequence[Row]]) -> str:
    """One line for each table that holds Octile against its peers."""
    lines = []
    for table, rows in tables.items():
        for ours, label in ((OCTILE, f"`{table}`"), (CONSTANT_B, f"`{table}` with `constant_b`")):
            against_peers = table not in _RENDERERS or table == "in-model"
            if against_peers and (summary := results.summarize(rows, ours)):
                lines.append({"Suite": label} | _summary_cells(summary, len(rows)))
    return _markdown(lines) if lines else "Not measured."


def _against_peers(rows: Sequence[Row], detailed: bool) -> list[str]:
    names = _contenders(rows)
    lines = []
    for row in rows:
        line = {"Problem": row["problem"].removesuffix(", offsets")} | _times(row, names)
        if CONSTANT_B in names:
            line["With constant_b"] = _ratio(results.speedup(row, CONSTANT_B))
        line["TFLOPS"] = _rate(row["flops"] / 1e6, row)
        line["GB/s"] = _rate(row["bytes"] / 1e3, row)
        if detailed:
            line["Instance"] = row.get("kernel", "")
            line["Schedule"] = _schedule(row)
        lines.append(line)
    notes = [
        _summary("Against the best peer", rows, OCTILE, PEERS),
        _summary("With `constant_b`", rows, CONSTANT_B, PEERS),
        _summary("Against stock CUTLASS", rows, OCTILE, [CUTLASS]),
    ]
    return [_markdown(lines), " ".join(filter(None, notes))]


def _times(row: Row, names: Sequence[str]) -> dict[str, str]:
    """Each contender's time and fastest variant, and the speedup."""
    cells = {}
    for name in names:
        # The collective family's variants are long instance names.
        variant = row["variants"].get(name) if name != CUTLASS else None
        cells[f"{name}, µs"] = _time(row, name) + (f" ({variant})" if variant else "")
    return cells | {"Speedup": _ratio(results.speedup(row))}


def _expert_layers(rows: Sequence[Row], detailed: bool) -> list[str]:
    names = _contenders(rows)
    lines = []
    for row in rows:
        line = {"Experts, H, I": row["problem"], "Weights, MB": f"{row['bytes'] / 1e6:.0f}"}
        line |= _times(row, names)
        if "launches" in row:
            line["Launches"] = str(row["launches"])
            line["Workspace, MB"] = f"{row['workspace_bytes'] / 1e6:.1f}"
            line["Host, µs"] = f"{row['host_us']:.0f}"
            if detailed:
                for column, prefix in (("First GEMM", ""), ("Second GEMM", "down_")):
                    splits = row[f"{prefix}splits"]
                    line[column] = row[f"{prefix}kernel"] + (f" / {splits}" if splits > 1 else "")
        lines.append(line)
    return [_markdown(lines), _by_tokens(rows, _TOKEN_CLASSES, lambda row: row["layer"]["tokens"])]


def _linears(rows: Sequence[Row], detailed: bool) -> list[str]:
    names = _contenders(rows)
    lines = [{"Layer": row["problem"]} | _times(row, names) for row in rows]
    return [_markdown(lines), _by_tokens(rows, _LINEAR_TOKEN_CLASSES, lambda row: row["tokens"])]


def _by_tokens(
    rows: Sequence[Row], classes: Mapping[str, range], tokens_of: Callable[[Row], int]
) -> str:
    lines = []
    for label, tokens in classes.items():
        members = [row for row in rows if tokens_of(row) in tokens]
        if summary := results.summarize(members):
            lines.append({"Tokens": label} | _summary_cells(summary, len(members)))
    return _markdown(lines)


def _formats(rows: Sequence[Row], detailed: bool) -> list[str]:
    named = [name for row in rows for name in (*row["us"], *row["failures"])]
    names = [c for c in format_classes.COLUMNS if any(name.startswith(c) for name in named)]
    lines = []
    for row in rows:
        line = {"Problem": row["problem"], "Weights, MB": f"{row['bytes'] / 1e6:.0f}"}
        line |= _times(row, names)
        line["Speedup"] = _ratio(results.speedup(row, peers=format_classes.class_of(row).peers))
        lines.append(line | ({"Instances": row.get("kernel", "")} if detailed else {}))
    classes = []
    for each in format_classes.CLASSES:
        members = [row for row in rows if format_classes.class_of(row) is each]
        if summary := results.summarize(members, peers=each.peers):
            line = {"Weights": each.label, "Against": each.against}
            classes.append(line | _summary_cells(summary, len(members)))
    return [_markdown(lines), _markdown(classes)]


def _schedules(rows: Sequence[Row], detailed: bool) -> list[str]:
    lines = []
    for row in rows:
        shape, tile = row["shape"], row.get("tile")
        line = {
            "Size": f"{shape['m']}x{shape['n']}x{shape['k']}",
            "Granularity": _pair(shape["granularity"]),
            "Schedule": _schedule(row),
            "Family": row.get("family", ""),
            "Tile": _pair([*tile, _TILE_K]) if tile else "",
            "Scales per tile": _pair(_scales_per_tile(tile, shape["granularity"])) if tile else "",
            "Rasterization": _rasterization(row),
            "Result": "passed" if OCTILE in row["us"] else "FAILED",
            "µs": _time(row, OCTILE),
            "GFLOPS": _rate(row["flops"] / 1e3, row),
        }
        lines.append(line | ({"Instance": row.get("kernel", "")} if detailed else {}))
    return [_markdown(lines)]


def _alignments(rows: Sequence[Row], detailed: bool) -> list[str]:
    names = sorted(_contenders(rows), key=int, reverse=True)
    lines = [
        {
            "Groups": str(row["shape"]["groups"]),
            "Expected rows": str(row["shape"]["m"]),
            "N": str(row["shape"]["n"]),
            "K": str(row["shape"]["k"]),
            "psum": "yes" if row["psum"] else "no",
            "Alignments": f"{row['baseline']}, {row['alignment']}",
            "Padded rows": f"{row['baseline_rows']}, {row['rows']}",
            **{f"At {name}, µs": _time(row, name) for name in names},
            "Speedup": _ratio(results.alignment_speedup(row)),
        }
        for row in rows
    ]
    return [_markdown(lines)]


def _alignment_scan(rows: Sequence[Row], detailed: bool) -> list[str]:
    points: dict[int, list[float | None]] = collections.defaultdict(list)
    for row in rows:
        points[row["alignment"]].append(results.alignment_speedup(row))
    lines = []
    for alignment, outcomes in sorted(points.items()):
        speedups = [speedup for speedup in outcomes if speedup]
        lines.append(
            {
                "Recommended": str(alignment),
                "Points": _count(len(speedups), len(outcomes)),
                "Geometric mean": _ratio(statistics.geometric_mean(speedups) if speedups else None),
                "Best": _ratio(max(speedups, default=None)),
                "Worst": _ratio(min(speedups, default=None)),
                "Over 2% slower": str(sum(speedup < _LOSS_LIMIT for speedup in speedups)),
            }
        )
    return [*(_alignments(rows, detailed) if detailed else []), _markdown(lines)]


def _agreement(rows: Sequence[Row], detailed: bool) -> list[str]:
    lines = []
    for row in rows:
        ratio = results.speedup(row, "first", ["second"])
        line = {"Problem": row["problem"]}
        line |= {f"{name.title()}, µs": _time(row, name) for name in ("first", "second")}
        lines.append(line | {"Difference": f"{abs(ratio - 1):.1%}" if ratio else ""})
    return [_markdown(lines)]


def _host(rows: Sequence[Row], detailed: bool) -> list[str]:
    names = _contenders(rows)
    lines = [
        {
            "Problem": row["problem"],
            **{f"{name}, µs": _time(row, name) for name in names},
            f"Octile over {SCALED_MM}": _ratio(results.speedup(row, SCALED_MM, [OCTILE])),
        }
        for row in rows
    ]
    return [_markdown(lines)]


def _held_out(rows: Sequence[Row], detailed: bool) -> list[str]:
    ratios = {row["problem"]: row["us"]["dispatched"] / row["us"]["best"] for row in rows}
    worst = max(ratios, key=ratios.__getitem__)
    lines = [
        {
            "Problem": row["problem"],
            "Dispatched, µs": _time(row, "dispatched"),
            "Best, µs": _time(row, "best"),
            "Choices timed": str(row["tried"]),
        }
        for row in rows
    ]
    note = (
        f"On {len(rows)} shapes, the dispatched kernel takes "
        f"{statistics.fmean(ratios.values()) - 1:.1%} longer than the best in the mean, and "
        f"{ratios[worst] - 1:.1%} at worst ({worst})."
    )
    return [_markdown(lines) if detailed else "", note]


def _casts(rows: Sequence[Row], detailed: bool) -> list[str]:
    lines = []
    for row in rows:
        rates = results.cast_bandwidths(row)
        line = {"Cast": row["cast"], "Size": f"{row['rows']}x{row['columns']}"}
        for name, label in (("octile", OCTILE), ("torch.compile", "torch.compile")):
            line[f"{label}, µs"] = _time(row, name)
            line[f"{label}, GB/s"] = f"{rates[name]:.0f}" if name in rates else ""
        line["Speedup"] = _ratio(results.speedup(row, "octile", ["torch.compile"]))
        both = "octile" in rates and "ceiling" in rates
        line["Of the ceiling"] = f"{rates['octile'] / rates['ceiling']:.2f}" if both else ""
        lines.append(line)
    return [_markdown(lines)]


_RENDERERS: dict[str, Callable[[Sequence[Row], bool], list[str]]] = {
    "groupwise-schedules": _schedules,
    "small-groups-alignment": _alignments,
    "alignment-scan": _alignment_scan,
    "alignment-survey": _alignment_scan,
    "agreement": _agreement,
    "host": _host,
    "held-out": _held_out,
    "casts": _casts,
    "in-model": _linears,
    "mx": _formats,
    "moe-layer": _expert_layers,
    "moe-layer-others": _expert_layers,
}


def _summary_cells(summary: results.Summary, rows: int) -> dict[str, str]:
    return {
        "Problems": _count(summary.problems, rows),
        "Geometric mean": _ratio(summary.mean),
        "Worst": _ratio(summary.worst),
        "Worst problem": summary.worst_problem,
    }


def _summary(label: str, rows: Sequence[Row], ours: str, peers: Sequence[str]) -> str:
    if not (summary := results.summarize(rows, ours, peers)):
        return ""
    part = f" of {summary.problems} problems" if summary.problems < len(rows) else ""
    mean, worst = _ratio(summary.mean), _ratio(summary.worst)
    return f"{label}: {mean} in the geometric mean{part}, {worst} at worst."


def _failures(rows: Sequence[Row]) -> str:
    counts = collections.Counter(item for row in rows for item in row.get("failures", {}).items())
    return "\n".join(
        f"- {name} has no time on {count} of {len(rows)} rows: {message}"
        for (name, message), count in counts.items()
    )


def _contenders(rows: Sequence[Row]) -> list[str]:
    """Ours first, then the peers in their usual order. A peer that only failed is there too."""
    names = {name for row in rows for name in row["us"]}
    failed = {name for row in rows for name in row["failures"]}
    names |= {peer for peer in PEERS if any(name.startswith(peer) for name in failed)}
    last = (*PEERS, YARDSTICK)
    return sorted(names, key=lambda name: (last.index(name) if name in last else -1, name))


def _scales_per_tile(tile: Sequence[int], granularity: Sequence[int]) -> list[int]:
    return [-(-size // rows) for size, rows in zip(tile, granularity, strict=True)]


def _schedule(row: Row) -> str:
    splits = f" {row['splits']}" if row.get("splits", 1) > 1 else ""
    return f"{row.get('schedule', '')}{splits}"


def _rasterization(row: Row) -> str:
    swizzle = f", swizzle {row['swizzle']}" if row.get("swizzle") else ""
    return f"{row.get('raster', '')}{swizzle}"


def _time(row: Row, name: str) -> str:
    if name in row["us"]:
        return f"{row['us'][name]:.{2 if row['us'][name] < 10 else 1}f}"
    return "missing" if any(failed.startswith(name) for failed in row.get("failures", ())) else ""


def _rate(amount: float, row: Row) -> str:
    return f"{amount / row['us'][OCTILE]:.0f}" if OCTILE in row["us"] else ""


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def _count(measured: int, total: int) -> str:
    return str(total) if measured == total else f"{measured} of {total}"


def _pair(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def _markdown(lines: Sequence[Mapping[str, str]]) -> str:
    return tabulate(lines, headers="keys", tablefmt="github", disable_numparse=True)
