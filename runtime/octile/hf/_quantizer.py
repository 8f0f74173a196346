"""Steps into transformers' loading before and after the weights, as a quantizer of its own."""

from typing import Any

from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from octile.errors import UnsupportedError
from octile.hf._pretrained import QuantizedWeights

_METHOD = "octile"  # only in memory: no file ever names it


@register_quantization_config(_METHOD)
class OctileConfig(QuantizationConfigMixin):
    def __init__(self, stored: dict[str, Any], key_mapping: dict[str, str] | None) -> None:
        vars(self).update(quant_method=_METHOD, stored=stored, key_mapping=key_mapping)

    def get(self, name: str, default: Any = None) -> Any:
        """transformers takes it for a dictionary until it has chosen the quantizer."""
        return vars(self).get(name, default)


@register_quantizer(_METHOD)
class OctileQuantizer(HfQuantizer):
    quantization_config: Any
    _weights: QuantizedWeights | None

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise UnsupportedError(
                "device_map offloads a part of the model to disk, but Octile's layers stay in "
                "memory; give it more devices, or raise max_memory"
            )

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        files, config = kwargs["checkpoint_files"] or (), self.quantization_config
        if not files or not all(str(path).endswith(".safetensors") for path in files):
            raise UnsupportedError("Octile reads quantized checkpoints only from safetensors files")
        self._weights = QuantizedWeights(files, config.stored)
        self._weights.reserve(model, config.key_mapping)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        assert self._weights is not None
        self._weights.fill(model)
        # What is left is a model like any that `octile.nn.convert` made.
        self._weights, model.is_quantized = None, False
        del model.hf_quantizer, model.quantization_method
        model.config.quantization_config = self.quantization_config.stored
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True
