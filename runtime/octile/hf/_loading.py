"""`from_pretrained`, for a checkpoint that is quantized or not."""

import copy
import os
from collections.abc import Iterable
from typing import Any

import octile
from octile.errors import ArgumentError, LibraryError
from octile.hf import _configs
from octile.hf._choosing import kept_unquantized
from octile.options import Options, check_options

# Both the config's loader and the model's need these.
_WHERE = (
    "cache_dir",
    "code_revision",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)
_FOR_QUANTIZER = ("key_mapping", "offload_folder", "variant", "weights_only")


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    model_class: Any = None,
    format: str | None = None,
    skip: Iterable[str] = (),
    options: Options | None = None,
    **kwargs: Any,
) -> Any:
    """transformers' `from_pretrained`, with the model's linear layers and experts on Octile.

    A checkpoint in FP8, MXFP8, MXFP4, INT4 or NVFP4 keeps its own weights, and the layers that it
    left unquantized stay so. An unquantized one is quantized as it loads.

    Args:
        model_class: Such as `AutoModelForCausalLM`. By default, the one that the config names.
        format, skip: For an unquantized checkpoint, as in `octile.nn.convert`. Heads are always
            skipped, and so are towers for images or sound.
        options: For the calls of all the layers, such as `cast_input`.
        kwargs: transformers' own, such as `device_map`, `distributed_config` and `dtype`.
    """
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise LibraryError("octile.hf needs transformers: pip install 'octile[hf]'") from error
    from octile.hf._files import fetch_companions
    from octile.hf._quantizer import OctileConfig

    check_options(options)
    if "quantization_config" in kwargs:
        raise ArgumentError("quantization_config would choose other layers; pass format instead")
    where = {name: kwargs.pop(name) for name in _WHERE if name in kwargs}
    types = {name: kwargs.pop(name) for name in ("dtype", "torch_dtype") if name in kwargs}
    config = kwargs.pop("config", None) or name_or_path
    if isinstance(config, (str, os.PathLike)):
        config, kwargs = transformers.AutoConfig.from_pretrained(
            config, return_unused_kwargs=True, **where, **kwargs
        )
    config = copy.deepcopy(config)
    stored = _configs.take_quantization(config)
    if stored:
        _configs.check(stored)  # before a download
    patterns = [skip] if isinstance(skip, str) else list(skip or ())
    named = getattr(transformers, (config.architectures or [""])[0], None)
    model_class = model_class or named or transformers.AutoModelForCausalLM
    kwargs |= where | types
    if kwargs.get("gguf_file") or name_or_path is None:  # only transformers can read those weights
        if stored:
            raise ArgumentError("Octile reads quantized weights only from files; pass their folder")
        loaded = model_class.from_pretrained(name_or_path, config=config, **kwargs)
        model = loaded[0] if kwargs.get("output_loading_info") else loaded
        patterns += kept_unquantized(model)
        octile.nn.convert(model, patterns, format=format or "block", options=options)
        return loaded
    if not os.path.exists(name_or_path):
        fetch_companions(os.fspath(name_or_path), where)
    keywords = {name: kwargs[name] for name in _FOR_QUANTIZER if name in kwargs}
    config.quantization_config = OctileConfig(
        stored=stored, format=format, skip=patterns, options=options, keywords=keywords
    )
    return model_class.from_pretrained(name_or_path, config=config, **kwargs)
