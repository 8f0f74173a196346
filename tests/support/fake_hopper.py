"""Makes this process's vLLM choose kernels as on an H100, without a GPU or compiled extensions.

Layers and models can then be built, and loaded on the CPU. Only Octile's kernels can be called.
"""

import os
import sys
import types
from unittest import mock

import torch


def scaled_fp8_quant(x, scale=None, use_per_token_if_dynamic=False):
    """Stands in for the kernel with which vLLM quantizes weights."""
    scale = x.float().abs().amax(-1, keepdim=True) / 448 if scale is None else scale
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def per_token_group_quant_fp8(x, group, **_):
    """Stands in for the kernel with which vLLM quantizes tokens before an exchange."""
    data, scale = scaled_fp8_quant(x.unflatten(-1, (-1, group)))
    return data.flatten(-2), scale[..., 0]


def install():
    """Call it before anything else imports vLLM's layers."""
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    for name in ("_C_stable_libtorch", "vllm_flash_attn", "vllm_flash_attn.flash_attn_interface"):
        sys.modules[f"vllm.{name}"] = mock.MagicMock()
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    def constant(value):
        return classmethod(lambda *_, **__: value)

    class Hopper(NonNvmlCudaPlatform):
        device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"
        import_kernels = constant(None)
        get_device_capability = constant(DeviceCapability(9, 0))
        get_device_name = constant("NVIDIA H100 80GB HBM3")
        get_device_total_memory = constant(80 << 30)
        num_compute_units = constant(132)
        device_count = constant(8)
        is_pin_memory_available = constant(False)
        get_vit_attn_backend = constant(AttentionBackendEnum.TORCH_SDPA)

        @classmethod
        def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
            mla = "FLASHMLA_SPARSE" if attn_selector_config.use_sparse else "TRITON_MLA"
            backend = AttentionBackendEnum[mla if attn_selector_config.use_mla else "TRITON_ATTN"]
            return (selected_backend or backend).get_path()

    vllm.platforms.current_platform = Hopper()
    import vllm._custom_ops  # it must not yet find the operators that it would add fakes to
    import vllm.triton_utils

    torch.ops._C = mock.MagicMock()
    if not vllm.triton_utils.HAS_TRITON:
        vllm.triton_utils.triton.Config = lambda kwargs, **rest: types.SimpleNamespace(
            kwargs=kwargs, **rest
        )
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.utils import deep_gemm

    vllm._custom_ops.scaled_fp8_quant = scaled_fp8_quant
    fp8_utils.per_token_group_quant_fp8 = per_token_group_quant_fp8
    from vllm.model_executor.layers.quantization.utils import mxfp8_utils

    torch.library.impl("vllm::mxfp8_quantize", "cpu", mxfp8_utils._mxfp8_e4m3_quantize_torch)
    torch.accelerator.empty_cache = lambda: None
    torch.accelerator.max_memory_allocated = lambda: 0
    deep_gemm.has_deep_gemm = lambda: True
    deep_gemm._lazy_init = lambda: None
    fp8_utils.transform_sf_into_required_layout = lambda sf, **_: sf  # as DeepGEMM on Hopper
