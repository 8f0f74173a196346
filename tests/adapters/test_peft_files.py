"""An adapter's file means the same on a converted model and on its dequantized twin."""

import copy

import pytest
import torch
from peft import GraloraConfig, LNTuningConfig, LoraConfig, PeftModel, ShiraConfig, get_peft_model
from support.tensors import assert_same_bits, relative_error
from support.tiny_models import CAST_ERROR, dequantized_twin, logits, tiny_model
from torch.distributed.checkpoint import state_dict as distributed

import octile


def converted(family, format, device="cpu"):
    return octile.nn.convert(tiny_model(family, device, num_hidden_layers=1), format=format)


@pytest.mark.parametrize("trained_on", ["converted", "twin"])
@pytest.mark.parametrize(
    ("family", "format", "settings"),
    [
        ("llama", "block", {"modules_to_save": ["o_proj", "lm_head"]}),
        ("gpt_oss", "mxfp4", {"modules_to_save": ["experts"]}),
        ("llama", "block", {"target_modules": ["lm_head"]}),  # PEFT then saves the head itself
        ("llama", "mxfp4", {"target_modules": ["embed_tokens"]}),
    ],
)
def test_an_adapter_with_whole_modules_loads_on_either(
    device, family, format, settings, trained_on, tmp_path
):
    bases = {"converted": converted(family, format, device)}
    bases["twin"] = dequantized_twin(bases["converted"]).to(device)
    config = LoraConfig(**{"target_modules": ["q_proj"], "init_lora_weights": False} | settings)
    tuned = get_peft_model(copy.deepcopy(bases[trained_on]), config)
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, tuned.parameters()):
            parameter.mul_(1.5)
    tuned.save_pretrained(tmp_path, save_embedding_layers="target_modules" in settings)
    for name, base in bases.items():
        loaded = logits(PeftModel.from_pretrained(base, tmp_path, torch_device=device))
        assert relative_error(loaded, logits(tuned)) < 2 * CAST_ERROR, name
        if name == trained_on:
            assert_same_bits(loaded, logits(tuned))


def test_a_write_to_the_state_of_a_head_under_peft_reaches_it():
    tuned = get_peft_model(converted("llama", "block"), LoraConfig(target_modules=["q_proj"]))
    before = logits(tuned)
    tuned.load_state_dict(tuned.state_dict())
    assert_same_bits(logits(tuned), before)
    tuned.state_dict()["base_model.model.lm_head.weight"].zero_()
    assert not logits(tuned).any()


@pytest.mark.parametrize("kind", [LNTuningConfig, ShiraConfig, GraloraConfig])
def test_methods_that_copy_a_layer_merge_sparsely_or_add_in_place(kind, tmp_path):
    base = converted("llama", "int4")
    tuned = get_peft_model(copy.deepcopy(base), kind(target_modules=["v_proj"]))
    tuned(torch.arange(8)[None]).logits.sum().backward()
    torch.optim.Adam([each for each in tuned.parameters() if each.requires_grad], 0.05).step()
    expected = logits(tuned.eval())
    assert relative_error(expected, logits(base)) > 0.05
    tuned.save_pretrained(tmp_path)
    assert_same_bits(logits(PeftModel.from_pretrained(base, tmp_path)), expected)
    tuned.merge_adapter()
    tuned.unmerge_adapter()
    assert relative_error(logits(tuned), expected) < 0.02


@pytest.mark.parametrize(("family", "format"), [("llama", "int4"), ("mixtral", "block")])
def test_a_distributed_state_without_frozen_parameters_is_the_adapter(family, format):
    settings = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    source, model = (get_peft_model(converted(family, format), settings) for _ in range(2))
    source.base_model.model.model.layers[0].self_attn.q_proj.lora_B.default.weight.data.mul_(2)
    options = distributed.StateDictOptions(ignore_frozen_params=True, strict=False)
    state = distributed.get_model_state_dict(source, options=options)
    assert [key.split(".")[-3] for key in state] == ["lora_A", "lora_B"]
    distributed.set_model_state_dict(model, state, options=options)
    assert_same_bits(logits(model), logits(source))
