"""Saving loses nothing: not the folder's old checkpoint, a weight's bits, or an unused tensor."""

import contextlib
import copy
import json
import os
import resource
import shutil
import signal
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import tokenizers
import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import save_file
from support.tensors import assert_same_bits
from support.tiny_models import (
    assert_same_model,
    assert_same_tensors,
    edited_config,
    load_plain,
    logits,
    rewrite,
    tensors_in,
    tiny_model,
    write_checkpoints,
    write_modelopt,
)

import octile
from octile.hf import _folder

load = octile.hf.from_pretrained


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


@pytest.fixture
def source(tmp_path):
    """Shards in bfloat16, among files of the user's."""
    folder = tmp_path / "source"
    tiny_model("llama").save_pretrained(folder, max_shard_size="200KB")
    (folder / "runs").mkdir()
    (folder / "runs/notes.txt").write_text("keep")
    return folder


@contextlib.contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", ["source", "new"])
def test_a_full_disk_leaves_everything_as_it_was(source, name, tmp_path):
    model, before = load(source), contents(tmp_path)
    with pytest.raises((OSError, SafetensorError)), full_disk():
        model.save_pretrained(tmp_path / name)
    assert contents(tmp_path) == before


def interrupt_rename(monkeypatch, count, interrupt):
    rename, calls = Path.rename, iter(range(1000))
    monkeypatch.setattr(
        Path, "rename", lambda *paths: interrupt() if next(calls) == count else rename(*paths)
    )


def fail(*arguments):
    raise OSError("refused")


@pytest.mark.parametrize("can_swap", [True, False])
@pytest.mark.parametrize("count", [1, 6, 16])
def test_a_failure_among_the_renames_is_undone(source, count, can_swap, tmp_path, monkeypatch):
    model, before, inode = load(source), contents(tmp_path), source.stat().st_ino
    if not can_swap:
        monkeypatch.setattr(_folder, "_swap", fail)
    interrupt_rename(monkeypatch, count, fail)
    with pytest.raises(OSError, match="refused"):
        model.save_pretrained(source)
    assert contents(tmp_path) == before and source.stat().st_ino == inode


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("count", [0, 1, 3, 5])
def test_a_kill_leaves_the_folder_as_it_was(source, count, tmp_path, monkeypatch):
    try:
        for _ in range(2):
            _folder._swap(source / "runs", source / "config.json")
    except OSError:
        pytest.skip("this file system can't swap two names")
    before, shards = contents(source), [path.name for path in source.glob("*.safetensors")]
    if not (child := os.fork()):
        try:
            interrupt_rename(monkeypatch, count, lambda: os.kill(os.getpid(), signal.SIGKILL))
            with _folder.staged(source, dict.fromkeys(shards)) as new:
                (new / "config.json").write_text("{}")
        finally:
            os._exit(0)
    assert os.WTERMSIG(os.waitpid(child, 0)[1]) == signal.SIGKILL
    after = {name: data for name, data in contents(source).items() if "saving-" not in name}
    assert after == before


def test_saving_over_the_source_and_the_working_directory(source, tmp_path, monkeypatch):
    monkeypatch.chdir(source)
    model = load(".")
    expected = logits(model)
    model.save_pretrained(".")
    assert sorted(os.listdir()) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "runs",
    ]
    assert os.listdir(tmp_path) == ["source"] and (source / "runs/notes.txt").read_text() == "keep"
    assert_same_bits(logits(model), expected)
    assert_same_model(load(source), model)


def test_no_stale_file_outranks_a_new_one(tmp_path):
    folder, _ = write_modelopt(tiny_model("llama", num_hidden_layers=1), "FP8", tmp_path)
    (folder / "adapter_config.json").write_text("{}")
    for name in ("adapter_model", "consolidated"):
        save_file({"other": torch.ones(1)}, folder / f"{name}.safetensors")
    model = octile.nn.convert(tiny_model("qwen3_moe"))
    for size in ("500KB", "5GB"):
        model.save_pretrained(folder, max_shard_size=size)
        assert_same_model(load(folder), model)
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        others = {p.name for p in folder.iterdir()} - {*index["weight_map"].values()}
        assert others == {
            *("config.json", "generation_config.json", "model.safetensors.index.json"),
            *(
                "adapter_config.json.old",
                "adapter_model.safetensors",
                "consolidated.safetensors.old",
            ),
        }


