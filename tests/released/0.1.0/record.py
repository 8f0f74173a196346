"""Wrote this folder with release 0.1.0 at commit 73bb9e2, which is checked out at RELEASE:

PYTHONPATH=$RELEASE/generator:$RELEASE/templates:$RELEASE/runtime python record.py $RELEASE .
"""

import dataclasses
import json
import sys
from pathlib import Path

import torch
import transformers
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
MODEL = {"vocab_size": 32, "hidden_size": 64, "num_hidden_layers": 1, "head_dim": 32}
MODEL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
MODEL |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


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


def record_model(out):
    """This release quantized a model's routers and head, and left its experts."""
    config = transformers.AutoConfig.for_model("qwen3_moe", **MODEL)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    octile.nn.convert(model).eval()
    write_json(out / "model-config.json", MODEL)
    save_file(model.state_dict(), out / "model.safetensors")
    logits = model(torch.arange(3, 15).view(2, 6)).logits
    save_file({"logits": logits}, out / "model-results.safetensors")


if __name__ == "__main__":
    release, out = map(Path, sys.argv[1:])
    assert Path(octile.__file__).is_relative_to(release.resolve()), "this imported another Octile"
    record_rules(release, out)
    record_shapes(out)
    record_layer(out)
    record_model(out)
