"""What users stored with the release opens whole."""

import json
import re
import warnings

import pytest
import torch
from safetensors.torch import load_file
from support.gpu import why_no_gpu

import octile
from octile_gen.cli import main
from octile_gen.rules.files import read_rules
from octile_gen.shapes.files import read_shape_file


def rule_lines(text):
    return [(n, line) for n, line in enumerate(text.splitlines(), 1) if line.startswith("gemm")]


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
            _, layout, *sizes, granularity, kernel, schedule, splits, raster, swizzle, _ = (
                line.split()
            )
            groups, m, n, k = map(int, sizes)
            plan = octile.explain(
                m * (groups if layout in ("offsets", "indices") else 1),
                n,
                k * (groups if layout == "k_grouped" else 1),
                granularity=tuple(map(int, granularity.split("x"))),
                layout=layout,
                batch=groups,
            )
            assert plan.rule == f"measured: tuned.rules:{number}"
            assert (plan.kernel, plan.schedule, plan.raster) == (kernel, schedule, raster)
            assert (plan.splits, plan.swizzle) == (int(splits), int(swizzle))
    finally:
        octile.load_rules(None)


def test_the_tuner_and_the_generator_read_every_rule(released, tmp_path):
    path = released / "tuned.rules"
    lines = [line for _, line in rule_lines(path.read_text())]
    assert len(lines) > 5 and [str(rule) for rule in read_rules(path).rules] == lines
    assert main(["--emit-only", "--rules", str(path), "--out", str(tmp_path)]) == 0
    built_in = (tmp_path / "src/rules.cpp").read_text()
    assert all(line in built_in for line in lines)


def test_a_shapes_file_means_the_same_shapes(released):
    expected = json.loads((released / "shapes-as-read.json").read_text()).values()
    shapes = read_shape_file(released / "shapes.json")
    for shape, fields in zip(shapes, expected, strict=True):
        assert json.loads(json.dumps({name: getattr(shape, name) for name in fields})) == fields


@pytest.mark.parametrize("name", ["layer.pt", "layer.safetensors", "pickled-layer.pt"])
def test_a_saved_layer_gives_the_releases_results(released, name, device):
    saved = load_file(released / "layer.safetensors")
    if name.startswith("pickled"):
        model = torch.load(released / name, weights_only=False)
    else:
        model = octile.nn.convert(torch.nn.Sequential(torch.nn.Linear(144, 136)))
        model.load_state_dict(torch.load(released / name) if name.endswith(".pt") else saved)
    state = model.state_dict()
    assert state.keys() == saved.keys()
    assert all(torch.equal(state[key].float(), saved[key].float()) for key in saved)
    results = load_file(released / "layer-results.safetensors")
    y = model.to(device)(results["x"].to(device)).cpu()
    # The release ran on the CPU; tensor cores add with fewer bits.
    limit = 1e-6 if device == "cpu" else 1e-3
    assert (y - results["y"]).norm() <= limit * results["y"].norm()