@pytest.mark.parametrize(
    ("family", "format", "changes"),
    [
        ("llama", "block", {"num_key_value_heads": 1}),
        ("llama", "per_tensor", {}),
        ("qwen2_moe", "block", {}),
        ("qwen3_moe", "mxfp8", {}),
        ("granitemoe", "per_row", {}),
        ("gpt_oss", "block", {}),
        ("gpt_oss", "mxfp4", {}),
        ("falcon_mamba", "block", {}),
    ],
)
def test_what_is_written_loads_back_exactly(device, family, format, changes, tmp_path):
    model = octile.nn.convert(tiny_model(family, device, **changes), format=format)
    for folder in (tmp_path / "first", tmp_path / "second"):
        model.save_pretrained(folder)
        loaded = load(folder, device_map=device)
        assert_same_model(loaded, model)
        model = loaded
    assert_same_tensors(tmp_path / "second", tmp_path / "first")


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, it fetches kernels from a hub")
def test_transformers_does_not_misread_a_partial_block(tmp_path):
    """Without a GPU, it would split 192 rows into two blocks of 96."""
    model = octile.nn.convert(tiny_model("llama", hidden_size=192))
    model.save_pretrained(tmp_path)
    ours, theirs = (m.model.layers[0].mlp.down_proj.weight for m in (model, load_plain(tmp_path)))
    assert_same_bits(theirs.detach(), ours.dequantize())


def test_weights_in_a_second_format_load_back_exactly(tmp_path):
    model = octile.nn.convert(tiny_model("llama"), ["mlp"], format="mxfp4")
    octile.nn.convert(model).save_pretrained(tmp_path, state_dict=model.state_dict())
    assert_same_model(load(tmp_path), model)


def test_a_dequantized_weight_that_another_program_changed_is_taken_as_changed(tmp_path):
    octile.nn.convert(tiny_model("llama")).save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: tensors["lm_head.weight"].mul_(3))
    assert_same_bits(load(tmp_path).lm_head.weight.detach(), tensors_in(tmp_path)["lm_head.weight"])


def with_e8m0_scales(tensors):
    for key in [key for key in tensors if key.endswith("scale_inv")]:
        tensors[key] = tensors[key].to(torch.float8_e8m0fnu)


@pytest.mark.parametrize(
    ("layout", "change"), [("block", with_e8m0_scales), ("per_row", len), ("per_tensor", len)]
)
def test_a_merged_adapter_is_saved_as_the_model_holds_it(layout, change, tmp_path):
    peft = pytest.importorskip("peft")
    quantized, _ = write_checkpoints(tiny_model("llama"), layout, tmp_path)
    rewrite(quantized, change)
    settings = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(load(quantized), settings)
    with pytest.raises(octile.UnsupportedError, match="merge_and_unload"):
        tuned.get_base_model().save_pretrained(quantized)
    (model := tuned.merge_and_unload()).save_pretrained(quantized)
    assert not [key for key in tensors_in(quantized) if "q_proj" in key and "scale" in key]
    assert_same_bits(logits(load(quantized)), logits(model))


def test_scales_that_the_files_type_cannot_hold_are_not_rounded(tmp_path):
    quantized, _ = write_checkpoints(tiny_model("llama"), "block", tmp_path)
    rewrite(quantized, with_e8m0_scales)
    model = load(quantized)
    model.model.layers[0].mlp.down_proj = octile.nn.Linear.from_linear(tiny_model("llama").lm_head)
    model.save_pretrained(tmp_path / "again")
    assert_same_model(load(tmp_path / "again"), model)


@pytest.mark.parametrize("way", ["block", "wide", "convert"])
def test_an_mtp_layer_is_written_as_it_came(way, tmp_path):
    write_checkpoints(tiny_model("deepseek_v3", num_hidden_layers=3), "block", tmp_path)
    source = tmp_path / ("block" if way == "block" else "wide")
    with edited_config(source) as config:
        config["num_hidden_layers"] = 2
    rewrite(source, lambda t: t.update({"model.layers.2.eh_proj.weight": torch.randn(256, 512)}))
    expected = {k: t.clone() for k, t in tensors_in(source).items() if ".layers.2." in k}
    if way == "convert":
        model = octile.nn.convert(transformers.AutoModelForCausalLM.from_pretrained(source))
    else:
        model = load(source)
    shutil.rmtree(source)
    model.save_pretrained(source)
    saved = tensors_in(source)
    for key, tensor in expected.items():
        assert_same_bits(saved[key], tensor, key)
    with edited_config(source) as config:
        assert "model.layers.2.eh_proj" in config["quantization_config"]["modules_to_not_convert"]


def test_a_bare_model_keeps_its_checkpoints_format(tmp_path):
    quantized, _ = write_checkpoints(tiny_model("mixtral"), "per_tensor", tmp_path)
    load(quantized, model_class=transformers.AutoModel).save_pretrained(bare := tmp_path / "bare")
    assert {key.removeprefix("model.") for key in tensors_in(quantized)} == {*tensors_in(bare)}
    load(bare, model_class=transformers.AutoModelForCausalLM).save_pretrained(tmp_path / "again")
    assert_same_tensors(tmp_path / "again", quantized)


