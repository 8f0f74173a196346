"""Loads a folder with real vLLM's model classes and loader, on the CPU, as one of several ranks.

Only the kernels and the process groups are stand-ins: nothing is multiplied or sent.
"""

import contextlib
import importlib.util
import os
import re
import sys
from unittest import mock

import torch

os.environ["VLLM_TARGET_DEVICE"] = "cpu"

from vllm import config as configs
from vllm.distributed import parallel_state
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq, modelopt  # noqa: F401
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.model_loader import default_loader, utils
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype

_FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_NEED_TORCHVISION = ("qwen2_vl.image_processing_qwen2_vl", "qwen3_vl.video_processing_qwen3_vl")
_CHOICE_OF_KERNEL = re.compile(
    r"init_\w+_linear_kernel|choose_mp_linear_kernel|select_\w*(fp8|fp4|wna16)_moe_backend"
)


def _stand_ins(rank, ranks):
    """The arguments of `mock.patch.object`."""
    yield registry, "_run_in_subprocess", lambda inspect: inspect()
    yield compressed_tensors.CompressedTensorsConfig, "_check_scheme_supported", mock.Mock()
    for name in ("_WORLD", "_TP", "_ETP", "_EP", "_PP", "_DP", "_DCP", "_PCP"):
        own, size = (rank, ranks) if name in ("_WORLD", "_TP", "_ETP", "_EP") else (0, 1)
        group = mock.Mock(
            rank_in_group=own, world_size=size, **{"device_group.size.return_value": size}
        )
        yield parallel_state, name, group
    yield auto_gptq, "verify_marlin_supported", mock.Mock()
    for path, module in list(sys.modules.items()):
        if path.startswith("vllm.model_executor."):
            for name in filter(_CHOICE_OF_KERNEL.fullmatch, list(vars(module))):
                kernel = mock.MagicMock(__name__="stand-in")
                chosen = kernel if "linear" in name else (mock.Mock(), kernel)
                yield module, name, mock.Mock(return_value=chosen)


def load(folder, rank=0, ranks=1):
    with contextlib.ExitStack() as stack:
        if not importlib.util.find_spec("torchvision"):  # Qwen3.5's module imports code for images
            for name in _NEED_TORCHVISION:
                sys.modules.setdefault(f"transformers.models.{name}", mock.MagicMock())
        for arguments in _stand_ins(rank, ranks):
            stack.enter_context(mock.patch.object(*arguments))
        settings = configs.ModelConfig(
            str(folder),
            skip_tokenizer_init=True,
            max_model_len=64,
            enforce_eager=True,
            language_model_only=True,
        )
        parallel = configs.ParallelConfig(
            tensor_parallel_size=ranks, distributed_executor_backend="mp"
        )
        config = configs.VllmConfig(model_config=settings, parallel_config=parallel)
        stack.enter_context(configs.set_current_vllm_config(config))
        stack.enter_context(set_default_torch_dtype(torch.bfloat16))
        model = utils.initialize_model(config)
        for parameter in model.parameters():  # so that a tensor that is never loaded shows
            parameter.data.zero_()
        default_loader.DefaultModelLoader(config.load_config).load_weights(model, settings)
        return model


def values_of(model):
    """Each parameter's values as vLLM's kernels read them, and the names of the quantized ones."""
    values, quantized = {}, set()
    for prefix, layer in model.named_modules():
        own = dict(layer.named_parameters(recurse=False))
        for name, parameter in own.items():
            if re.search("scale|zero|_shape|g_idx", name):
                continue
            stem, value = (
                name.removesuffix("_packed").replace("qweight", "weight"),
                parameter.detach(),
            )
            scale = own.get(f"{stem}_scale_inv", own.get(f"{stem}_scale"))
            if value.dtype == torch.int32:
                value = _int4_values(own, name, stem)
            elif value.element_size() == 1 and scale.dtype == torch.float8_e4m3fn:
                value = _fp4(value) * _spread(scale, 2 * value.shape[-1]) * _global_scale(own, stem)
            elif value.element_size() == 1:
                value = _dequantized(layer, value, scale.detach())
            if value.dtype != parameter.dtype:
                quantized.add(f"{prefix}.{stem}")
            values[f"{prefix}.{stem}"] = value.bfloat16()
    return values, quantized


def _codes(words, nibbles=range(8)):
    return (words[..., None] >> 4 * torch.tensor(nibbles) & 15).flatten(-2)


def _fp4(data):
    return _FP4_VALUES[_codes(data, range(2))]


def _spread(grid, columns):
    return grid.detach().float().repeat_interleave(columns // grid.shape[-1], -1)


def _int4_values(own, name, stem):
    own = {key: each.data for key, each in own.items()}
    data, zeros = own[name], None
    if name != "qweight":
        codes, scale = _codes(data), own[f"{stem}_scale"]
        if f"{stem}_zero_point" in own:
            zeros = _codes(own[f"{stem}_zero_point"].mT).mT
    elif data.shape[1] == own["scales"].shape[1]:  # vLLM runs only symmetric GPTQ
        codes, scale = _codes(data.T), own["scales"].T
    else:
        codes, zeros = (_codes(each, (0, 4, 1, 5, 2, 6, 3, 7)).T for each in (data, own["qzeros"]))
        scale = own["scales"].T
    columns = codes.shape[-1]
    return (codes - (8 if zeros is None else _spread(zeros, columns))) * _spread(scale, columns)


def _global_scale(own, stem):
    """Of a joined weight, vLLM keeps the largest, and of experts the gate's."""
    divides = f"{stem}_global_scale" in own
    given = own[f"{stem}_global_scale" if divides else f"{stem}_scale_2"].data
    kept = given.max() if stem == "weight" else given.view(len(given), -1)[:, :1, None]
    return 1 / kept if divides else kept


def _dequantized(layer, data, scale):
    if data.dtype == torch.uint8:
        data = _fp4(data)
    rows, columns = data.shape[-2:]
    block = getattr(layer.quant_method, "moe_block_shape", None) or getattr(
        layer, "weight_block_size", None
    )
    if scale.dtype == torch.uint8:
        scale, block = 2.0 ** (scale.float() - 127), (1, 32)
    elif block and data.dim() == 2:
        assert columns % block[1] == 0, "on Hopper, vLLM casts only whole blocks of the input"
    if block:
        scale = scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    else:
        assert scale.numel() * columns == data.numel(), "vLLM would round to one scale for all rows"
        scale = scale.view(*data.shape[:-1], 1)
    return data.float() * scale[..., :rows, :columns]
