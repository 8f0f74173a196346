"""The `save_pretrained` of a model with Octile's layers. transformers writes the tensors."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from torch import Tensor
from transformers.integrations.accelerate import load_offloaded_parameter

from octile.errors import ArgumentError, OctileError, UnsupportedError
from octile.hf import _configs, _files, _readers
from octile.hf._folder import staged
from octile.hf._publishing import Checkpoint, Held
from octile.hf._stored import Origin, find_stored, read
from octile.nn import Experts, Linear, QuantizedWeight
from octile.nn.weight import sharding
from octile.nn.weight.linked import unlinked
from octile.ops.tracing import is_distributed


def save(model: Any, origin: Origin, given: dict[str, Any]) -> None:
    """`given` has the arguments of transformers' own. Every rank of a sharded model calls it."""
    folder, state = Path(given["save_directory"]).resolve(), given.get("state_dict")
    _check(model, folder, given)
    writes = model.should_save_on_this_rank(given.get("is_main_process", True))
    keep = _keeper(model, folder) if writes else lambda value: None
    held = _gather(model, state, keep)
    with _shared_outcome(any(map(is_distributed, state.values() if state else model.parameters()))):
        if writes:
            names = _write(model, origin, Checkpoint(model, origin, held, keep), folder, given)
            if given.get("push_to_hub"):
                _upload(folder, names, given)


def _keeper(model: Any, folder: Path) -> Callable[[Any], Any]:
    """A model that is offloaded to disk may not fit in memory, so its tensors wait in files."""
    if "disk" not in getattr(model, "hf_device_map", {}).values():
        return lambda value: value
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    return functools.partial(_files.on_disk, folder=nearest)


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


def _gather(model: Any, state: Mapping[str, Tensor] | None, keep: Callable[[Any], Any]) -> Held:
    """Every tensor whole and on the CPU, without the second names of tied ones.

    Plain values are laid out as the model's own class has them, and quantized weights as Octile's
    layers do. Sharded tensors are gathered, so every rank must call it.

    Args:
        state: A state_dict to take in place of the model's own tensors.
        keep: Gives what to hold of each value.
    """
    if state and any(tensor.is_meta for tensor in state.values()):
        raise ArgumentError("state_dict has tensors on the meta device; leave it out")
    held: Held = {}
    own = model.state_dict(keep_vars=True)
    tied = {
        target
        for target, source in model.all_tied_weights_keys.items()
        if target in own and source in own and (own[target] is own[source] or own[target].is_meta)
    }
    for key, tensor in (state or own).items():
        if key in tied:
            continue
        name, _, part = key.rpartition(".")
        value = _whole(model, key, tensor)
        layer = model.get_submodule(name) if key in own else None
        if state and isinstance(layer, Experts) and f"{name}.gate_up_proj_scale_inv" in state:
            # Beside a quantized weight, a state has the bias in Octile's order.
            value = layer.arrangement.own_rows(part, value) if part.endswith("_bias") else value
        held[key] = keep(value)
    plain = {key: value for key, value in held.items() if isinstance(value, Tensor)}
    for stem, stored in find_stored(plain).items():
        if stem in own and isinstance(sharding.local(own[stem]), QuantizedWeight):
            for key in stored:
                del held[key]
            held[stem] = read(stored)
    return held


def _whole(model: Any, key: str, tensor: Any) -> Any:
    if tensor.is_meta:
        if not hasattr(model, "_hf_hook"):
            raise ArgumentError(f"{key} is on the meta device; load the model before saving it")
        tensor = load_offloaded_parameter(model, key).to(tensor.dtype)
    if is_distributed(tensor):
        is_quantized = isinstance(sharding.local(tensor), QuantizedWeight)
        tensor = sharding.gather(tensor) if is_quantized else tensor.full_tensor()
    if isinstance(tensor, QuantizedWeight):
        if weight := tensor.quantized():
            return weight.map(Tensor.cpu)
        tensor = tensor.dequantize()
    return unlinked(tensor).detach().cpu()


def _write(
    model: Any, origin: Origin, checkpoint: Checkpoint, folder: Path, given: dict[str, Any]
) -> list[str]:
    """Returns the names of the new files."""
    variant, files = given.get("variant"), dict(origin.files)
    modelopt = files.pop(_configs.MODELOPT_FILE, None)
    files, old = _files.companions_to_write(files, folder, variant)
    stale = _files.stale_files(folder, variant) | dict.fromkeys(old)
    config = None
    has_layers = any(isinstance(module, (Linear, Experts)) for module in model.modules())
    if origin.config or (has_layers and not _readers.takes_no_quantization(model)):
        config = _configs.with_unquantized(checkpoint.config, checkpoint.unquantized)
    with staged(folder, stale) as new:
        for name, content in files.items():
            (new / name).parent.mkdir(exist_ok=True)
            (new / name).write_bytes(content)
        if modelopt:
            described = _configs.with_unquantized(json.loads(modelopt), checkpoint.unquantized)
            (new / _configs.MODELOPT_FILE).write_text(json.dumps(described, indent=2))
            config = None if config == described else config  # it stood only in that file
        _files.write_extras(new, variant, checkpoint.extras, files)
        with (
            # With these, transformers would gather, fetch or supply tensors of its own.
            _replaced(model, hf_quantizer=None, hf_device_map=None),
            _replaced(model.config, distributed_config=None, transformers_weights=None),
            _replaced(model.config, quantization_config=config),
        ):
            options = _only(given, "max_shard_size", "variant") | {"save_original_format": False}
            type(model).save_pretrained(model, new, state_dict=checkpoint.tensors, **options)
        if any(path.name not in stale for path in folder.glob("*.safetensors")):
            _files.write_index(new)
        names = [str(path.relative_to(new)) for path in new.rglob("*")]
    if config:
        model.config.quantization_config = config
    return names


def _upload(folder: Path, names: list[str], given: dict[str, Any]) -> None:
    name, options = given.get("repo_id", folder.name), _only(given, "private", "token")
    huggingface_hub.upload_folder(
        repo_id=huggingface_hub.create_repo(name, exist_ok=True, **options).repo_id,
        folder_path=folder,
        allow_patterns=names,
        **_only(given, "commit_message", "create_pr", "token"),
    )


def _only(given: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: given[name] for name in names if name in given}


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
    failure: list[str | None] = [None]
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