def test_a_second_copy_of_tied_embeddings_is_written_as_it_came(tmp_path):
    quantized, _ = write_checkpoints(tiny_model("qwen2"), "block", tmp_path)
    rewrite(
        quantized, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()})
    )
    load(quantized).save_pretrained(tmp_path / "again")
    assert_same_tensors(tmp_path / "again", quantized)


def save_tokenizer(folder, *words):
    vocabulary = {word: index for index, word in enumerate(("?", *words))}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=words[0]
    )
    tokenizer.save_pretrained(folder)


def tokenizer_in(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.convert_ids_to_tokens(1), tokenizer.chat_template


@pytest.mark.parametrize("way", [load, lambda folder: octile.nn.convert(load_plain(folder))])
def test_the_sources_tokenizer_and_processor_come_along(source, way, tmp_path):
    save_tokenizer(source, "first")
    for name in ("preprocessor_config.json", "LICENSE", "train.py"):
        (source / name).write_text("{}")
    way(source).save_pretrained(tmp_path / "saved")
    assert tokenizer_in(tmp_path / "saved") == ("first", "first")
    saved = set(os.listdir(tmp_path / "saved"))
    assert {"preprocessor_config.json", "LICENSE"} <= saved and "train.py" not in saved


def test_a_copied_tokenizer_is_replaced_but_the_users_own_is_not(source, tmp_path):
    for word in ("first", "second"):
        save_tokenizer(source, word)
        (model := load(source)).save_pretrained(folder := tmp_path / "saved")
        assert tokenizer_in(folder) == (word, word)
    save_tokenizer(folder, "own")
    for _ in range(2):
        model.save_pretrained(folder)
        assert tokenizer_in(folder) == ("own", "own")


def test_pushing_uploads_the_new_files_and_no_others(source, monkeypatch):
    for name in ("create_repo", "upload_folder"):
        monkeypatch.setattr(
            huggingface_hub, name, mock.create_autospec(getattr(huggingface_hub, name))
        )
    load(source).save_pretrained(source, push_to_hub=True, repo_id="own/model", private=True)
    huggingface_hub.create_repo.assert_called_once_with("own/model", exist_ok=True, private=True)
    names = huggingface_hub.upload_folder.call_args.kwargs["allow_patterns"]
    assert sorted(names) == ["config.json", "generation_config.json", "model.safetensors"]


def test_a_model_with_no_quantized_layer_is_saved_as_unquantized(source, tmp_path):
    load(source, skip=["layers"]).save_pretrained(tmp_path / "saved")
    assert "quantization_config" not in (tmp_path / "saved/config.json").read_text()
    assert_same_tensors(tmp_path / "saved", source)


def test_a_variant_leaves_the_main_checkpoint(source):
    before = {name: data for name, data in contents(source).items() if "safetensors" in name}
    (model := load(source)).save_pretrained(source, variant="fp8")
    assert before.items() <= contents(source).items()
    assert_same_model(load(source, variant="fp8"), model)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_layer_that_the_model_has_gained_replaces_an_unused_one(is_quantized, tmp_path):
    source, _ = write_checkpoints(tiny_model("llama"), "int4", tmp_path)
    model = load(source, num_hidden_layers=1)
    layer = (model if is_quantized else tiny_model("llama")).model.layers[0]
    model.model.layers.append(layer := copy.deepcopy(layer))
    layer.self_attn.layer_idx, model.config.num_hidden_layers = 1, 2
    model.save_pretrained(tmp_path / "again")
    assert_same_model(load(tmp_path / "again"), model)


def test_a_part_of_a_converted_model_is_saved_with_its_config(tmp_path):
    body = octile.nn.convert(tiny_model("llama", num_hidden_layers=1)).model
    body.save_pretrained(tmp_path)
    tokens = torch.arange(8)[None]
    assert_same_bits(load(tmp_path)(tokens)[0].detach(), body(tokens)[0].detach())


def test_a_model_of_which_only_a_part_was_converted_is_not_saved_undescribed(tmp_path):
    model = tiny_model("llama", num_hidden_layers=1)
    octile.nn.convert(model.model.layers)
    with pytest.raises(octile.UnsupportedError, match="convert on this whole model"):
        model.save_pretrained(tmp_path)
    assert not tensors_in(tmp_path)
    octile.nn.convert(model, "*").save_pretrained(tmp_path)
    assert_same_model(load(tmp_path), model)


def test_named_chat_templates_come_along_and_the_users_own_stay(tmp_path):
    source, _ = write_checkpoints(tiny_model("llama", num_hidden_layers=1), "block", tmp_path)
    name, saved = "additional_chat_templates/tool_use.jinja", tmp_path / "saved"
    (source / name).parent.mkdir()
    for text in ("first", "second"):
        (source / name).write_text(text)
        load(source).save_pretrained(saved)
        assert (saved / name).read_text() == text
    (saved / name).write_text("mine")
    load(source).save_pretrained(saved)
    assert (saved / name).read_text() == "mine"
