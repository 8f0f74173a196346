"""Gives a converted model of transformers a `save_pretrained` that loses nothing."""

import contextlib
import functools
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from octile.errors import ArgumentError, OctileError, UnsupportedError
from octile.hf import _configs
from octile.hf._folder import staged
from octile.hf._migration import adapt_state
from octile.hf._stored import Origin, find_stored
from octile.ops.tracing import is_distributed

_FOR_THE_HUB = ("commit_message", "create_pr", "private", "token")


def is_pretrained(module: Module) -> bool:
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(module, kind)


def adopt(model: Module, origin: Origin | None = None) -> None:
    """Call it before the layers are replaced. Under a wrapper, it finds transformers' models."""
    if not is_pretrained(model):
        for child in model.children():
            adopt(child)
        return
    for part in filter(is_pretrained, model.modules()):
        # Else FlashAttention casts a float32 input to the type of a layer's weight.
        vars(part.config)["_is_quantized"] = True
    vars(model)["_octile_origin"] = origin or vars(model).get("_octile_origin") or _origin_of(model)
    if "save_pretrained" not in vars(model):  # unlike a closure, a partial is copied and pickled
        vars(model)["save_pretrained"] = functools.partial(_save_pretrained, model)
        model.register_load_state_dict_pre_hook(adapt_state)


def _origin_of(model: Any) -> Origin:
    """Of a model that transformers has loaded by itself, perhaps into its own FP8 layers."""
    from transformers.core_model_loading import revert_weight_conversion

    from octile.hf import _files

    origin = Origin(None, {}, {})
    if folder := _files.local_folder(model):
        origin = Origin(
            None, {}, _files.read_mtp_layers(model, folder), _files.read_companions(folder)
        )
    config = getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)
    if config is None or config.quant_method not in ("fp8", "mxfp8") or config.dequantize:
        return origin
    state = {
        key: torch.empty_like(tensor, device="meta")
        for key, tensor in model.state_dict().items()
        if tensor.element_size() == 1 or "scale" in key.rpartition(".")[2]
    }
    weights = find_stored(revert_weight_conversion(model, state))
    return origin._replace(
        config=json.loads(config.to_json_string(use_diff=False)), weights=weights
    )


def _save_pretrained(model: Any, *arguments: Any, **keywords: Any) -> None:
    """Takes the arguments of transformers' own. If the model is sharded, every rank calls it."""
    from octile.hf import _files, _gathering, _publishing

    save = type(model).save_pretrained
    call = inspect.signature(save).bind(model, *arguments, **keywords)
    given = {**call.arguments, **call.arguments.get("kwargs", {})}
    if getattr(model, "_hf_peft_config_loaded", False):  # it then saves only the adapter
        save(model, *arguments, **keywords)
        return
    folder = Path(given["save_directory"]).resolve()
    _check(model, folder, given)
    writes = model.should_save_on_this_rank(given.get("is_main_process", True))
    keep: Callable[[Any], Any] = lambda value: value if writes else None  # noqa: E731
    if "disk" in getattr(model, "hf_device_map", {}).values():  # it may not fit in memory
        keep = functools.partial(
            _files.on_disk, folder=next(p for p in (folder, *folder.parents) if p.exists())
        )
    state = given.get("state_dict")
    tensors = state.values() if state else model.parameters()
    held = _gathering.gather(model, state, keep)
    with _shared_outcome(any(map(is_distributed, tensors))):
        if writes:
            origin = vars(model).get("_octile_origin") or Origin(None, {}, {})
            options = {name: given[name] for name in ("max_shard_size", "variant") if name in given}
            _write(
                model, origin, _publishing.Checkpoint(model, origin, held, keep), folder, options
            )
    if given.get("push_to_hub") and writes:
        options = {name: given[name] for name in (*_FOR_THE_HUB, "max_shard_size") if name in given}
        model.push_to_hub(given.get("repo_id", folder.name), **options)


def _check(model: Any, folder: Path, given: dict[str, Any]) -> None:
    if folder.is_file():
        raise ArgumentError(f"save_directory is the file {folder}; name a folder")
    if given.get("distributed_checkpoint") or hasattr(model, "_pp_stage"):
        raise UnsupportedError(
            "save_pretrained writes a quantized model only whole; leave out "
            "distributed_checkpoint, and load the model without pipeline parallelism"
        )
    if wrapped := next((n for n, _ in model.named_modules() if n.endswith(".base_layer")), None):
        raise UnsupportedError(
            f"{wrapped} lies under an adapter, where no loader would look for it; save the "
            "result of merge_and_unload(), or save the PeftModel for the adapter alone"
        )


def _write(
    model: Any, origin: Origin, checkpoint: Any, folder: Path, options: dict[str, Any]
) -> None:
    from octile.hf import _files

    variant, files = options.get("variant"), dict(origin.files)
    config = _configs.with_unquantized(checkpoint.config, checkpoint.unquantized)
    modelopt = files.pop(_configs.MODELOPT_FILE, None)
    files, old = _files.companions_to_write(files, folder, variant)
    with staged(folder, lambda _: _files.stale_files(folder, variant) | dict.fromkeys(old)) as new:
        for name, content in files.items():
            (new / name).write_bytes(content)
        if modelopt:
            described = _configs.with_unquantized(json.loads(modelopt), checkpoint.unquantized)
            (new / _configs.MODELOPT_FILE).write_text(json.dumps(described, indent=2))
        _files.write_extras(new, variant, checkpoint.extras, files)
        is_in_own_file = modelopt and "quantization" in config
        with (
            # With these, transformers would gather, fetch or supply tensors of its own.
            _replaced(model, hf_quantizer=None, hf_device_map=None),
            _replaced(model.config, distributed_config=None, transformers_weights=None),
            _replaced(model.config, quantization_config=None if is_in_own_file else config),
        ):
            save = type(model).save_pretrained
            save(model, new, state_dict=checkpoint.tensors, save_original_format=False, **options)
        _files.write_index_if_needed(new, folder, variant)
    model.config.quantization_config = config


@contextlib.contextmanager
def _replaced(owner: object, **attributes: Any) -> Iterator[None]:
    """Sets attributes for a while. None takes one away."""
    own = vars(owner)
    before = {name: own.pop(name) for name in attributes if name in own}
    own.update({name: value for name, value in attributes.items() if value is not None})
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


@contextlib.contextmanager
def _shared_outcome(is_sharded: bool) -> Iterator[None]:
    """All ranks wait until rank 0 has written the folder, and all raise if it fails."""
    failure = [None]
    try:
        yield
    except Exception as error:
        failure = [f"{type(error).__name__}: {error}"]
        raise
    finally:
        if is_sharded:
            torch.distributed.broadcast_object_list(failure, 0)
    if failure[0]:
        raise OctileError(f"rank 0 failed to save the model: {failure[0]}")
