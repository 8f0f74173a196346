"""Records what release 0.1.0 (commit 73bb9e2) writes. The tests only read its output.

It imports that release, from a built checkout at RELEASE:

    PYTHONPATH=$RELEASE/generator:$RELEASE/templates:$RELEASE/runtime:tests \\
        python tests/released/record.py $RELEASE tests/released/0.1.0
"""

import dataclasses
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

import octile
from octile_gen import rule_files, shape_files

SHAPES = {
    "format": 1,
    "shapes": [
        {"m": 20, "n": 4096, "k": 4096, "groups": 32},
        {"m": 64, "n": 512, "k": 7168, "groups": 4, "layout": "masked"},
        {"m": 256, "n": 512, "k": 1024, "groups": 2, "layout": "k_grouped"},
        {"name": "weight gradient", "m": 4096, "n": 7168, "k": 4096, "granularity": "1x1"},
        [16, 2112, 7168],
        "1x576x7168",
    ],
}


def write_json(path, entries):
    """One entry a line, which keeps the files short and their differences readable."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_rules(release, out):
    """One of the release's measured rules for each kind of rule, through the tuner's writer."""
    measured = rule_files.read_rules(release / "generator/octile_gen/measured/h100.rules")
    kinds = {
        (rule.shape.layout, rule.shape.granularity, rule.choice.schedule, rule.choice.raster): rule
        for rule in measured.rules
    }
    file = dataclasses.replace(measured, rules=tuple(kinds.values()), lines=())
    rule_files.write_rules(out / "tuned.rules", file)


def record_shapes(out):
    """Octile writes no shapes file, so this keeps one with what the release read from it."""
    (out / "shapes.json").write_text(json.dumps(SHAPES, indent=1) + "\n")
    shapes = shape_files.read_shape_file(out / "shapes.json")
    write_json(out / "shapes-as-read.json", {str(each): vars(each) for each in shapes})


def record_layer(out):
    torch.manual_seed(0)
    model = octile.nn.convert(torch.nn.Sequential(torch.nn.Linear(144, 136)))
    x = torch.randn(4, 144)
    torch.save(model.state_dict(), out / "layer.pt")
    torch.save(model, out / "pickled-layer.pt")
    save_file(model.state_dict(), out / "layer.safetensors")
    save_file({"x": x, "y": model(x)}, out / "layer-results.safetensors")


if __name__ == "__main__":
    release, out = map(Path, sys.argv[1:])
    assert Path(octile.__file__).is_relative_to(release.resolve()), "this imported another Octile"
    record_rules(release, out)
    record_shapes(out)
    record_layer(out)
