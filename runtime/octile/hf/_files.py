"""The files of a checkpoint besides its weights and its config."""

import contextlib
import hashlib
import json
import math
import os
import re
import tempfile
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.dynamic_module_utils import get_relative_import_files

from octile.errors import UnsupportedError
from octile.hf._configs import MODELOPT_FILE, OWN_FILES

_T = TypeVar("_T")
_OLD_TOKEN_FILES = ("special_tokens_map.json", "added_tokens.json")
_TEMPLATES = "additional_chat_templates"
_TOKENIZER = (
    *("tokenizer*.json", "tokenizer.model*", "*.model", "*.tiktoken", "tekken.json"),
    *("vocab.*", "merges.txt", "chat_template.*", f"{_TEMPLATES}/*", *_OLD_TOKEN_FILES),
)
_CODE = ("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py")
_COMPANIONS = (*_TOKENIZER, *_CODE, "*processor_config.json", "LICENSE*", "NOTICE*")
_EXTRAS_VERSION = 2  # the first had no INT4 or NVFP4
_LAYER = re.compile(r"\bmtp(?=[._])|(?:(?<=^model\.)|(?<=language_model\.))layers\.(\d+)\.")


def fetch_companions(repository: str, where: Mapping[str, Any]) -> None:
    """Downloads them to where the hub's cache holds the weights. transformers fetches none."""
    names = ("cache_dir", "revision", "token", "local_files_only")
    patterns = [*_COMPANIONS, MODELOPT_FILE, *OWN_FILES, "octile*.extras"]
    # Offline, the cache serves what it has. transformers reports a repository that it can't reach.
    with contextlib.suppress(OSError):
        huggingface_hub.snapshot_download(
            repository,
            allow_patterns=[os.path.join(where.get("subfolder") or "", p) for p in patterns],
            **{name: where[name] for name in names if name in where},
        )


def read_companions(folder: Path) -> dict[str, bytes]:
    """The files of the tokenizer and the processors, the model's own code, and its licence."""
    paths = {path for pattern in _COMPANIONS for path in folder.glob(pattern)}
    for path in [path for path in paths if path.suffix == ".py"]:
        with contextlib.suppress(FileNotFoundError):
            paths.update(map(Path, get_relative_import_files(path)))
    names = {
        p: f"{_TEMPLATES}/{p.name}" if p.parent == folder / _TEMPLATES else p.name for p in paths
    }
    files = {name: path.read_bytes() for path, name in names.items() if path.is_file()}
    # The old files then say nothing, but would outrank a tokenizer that is saved over them.
    if b'"added_tokens_decoder"' in files.get("tokenizer_config.json", b""):
        return {name: content for name, content in files.items() if name not in _OLD_TOKEN_FILES}
    return files


def companions_to_write(
    files: Mapping[str, bytes], folder: Path, variant: str | None
) -> tuple[dict[str, bytes], set[str]]:
    """Which of `files` go into `folder`, and which files there are stale.

    Only a file that an earlier save copied there, and that is unchanged since, is ever replaced.
    """
    present = {name: _digest(content) for name, content in read_companions(folder).items()}
    copied = json.loads(_extras_metadata(folder / _extras_name(variant)).get("copied", "{}"))
    kept = {name for name, digest in present.items() if copied.get(name) != digest}
    if not files or any(name.startswith(("tokenizer", _TEMPLATES)) for name in kept):
        kept = {*present, *(n for n in files if any(fnmatch(n, p) for p in _TOKENIZER))}
    stale = {Path(name).parts[0] for name in present.keys() - kept}
    return {name: files[name] for name in files.keys() - kept}, stale


def write_extras(
    folder: Path, variant: str | None, tensors: dict[str, Tensor], copied: Mapping[str, bytes]
) -> None:
    """Octile's own file, in safetensors' format under a name that other loaders pass over.

    It holds the quantized form of the layers that are saved dequantized, and notes which
    companions were copied.
    """
    digests = {name: _digest(content) for name, content in sorted(copied.items())}
    metadata = {"version": str(_EXTRAS_VERSION), "copied": json.dumps(digests)}
    if tensors or copied:
        save_file(tensors, folder / _extras_name(variant), metadata)


