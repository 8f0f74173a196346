"""Layers and models that users stored with a release open whole, and give its results."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.tensors import assert_same_bits

import octile

FORMATS = ("block", "per_row", "per_tensor", "mxfp8", "mxfp4")
MODELS = [
    *(f"llama-{name}" for name in FORMATS),
    *(f"qwen3_moe-{name}" for name in ("block", "per_row", "mxfp4")),
    "gpt_oss-mxfp4",
]
# The releases ran on the CPU. Tensor cores add with fewer bits, and where a cast follows, that or
# another PyTorch's rounding moves a few values by an FP8 step.
ONE_PRODUCT, AFTER_CASTS = {"cpu": 1e-6, "cuda": 1e-3}, 0.04


def assert_close(actual, expected, limit):
    expected = expected.float()
    assert (actual.float().cpu() - expected).norm() <= limit * expected.norm()


def assert_same_state(state, saved):
    assert state.keys() == saved.keys()
    for key, tensor in saved.items():
        assert_same_bits(state[key].cpu(), tensor, key)


@torch.no_grad()
def logits(model):
    return model(torch.arange(3, 15).view(2, 6).to(model.device)).logits


@pytest.mark.parametrize("name", ["layer.pt", "layer.safetensors", "pickled-layer.pt"])
def test_a_linear_layer_of_version_1(first, name, device):
    saved = load_file(first / "layer.safetensors")
    if name.startswith("pickled"):
        model = torch.load(first / name, weights_only=False)
    else:
        model = octile.nn.convert(torch.nn.Sequential(torch.nn.Linear(144, 136)))
        model.load_state_dict(torch.load(first / name) if name.endswith(".pt") else saved)
    assert_same_state(model.state_dict(), saved)
    results = load_file(first / "layer-results.safetensors")
    assert_close(model.to(device)(results["x"].to(device)), results["y"], ONE_PRODUCT[device])


@pytest.mark.parametrize("source", ["state", "state without metadata", "pickle"])
def test_linear_and_expert_layers_in_each_format(second, source, device):
    saved = torch.load(second / "layers.pt")
    if source == "pickle":
        layers = torch.load(second / "pickled-layers.pt", weights_only=False)
    else:
        layers, activation = torch.nn.ModuleDict(), octile.Activation(limit=1.0)
        for name in FORMATS:  # each layer takes on the format that it finds
            experts = octile.nn.Experts(2, 128, 32, bias=True, activation=activation)
            experts.gate_up_proj_bias = None
            layers.update({f"linear_{name}": octile.nn.Linear(256, 16), f"experts_{name}": experts})
        layers.load_state_dict(saved if source == "state" else dict(saved))
    assert_same_state(layers.to(device).state_dict(), saved)
    results = load_file(second / "layer-results.safetensors")
    x, ids, weights = (results[key].to(device) for key in ("x", "ids", "weights"))
    for name in FORMATS:
        linear, experts = f"linear_{name}", f"experts_{name}"
        assert_close(layers[linear](x), results[linear], ONE_PRODUCT[device])
        y = layers[experts](x[:, :128], ids, weights)
        assert_close(y, results[experts], 1e-6 if device == "cpu" else AFTER_CASTS)


def test_layers_that_hold_an_earlier_layout_of_packed_mxfp4(device):
    file = Path(__file__).parent / "0.2.0/packed-mxfp4.pt"
    layers, state, (data, scale), x, y = torch.load(file, weights_only=False)
    assert_same_state(layers.to(device).state_dict(), state)
    loaded = octile.nn.Linear(352, 12, device=device)  # FSDP2 saved the packed tensors themselves
    loaded.load_state_dict({"weight_packed": data, "weight_scale": scale, "bias": state["0.bias"]})
    for layer in (layers[0], loaded, torch.compile(layers[0], backend="aot_eager")):
        assert_close(layer(x.to(device)), y, ONE_PRODUCT[device])


def test_other_pickled_objects(second):
    cast, options, groups, trainable, y = torch.load(
        second / "pickled-others.pt", weights_only=False
    )
    x = load_file(second / "layer-results.safetensors")["x"]
    assert type(cast) is octile.Scaled and type(groups) is octile.Offsets
    assert_same_bits(octile.dequantize(cast), octile.dequantize(octile.quantize(x)))
    assert options == octile.Options(splits=2) and groups.alignment == 64
    assert_close(trainable(x).detach(), y, ONE_PRODUCT["cpu"])


def test_a_model_whose_routers_and_head_were_quantized(first):
    transformers = pytest.importorskip("transformers")
    sizes = json.loads((first / "model-config.json").read_text())
    config = transformers.AutoConfig.for_model("qwen3_moe", **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    octile.nn.convert(model).eval().load_state_dict(load_file(first / "model.safetensors"))
    # That release left the experts in bfloat16, and they are quantized as they load.
    assert_close(logits(model), load_file(first / "model-results.safetensors")["logits"], 0.09)


@pytest.mark.parametrize("name", MODELS)
def test_a_folder_from_save_pretrained(second, name, device, tmp_path):
    pytest.importorskip("transformers")
    model = octile.hf.from_pretrained(second / "models" / name, device_map=device)
    expected = load_file(second / "model-results.safetensors")[name]
    if name.endswith("mxfp4"):  # that release always cast the input, as the CPU still can
        twin = octile.hf.from_pretrained(second / "models" / name, device_map="cpu")
        uncast = logits(twin)
        for layer in twin.modules():
            if isinstance(layer, (octile.nn.Linear, octile.nn.Experts)):
                layer.options = octile.Options(cast_input=True)
        assert_close(logits(twin), expected, AFTER_CASTS)
        expected = uncast
    assert_close(logits(model), expected, AFTER_CASTS)
    model.save_pretrained(tmp_path)
    saved = load_file(second / "models" / name / "model.safetensors")
    assert_same_state(load_file(tmp_path / "model.safetensors"), saved)


def test_a_pickled_model(second, tmp_path):
    folder = second / "models/qwen3_moe-block"
    version = json.loads((folder / "config.json").read_text())["transformers_version"]
    if pytest.importorskip("transformers").__version__ != version:
        pytest.skip(f"the pickle holds the classes of transformers {version}")
    model = torch.load(second / "pickled-model.pt", weights_only=False)
    expected = load_file(second / "model-results.safetensors")[folder.name]
    assert_close(logits(model), expected, AFTER_CASTS)
    model.save_pretrained(tmp_path)
    assert_same_state(*(load_file(each / "model.safetensors") for each in (tmp_path, folder)))
