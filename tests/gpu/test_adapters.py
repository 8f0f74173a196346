"""PEFT's LoRA on converted layers, whichever of the two comes first."""

import copy
import io

import pytest
import torch
from peft import IA3Config, LoHaConfig, LoraConfig, get_peft_model, prepare_model_for_kbit_training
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


def kept_share(after, before, update):
    return float(((after - before) * update).sum() / update.square().sum())


@pytest.mark.parametrize(("size", "safe"), [(0.002, False), (0.01, True)])
@pytest.mark.parametrize("kind", FORMATS)
def test_a_merge_keeps_a_small_adapter_and_is_saved_as_it_is_held(device, kind, size, safe):
    model = adapted(device, "LoRA first" if safe else "convert first", format=kind)
    layer, x = model.base_model.model[0], tokens(device)
    before = layer.base_layer.dequantize()
    layer.scaling["default"] *= size * float(
        before.norm() / layer.get_delta_weight("default").norm()
    )
    update, expected = layer.get_delta_weight("default").detach(), model(x).detach()

    merged = model.merge_and_unload(safe_merge=safe)
    assert 0.9 < kept_share(merged[0].dequantize(), before, update) < 1.1
    assert relative_error(merged(x), expected) < 0.05  # the inputs are no longer cast
    state = saved_and_loaded(merged.state_dict())
    assert_same_bits(state["0.weight"].float(), merged[0].dequantize())
    for other in (base_model(device), convert(base_model(device))):
        other.load_state_dict(state)
        assert_same_bits(other(x).detach(), merged(x))


def test_a_merged_model_converts_again(device):
    merged = adapted(device, "convert first").merge_and_unload()
    plain = base_model(device)
    plain.load_state_dict(merged.state_dict())
    assert_same_results(*(convert(each, format="mxfp8").state_dict() for each in (merged, plain)))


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
    model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
    before = copy.deepcopy(model.state_dict())
    for names, safe in ((["default"], False), (["default", "second"], True)):
        model.merge_adapter(adapter_names=names, safe_merge=safe)
        assert "unquantized" in repr(model)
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


@pytest.mark.parametrize(
    "config",
    [
        LoHaConfig(target_modules=["0"], alpha=64, init_weights=False),
        IA3Config(target_modules=["0"], feedforward_modules=[], init_ia3_weights=False),
        LoraConfig(target_modules=[], target_parameters=["0.weight"], init_lora_weights=False),
    ],
    ids=["loha", "ia3", "parameter"],
)
def test_other_adapters_work_and_merge(device, config):
    results, x = [], tokens(device)
    for base in (convert(base_model(device)), base_model(device)):
        torch.manual_seed(1)
        model = get_peft_model(base, copy.deepcopy(config))
        results.append([model(x).detach(), model.merge_and_unload()(x).detach()])
    assert all(relative_error(*pair) < 0.08 for pair in zip(*results, strict=True))
    assert relative_error(results[0][1], base_model(device)(x).detach()) > 0.1


def test_preparing_for_training_leaves_the_weights_quantized(device):
    model = convert(base_model(device), format="mxfp4")
    before = model[0].dequantize()
    prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    assert model[0].weight.dtype == torch.float32 and model[0].weight.quantized()
    assert_same_bits(model[0].dequantize(), before)


def test_importing_the_layers_patches_nothing():
    assert not torch.nn.modules.module._global_module_registration_hooks


def test_a_frozen_layer_is_not_quantized_again(device):
    model = convert(base_model(device))
    first = model[0]
    assert convert(model, format="mxfp4")[0] is first and convert(model, trainable=True)[0] is first
    with pytest.raises(octile.ArgumentTypeError, match="quantized or sharded already"):
        Linear.from_linear(first)
