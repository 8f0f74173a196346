"""Which of Octile's formats each of vLLM's quantization methods holds."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm.model_executor.layers.quantization.utils.quant_utils import kNvfp4Static

from octile.scaled import WHOLE


class Format(NamedTuple):
    name: str
    group: int  # the columns that share a scale

    @property
    def is_4_bit(self) -> bool:
        return self.name in ("mxfp4", "nvfp4", "int4")

    @property
    def k_multiple(self) -> int:
        """Of a matrix's columns. Only block FP8 may end in a partial group."""
        return 16 if self == BLOCK_FP8 or self.group == WHOLE else self.group


BLOCK_FP8 = Format("block", 128)
FP8 = Format("fp8", WHOLE)  # with a scale for each channel or tensor
MXFP8, MXFP4, NVFP4 = Format("mxfp8", 32), Format("mxfp4", 32), Format("nvfp4", 16)


def fp8_format(rows: int, columns: int) -> Format | str:
    """For a scale for each rows x columns. vLLM too writes -1 for a whole side."""
    if WHOLE in (rows, columns):
        return FP8
    if rows == columns == BLOCK_FP8.group:
        return BLOCK_FP8
    return f"they have a scale for each {rows}x{columns} block, and Octile's blocks are 128x128"


def _fp8_experts(method: Any) -> Format | str:
    return fp8_format(*method.weight_block_size) if method.weight_block_size else FP8


def _integers(bits: int, group: int, has_zero_points: bool) -> Format | str:
    if bits != 4:
        return f"they are {bits}-bit integers"
    if group not in (32, 64, 128, WHOLE):
        return f"they have a scale for each {group} columns, and Octile's groups are 32, 64 or 128"
    if group == 32 and has_zero_points:
        return "Octile would take 3% more memory for their zero points, in groups of 32"
    return Format("int4", group)


def _awq(method: Any) -> Format | str:
    config = method.quant_config
    if not config.zero_point:
        return "they are AWQ without zero points"
    return _integers(config.weight_bits, config.group_size, True)


def _gptq(method: Any) -> Format | str:
    """vLLM itself refuses GPTQ that is asymmetric or reorders its groups."""
    return _integers(method.quant_config.weight_bits, method.quant_config.group_size, False)


def _compressed_integers(method: Any) -> Format | str:
    return _integers(method.num_bits, method.group_size, not method.symmetric)


def _split_groups(method: Any) -> Format | str:
    """vLLM loads AWQ and GPTQ experts in smaller groups where their sizes would split one."""
    config, moe = method.quant_config, method.moe
    group = math.gcd(config.group_size, moe.intermediate_size_per_partition, moe.hidden_dim)
    return _integers(config.weight_bits, group, config.has_zp)


_W4A8 = "vLLM's kernel for INT4 with FP8 inputs is faster on many rows"
# Methods are matched by name, since a subclass may lay its weights out in another way. Each entry
# is a format or the reason to leave the layer, or a function of the method that gives either.
_Entry = Format | str | Callable[[Any], Format | str | None]
_METHODS: dict[str, _Entry] = {
    # Linear layers. Those in FP8 and MX formats come through vLLM's lists of kernels instead.
    "AutoAWQLinearMethod": _awq,
    "AutoAWQMarlinLinearMethod": _awq,
    "AutoGPTQLinearMethod": _gptq,
    "CompressedTensorsWNA16": _compressed_integers,
    "CompressedTensorsW4A4Fp4": NVFP4,
    "ModelOptLinearMethod": lambda method: NVFP4 if method.spec.weight == kNvfp4Static else None,
    "CompressedTensorsW4A8Fp8": _W4A8,
    # Experts
    "CompressedTensorsW4A8Fp8MoEMethod": _W4A8,
    "AutoAWQMoEMethod": _awq,
    "AutoGPTQMoEMethod": _gptq,
    "MoeWNA16Method": _split_groups,
    "CompressedTensorsWNA16MoEMethod": _compressed_integers,
    "CompressedTensorsW4A4Nvfp4MoEMethod": NVFP4,
    "ModelOptNvFp4FusedMoE": NVFP4,
    "Mxfp4MoEMethod": MXFP4,
    "GptOssMxfp4MoEMethod": MXFP4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": MXFP4,
    "CompressedTensorsW4A8Mxfp4MoEMethod": MXFP4,
    "Mxfp4OnlineMoEMethod": MXFP4,
    "CompressedTensorsW8A8Mxfp8MoEMethod": MXFP8,
    "ModelOptMxFp8FusedMoE": MXFP8,
    "Mxfp8OnlineMoEMethod": MXFP8,
    "Fp8MoEMethod": _fp8_experts,
    "CompressedTensorsW8A8Fp8MoEMethod": _fp8_experts,
    "ModelOptFp8MoEMethod": FP8,
    "Fp8PerBlockOnlineMoEMethod": BLOCK_FP8,
    "Fp8PerTensorOnlineMoEMethod": FP8,
    "Fp8PtpcOnlineMoEMethod": FP8,
}


def format_of(method: Any) -> Format | str | None:
    """The method's format, or why Octile lacks it, or None if the method is unknown."""
    entry = _METHODS.get(type(method).__name__)
    return entry(method) if callable(entry) else entry
