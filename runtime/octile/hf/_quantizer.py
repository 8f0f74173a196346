"""Steps into transformers' loading, as a quantizer of its own."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from octile.errors import ArgumentError
from octile.hf import _configs, _files
from octile.hf._adopting import adopt
from octile.hf._choosing import kept_unquantized
from octile.hf._filling import Filler
from octile.hf._inventory import Inventory
from octile.hf._routers import fuse_routers
from octile.nn.conversion import configure
from octile.options import Options

_METHOD = "octile"  # only in memory: no file ever names it


@register_quantization_config(_METHOD)
@dataclasses.dataclass(kw_only=True)
class OctileConfig(QuantizationConfigMixin):
    """Carries `from_pretrained`'s arguments to the quantizer.

    Attributes:
        stored: The description of the quantization in the model's config, if it has one.
        keywords: Those of transformers' own that the quantizer needs too.
    """

    quant_method: Any = _METHOD
    stored: dict[str, Any] | None
    format: str | None
    skip: list[str]
    options: Options | None
    keywords: dict[str, Any]

    def get(self, name: str, default: Any = None) -> Any:
        """transformers takes it for a dictionary until it has chosen the quantizer."""
        return vars(self).get(name, default)


@register_quantizer(_METHOD)
class OctileQuantizer(HfQuantizer):
    quantization_config: Any

    def __init__(self, quantization_config: OctileConfig, **kwargs: Any) -> None:
        # transformers loads only plain tensors. For a quantized checkpoint it would cast fewer.
        super().__init__(quantization_config, pre_quantized=False)

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """It is called again once a map such as "auto" is worked out."""
        self._device_map = device_map

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self._filler.sizes.get(param_name, param.element_size())

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        asked, paths = self.quantization_config, kwargs["checkpoint_files"]
        keywords, folder = asked.keywords, Path(paths[0]).parent
        files, config = _files.read_companions(folder), asked.stored
        how = {"weights_only": keywords.get("weights_only", True), "disable_mmap": False}
        tensors = {key: t for path in paths for key, t in load_state_dict(path, **how).items()}
        if any(key.endswith(".qweight") for key in tensors):
            config = _configs.with_own_file(config, folder)
        if (path := folder / _configs.MODELOPT_FILE).exists():
            described = json.loads(content := path.read_bytes())
            if config is None or _configs.is_modelopt(config):
                files[path.name], config = content, config or described
        if config:
            _configs.check(config)
            if asked.format or asked.skip:
                raise ArgumentError(
                    f"format and skip are for unquantized checkpoints, but {model.name_or_path} "
                    "is quantized; leave them out"
                )
        inventory = Inventory(model, tensors, config, keywords.get("key_mapping"))
        self._filler = Filler(model, inventory)
        adopt(model, inventory.origin(config, files))
        extras = _files.read_extras(folder, keywords.get("variant"))
        if config or (extras and not asked.format and not asked.skip):
            self._filler.keep_formats(extras)
        else:
            self._filler.quantize(asked.format or "block", asked.skip + kept_unquantized(model))
        self._filler.reserve()
        self._config = config
        is_gptq = config and config.get("quant_method") == "gptq"
        self._gptq_version = inventory.gptq_version if is_gptq else None

        def finish_loading(report: Any) -> None:
            """transformers calls it between initializing missing weights and adding hooks."""
            del model._adjust_missing_and_unexpected_keys
            self._filler.fill(self._device_map, keywords.get("offload_folder"))
            fuse_routers(model)
            report.unexpected_keys = set(inventory.unexpected)
            model._adjust_missing_and_unexpected_keys(report)
            # `save_pretrained` undoes the conversions in this list.
            used = model._weight_conversions or []
            seen = [each.source_patterns for each in used]
            further = [each for each in inventory.converters if each.source_patterns not in seen]
            model._weight_conversions = used + further

        model._adjust_missing_and_unexpected_keys = finish_loading

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        """What is left is a model like any that `octile.nn.convert` made."""
        self._filler.finish()
        configure(model, options=self.quantization_config.options, gptq_version=self._gptq_version)
        model.is_quantized = False
        del model.hf_quantizer, model.quantization_method, model.config.quantization_config
        if self._config:
            model.config.quantization_config = self._config
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True
