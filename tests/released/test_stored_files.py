"""The rules and shapes files that users stored with a release open whole."""

import json
import re
import warnings

import torch
from support.gpu import why_no_gpu

import octile
from octile_gen.cli import main
from octile_gen.rules.files import read_rules
from octile_gen.shapes.files import read_shape_file

KINDS = ("gemm", "moe")


def rule_lines(text):
    return [(n, line) for n, line in enumerate(text.splitlines(), 1) if line.startswith(KINDS)]


def gemm_plan(layout, groups, m, n, k, granularity, *expected):
    form = {"b_format": granularity}
    if granularity[0].isdigit():
        form = {"granularity": tuple(map(int, granularity.split("x")))}
    plan = octile.explain(
        int(m) * (int(groups) if layout in ("offsets", "indices") else 1),
        int(n),
        int(k) * (int(groups) if layout == "k_grouped" else 1),
        layout=layout,
        batch=int(groups),
        **form,
    )
    return plan, (plan.kernel, plan.schedule, plan.splits, plan.raster, plan.swizzle), expected


def layer_plan(experts, top_k, tokens, hidden, inner, granularity, *expected):
    assert granularity == "1x128"
    plan = octile.explain_moe(*map(int, (tokens, experts, hidden, inner, top_k)))
    return plan, (plan.kernel, plan.splits, plan.down_kernel, plan.down_splits), expected


def test_the_library_follows_every_rule(released, tmp_path):
    path, text = tmp_path / "tuned.rules", (released / "tuned.rules").read_text()
    if not why_no_gpu():  # rules serve only the card that they name
        card = torch.cuda.get_device_properties()
        stamp = f"card {card.name}\nsms {card.multi_processor_count}"
        text = re.sub(r"card .*\nsms \d+", stamp, text)
    path.write_text(text)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            octile.load_rules(path)
        for number, line in rule_lines(text):
            kind, *words = line.split()
            plan, choice, expected = (gemm_plan if kind == "gemm" else layer_plan)(*words[:-1])
            assert plan.rule == f"measured: tuned.rules:{number}"
            assert tuple(map(str, choice)) == expected
    finally:
        octile.load_rules(None)


def test_the_tuner_and_the_generator_read_every_rule(released, tmp_path):
    path = released / "tuned.rules"
    lines = [line for _, line in rule_lines(path.read_text())]
    assert len(lines) > 3 and [str(rule) for rule in read_rules(path).rules] == lines
    assert main(["--emit-only", "--rules", str(path), "--out", str(tmp_path)]) == 0
    built_in = (tmp_path / "src/rules.cpp").read_text()
    assert all(line in built_in for line in lines)


def test_a_shapes_file_means_the_same_shapes(released):
    expected = json.loads((released / "shapes-as-read.json").read_text()).values()
    shapes = read_shape_file(released / "shapes.json")
    for shape, fields in zip(shapes, expected, strict=True):
        assert json.loads(json.dumps({name: getattr(shape, name) for name in fields})) == fields
