"""The dispatcher's plans for a spread of shapes change only on purpose.

Run this file to rewrite pinned_plans.txt from a full build, and review the difference.
"""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import octile

PINNED = Path(__file__).with_name("pinned_plans.txt")
# Two that the built-in rules cover, and others that go by the cost model.
WEIGHTS = [(2112, 7168), (4096, 4096), (320, 9216), (5120, 1536), (28672, 8192), (1000, 272)]
MX_FORMATS = ["mxfp8", "mxfp4"]
FOUR_BITS = ["mxfp4", "int4", "nvfp4"]
# Experts, hidden, inner and top_k: one that the built-in rules cover, and three others.
LAYERS = [(128, 2048, 768, 8), (32, 7168, 2048, 8), (32, 2880, 2880, 4), (8, 4096, 1792, 2)]


def problems():
    for m, (n, k) in itertools.product([1, 16, 48, 128, 300, 1000, 4096, 10000], WEIGHTS):
        yield {"m": m, "n": n, "k": k}
    for granularity, m in itertools.product([(1, 1), (128, 1), (128, 128)], [64, 3000]):
        yield {"m": m, "n": 2048, "k": 4096, "granularity": granularity}
    for layout, rows, (groups, n, k) in itertools.product(
        ["offsets", "indices", "masked"], [4, 32, 256, 2048], [(128, 1536, 2048), (8, 4096, 14336)]
    ):
        m = rows if layout == "masked" else groups * rows
        yield {"m": m, "n": n, "k": k, "batch": groups, "layout": layout, "expected_m": rows}
    for groups in (2, 8):
        yield {"m": 4096, "n": 7168, "k": 4096 * groups, "batch": groups, "layout": "k_grouped"}
    for b_format, m, (n, k) in itertools.product(
        MX_FORMATS, [1, 8, 16, 48, 128, 1000, 4096], [(4096, 4096), (1024, 2880), (28672, 8192)]
    ):
        yield {"m": m, "n": n, "k": k, "b_format": b_format}
    for b_format, m, (n, k) in itertools.product(
        FOUR_BITS, [1, 16, 64, 128, 4096], [(7168, 5120), (24576, 4096), (1024, 2880)]
    ):
        yield {"m": m, "n": n, "k": k, "a_dtype": "bfloat16", "b_format": b_format}
    for m in (16, 4096):
        yield {"m": m, "n": 4096, "k": 4096, "a_format": "mxfp8", "b_format": "mxfp8"}
    for b_format, layout, rows, (groups, n, k) in itertools.product(
        MX_FORMATS, ["offsets", "masked"], [4, 32, 512], [(128, 1536, 2048), (32, 5760, 2880)]
    ):
        m = rows if layout == "masked" else groups * rows
        grouping = {"batch": groups, "layout": layout, "expected_m": rows}
        yield {"m": m, "n": n, "k": k, **grouping, "b_format": b_format}


def layers():
    for weight_format, (experts, hidden, inner, top_k), tokens in itertools.product(
        ["block", "per_row", "mxfp8", *FOUR_BITS], LAYERS, [1, 4, 16, 64, 256, 1024, 8192]
    ):
        sizes = {"experts": experts, "hidden": hidden, "inner": inner, "top_k": top_k}
        yield {"tokens": tokens, **sizes, "weight_format": weight_format}


def line(problem, launch, rule):
    sizes = " ".join(f"{name}={value}".replace(" ", "") for name, value in problem.items())
    return f"{sizes}: {launch}, {rule.partition(':')[0]}\n"


def plans():
    for problem in problems():
        plan = octile.explain(**problem)
        launch = f"{plan.kernel} {plan.schedule} {plan.splits} {plan.raster} {plan.swizzle}"
        yield line(problem, launch, plan.rule)
    for layer in layers():
        plan = octile.explain_moe(**layer)
        launch = f"{plan.kernel} {plan.splits} {plan.down_kernel} {plan.down_splits}"
        yield line(layer, launch, plan.rule)


def test_plans_are_as_pinned(tmp_path):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__, tmp_path / "now"], env=environment, check=True)
    now = (tmp_path / "now").read_text().splitlines()
    assert now == PINNED.read_text().splitlines(), f"if that is intended, run {__file__}"


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that the plans are for an H100 on any machine
    os.environ.pop("OCTILE_RULES", None)
    Path(sys.argv[1] if sys.argv[1:] else PINNED).write_text("".join(plans()))