def read_extras(folder: Path, variant: str | None) -> dict[str, Tensor]:
    path = folder / _extras_name(variant)
    if int(version := _extras_metadata(path).get("version", 0)) > _EXTRAS_VERSION:
        raise UnsupportedError(f"{path} has version {version}; upgrade Octile to load it")
    return load_file(path) if path.exists() else {}


def _extras_name(variant: str | None) -> str:
    return f"octile.{variant}.extras" if variant else "octile.extras"


def _extras_metadata(path: Path) -> dict[str, str]:
    return safe_open(path, "pt").metadata() if path.exists() else {}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def stale_files(folder: Path, variant: str | None) -> dict[str, str | None]:
    """What a loader could take in place of a new checkpoint, or on top of it.

    The old checkpoint's files are to be deleted. Those of something else get a new name.
    """
    stem = f"model.{variant}" if variant else "model"
    index = folder / f"model.safetensors.index{f'.{variant}' if variant else ''}.json"
    old = {index.name, _extras_name(variant), MODELOPT_FILE}
    if index.exists():
        with contextlib.suppress(ValueError, KeyError):  # an index that was left half written
            old.update(json.loads(index.read_bytes())["weight_map"].values())
    stale: dict[str, str | None] = {}
    for name in (path.name for path in folder.glob("*")):
        if name in ("adapter_config.json", *OWN_FILES) or fnmatch(
            name, "consolidated*.safetensors"
        ):
            stale[name] = f"{name}.old"
        elif name in old or re.fullmatch(rf"{re.escape(stem)}(-\d+-of-\d+)?\.safetensors", name):
            stale[name] = None
    return stale


def on_disk(value: _T, folder: str | os.PathLike[str] | None) -> _T:
    """A copy whose tensors map a nameless file, which takes no memory that can't be reclaimed."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        torch.save(value, file.name)
        mapped: _T = torch.load(file.name, mmap=True, weights_only=False)
    return mapped


def write_index(folder: Path) -> None:
    """For a single file. Without an index, vLLM loads every safetensors file beside it too."""
    if (single := folder / "model.safetensors").exists():
        weight_map = dict.fromkeys(safe_open(single, "pt").keys(), single.name)
        index = json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2)
        (folder / "model.safetensors.index.json").write_text(index)


def local_folder(model: Any) -> Path | None:
    """The one that transformers loaded the model from, which may be in the hub's cache."""
    name = str(model.name_or_path)
    if name and os.path.isfile(path := os.path.join(name, "config.json")):
        return Path(path).parent
    with contextlib.suppress(ValueError):  # it is no repository's name
        commit = getattr(model.config, "_commit_hash", None)
        cached = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=commit)
        return Path(cached).parent if isinstance(cached, str) else None
    return None


def read_mtp_layers(model: Any, folder: Path) -> dict[str, Tensor]:
    """transformers leaves them in the files. Some are numbered on from the decoder's layers."""
    config = json.loads((folder / "config.json").read_bytes())
    count = (config.get("text_config") or config).get("num_hidden_layers") or math.inf
    own = {match[0] for name, _ in model.named_modules() if (match := _LAYER.search(f"{name}."))}

    def is_mtp(key: str) -> bool:
        match = _LAYER.search(key)
        return bool(match and match[0] not in own and (not match[1] or int(match[1]) >= count))

    index, names = folder / "model.safetensors.index.json", {"model.safetensors"}
    if index.exists() and not (folder / "model.safetensors").exists():
        names = {n for k, n in json.loads(index.read_bytes())["weight_map"].items() if is_mtp(k)}
    files = [load_file(folder / name) for name in names if (folder / name).exists()]
    return {key: tensor for file in files for key, tensor in file.items() if is_mtp(key)}
