"""PEFT's LoRA on converted layers, whichever of the two comes first."""

import copy
import io

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support.calls import K, assert_same_results
from support.tensors import assert_same_bits, relative_error
from torch import nn

import octile
from octile.nn import Linear, TrainableLinear, convert

FORMATS = ["block", "per_row", "per_tensor", "mxfp8", "mxfp4"]
# Rounding errs by 2.6% of a value in e4m3, and by 12% in FP4.
ROUNDING = dict.fromkeys(FORMATS, 0.03) | {"mxfp4": 0.13}


def base_model(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(K, 256), nn.GELU(), nn.Linear(256, 160))
    return model.to(device, torch.bfloat16)


def with_lora(model, **settings):
    """Its adapters start from the same values every time, and none from zero."""
    torch.manual_seed(1)
    settings = {"target_modules": ["0", "2"], "init_lora_weights": False, **settings}
    return get_peft_model(model, LoraConfig(r=16, lora_alpha=16, **settings))


def adapted(device, order, **settings):
    if order == "convert first":
        return with_lora(convert(base_model(device), **settings))
    return convert(with_lora(base_model(device)), **settings)


def tokens(device):
    torch.manual_seed(2)
    return torch.randn(64, K).to(device, torch.bfloat16)


def gradients(model, x):
    learned = {name: p for name, p in model.named_parameters() if p.requires_grad}
    found = torch.autograd.grad(model(x).float().square().sum(), [*learned.values()])
    return dict(zip(learned, found, strict=True))


either_order = pytest.mark.parametrize("order", ["convert first", "LoRA first"])


@either_order
@pytest.mark.parametrize("kind", ["trainable", *FORMATS])
def test_the_adapters_stay_unquantized_and_get_gradients_near_bfloat16s(device, order, kind):
    settings = {"trainable": True} if kind == "trainable" else {"format": kind}
    model, exact = adapted(device, order, **settings), with_lora(base_model(device))
    for layer, twin in zip(model.base_model.model[::2], exact.base_model.model[::2], strict=True):
        assert type(layer.base_layer) is (TrainableLinear if kind == "trainable" else Linear)
        assert type(layer.lora_A["default"]) is type(layer.lora_B["default"]) is nn.Linear
        assert_same_bits(layer.lora_A["default"].weight, twin.lora_A["default"].weight)
    actual, expected = (gradients(each, tokens(device)) for each in (model, exact))
    assert list(actual) == list(expected) and len(actual) == 4
    for name in expected:  # two products forward and one backward, of two roundings each
        assert relative_error(actual[name], expected[name]) < 6**0.5 * ROUNDING.get(kind, 0.03)


@either_order
@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("kind", FORMATS)
def test_merging_quantizes_the_sum_in_the_layers_format(device, order, kind, safe):
    model = adapted(device, order, format=kind)
    layer = model.base_model.model[0]
    exact = nn.Linear(K, 256, device=device)
    exact.weight.data = layer.base_layer.dequantize() + layer.get_delta_weight("default").detach()
    exact.bias = layer.base_layer.bias
    before = model(tokens(device)).detach()

    merged = model.merge_and_unload(safe_merge=safe)
    expected = convert(exact, format=kind).state_dict()
    assert type(merged[0]) is Linear and list(merged[0].state_dict()) == list(expected)
    assert_same_results(merged[0].state_dict(), expected)
    assert relative_error(merged(tokens(device)), before) < 2 * ROUNDING[kind]


@either_order
def test_merging_into_a_trainable_layer_adds_to_its_weight(device, order):
    merged = adapted(device, order, trainable=True).merge_and_unload()
    assert type(merged[0]) is TrainableLinear
    assert_same_results(
        merged.state_dict(), with_lora(base_model(device)).merge_and_unload().state_dict()
    )


@pytest.mark.parametrize("kind", ["block", "mxfp8", "mxfp4"])
def test_unmerging_gives_back_the_very_weight(device, kind):
    model = adapted(device, "convert first", format=kind)
    before = copy.deepcopy(model.state_dict())
    for _ in range(2):
        model.merge_adapter()
        model.unmerge_adapter()
    assert_same_results(model.state_dict(), before)


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_merges_into_its_own_weights(device, duplicate):
    layer = adapted(device, "LoRA first").base_model.model[0]
    twin, before = duplicate(layer), layer.base_layer.dequantize()
    twin.merge()
    assert torch.equal(layer.base_layer.dequantize(), before)
    assert relative_error(twin.base_layer.dequantize(), before) > 0.1


@pytest.mark.parametrize(
    "settings",
    [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"target_modules": "all-linear"}],
    ids=["dora", "pissa", "all-linear"],
)
def test_variants_that_read_the_weight_see_its_values(device, settings):
    model, x = with_lora(convert(base_model(device)), **settings), tokens(device)
    expected = with_lora(base_model(device), **settings)(x).detach()
    assert relative_error(model(x).detach(), expected) < 0.08
    assert relative_error(model.merge_and_unload()(x), expected) < 0.08


def test_a_frozen_layer_is_not_quantized_again(device):
    model = convert(base_model(device))
    first = model[0]
    assert convert(model, format="mxfp4")[0] is first and convert(model, trainable=True)[0] is first
    with pytest.raises(octile.ArgumentTypeError, match="quantized or sharded already"):
        Linear.from_linear(first)
