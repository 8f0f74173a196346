"""PEFT's LoRA on frozen experts, against the same adapters on the dequantized model."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from support.tensors import assert_same_bits, relative_error
from support.tiny_models import CAST_ERROR, FP8_ERROR, dequantized_twin, logits, tiny_model

import octile
from octile.formats import FORMATS
from octile.nn import Experts

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
TARGETS = {
    "all-linear": {"target_modules": "all-linear"},
    "both": {"target_modules": [], "target_parameters": BOTH},
    "one": {"target_modules": ["v_proj"], "target_parameters": BOTH[:1]},
}


def with_lora(model, targets):
    torch.manual_seed(1)
    return get_peft_model(
        model, LoraConfig(r=8, lora_alpha=32, init_lora_weights=False, **TARGETS[targets])
    )


def adapted_twins(family, format, targets, device):
    model = octile.nn.convert(tiny_model(family, device, num_hidden_layers=1), format=format)
    model, twin = (with_lora(each, targets) for each in (model, dequantized_twin(model).to(device)))
    set_peft_model_state_dict(model, get_peft_model_state_dict(twin))
    return model, twin


def gradients(model):
    learned = {name: p for name, p in model.named_parameters() if p.requires_grad}
    tokens = torch.arange(3, 43, device=model.device).view(2, 20)
    found = torch.autograd.grad(model(tokens, labels=tokens).loss, [*learned.values()])
    return dict(zip(learned, found, strict=True))


@pytest.mark.parametrize(
    ("family", "format", "targets"),
    [
        *(("qwen3_moe", format, "all-linear") for format in FORMATS),
        ("qwen3_moe", "mxfp8", "one"),
        ("gpt_oss", "mxfp4", "both"),  # transposed and interleaved, with biases
    ],
)
def test_lora_trains_serves_and_merges_as_on_the_dequantized_model(device, family, format, targets):
    model, twin = adapted_twins(family, format, targets, device)
    if not any("experts" in name and "lora" in name for name, _ in twin.named_parameters()):
        pytest.skip("this version of PEFT doesn't count experts among all linear layers")
    with model.disable_adapter():
        before = logits(model)
    expected = logits(twin)
    assert relative_error(before, expected) > 2 * CAST_ERROR
    assert relative_error(logits(model), expected) < CAST_ERROR
    actual, wanted = gradients(model), gradients(twin)
    assert list(actual) == list(wanted)
    for name in wanted:
        assert relative_error(actual[name], wanted[name]) < 2 * CAST_ERROR, name

    state = copy.deepcopy({n: t for n, t in model.state_dict().items() if "experts" in n})
    model.merge_adapter()
    model.unmerge_adapter()
    for name, tensor in state.items():
        assert_same_bits(model.state_dict()[name], tensor, name)
    merged = model.merge_and_unload()
    assert type(merged.model.layers[0].mlp.experts) is Experts
    assert relative_error(logits(merged), expected) < CAST_ERROR
    again = octile.nn.convert(tiny_model(family, device, num_hidden_layers=1), format=format)
    again.load_state_dict(merged.state_dict())
    assert_same_bits(logits(again), logits(merged))
    assert "unquantized" not in repr(octile.nn.convert(merged, format="mxfp8"))
    assert relative_error(logits(merged), expected) < FP8_ERROR


def test_lora_may_come_before_the_conversion():
    first, second = (tiny_model("qwen3_moe", num_hidden_layers=1) for _ in range(2))
    first = octile.nn.convert(with_lora(first, "both"))
    assert any(type(module) is Experts for module in first.modules())
    assert_same_bits(logits(first), logits(with_lora(octile.nn.convert(second), "both")))


def test_training_saves_no_unquantized_experts_for_the_backward_pass():
    model, _ = adapted_twins("qwen3_moe", "block", "both", "cpu")
    sizes = []

    def note(tensor):
        sizes.append(tensor.numel() if type(tensor) is torch.Tensor else 0)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(torch.arange(3, 9)[None])
    assert 0 < max(sizes) < 4 * 256 * 128


def test_unquantized_experts_drop_choices_out_of_range(device):
    torch.manual_seed(0)
    weights = (
        torch.randn(3, *size).to(device, torch.bfloat16) / 11 for size in ((256, 128), (128, 128))
    )
    layer = Experts.from_weights(*weights, down_bias=torch.randn(3, 128, device=device))
    x, shares = (torch.randn(37, n).to(device, torch.bfloat16) for n in (128, 2))
    ids = torch.randint(-1, 5, (37, 2), device=device)
    ids[ids == 1] = 0  # one expert is idle

    def step():
        leaves = x.clone().requires_grad_(), shares.clone().requires_grad_()
        y = layer(leaves[0], ids, leaves[1])
        return y.detach(), *torch.autograd.grad(y, leaves, x)

    expected = step()
    layer.down_proj.requires_grad_()
    for actual, wanted in zip(step(), expected, strict=True):
        assert relative_error(actual, wanted) < 0.09
