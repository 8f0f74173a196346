"""The names and types under which checkpoints store a linear layer, and their checks."""

from collections.abc import Mapping

import torch
from torch import Tensor

from octile.errors import OctileError
from octile.scaled import E8M0, FLOAT_DTYPES, FP4, Block, Scaled, as_scaled, infer_block

BLOCK = (128, 128)
WEIGHT_NAMES = ("weight", "weight_packed")
SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale")  # all of them multiply
INPUT_SCALE_NAMES = ("input_scale", "activation_scale")
_FP4_STORAGE = (FP4, torch.uint8, torch.int8)
_SCALE_STORAGE = (*FLOAT_DTYPES, E8M0, torch.uint8)
BLOCKS = (BLOCK, (1, 128), (1, 32), (32, 32), (1, -1), (-1, -1))


def as_operand(weight: Tensor, scale: Tensor) -> Scaled:
    """Bytes stand for FP4 in a weight and for E8M0 in a scale; a vector has one for each row."""
    return Scaled(
        weight.view(FP4) if weight.dtype in _FP4_STORAGE else weight,
        _as_grid(scale.view(E8M0) if scale.dtype == torch.uint8 else scale),
    )


def block_of(weight: Tensor, scale: Tensor) -> Block:
    operand = as_scaled("the weight", as_operand(weight, scale))
    return infer_block(
        "the weight", operand, ((1, 32),) if weight.dtype in _FP4_STORAGE else BLOCKS
    )


def faults(state: Mapping[str, Tensor], rows: int, k: int) -> list[str]:
    """Why a layer's own tensors, or those of them in one shard, can't be loaded.

    Each message starts with the name of a tensor.
    """
    weights = [name for name in WEIGHT_NAMES if name in state]
    scales = [name for name in SCALE_NAMES if name in state]
    found = [
        f"{' and '.join(names)} are both given; keep one"
        for names in (weights, scales)
        if len(names) > 1
    ]
    found += filter(None, (_weight_fault(name, state[name], rows, k) for name in weights))
    if (bias := state.get("bias")) is not None and (
        bias.dtype not in FLOAT_DTYPES or bias.shape != (rows,)
    ):
        found.append(f"bias is {spell(bias)}, but this layer needs {rows} floats")
    if scales and not found:
        # Whatever scales suit FP4 suit FP8 too.
        stand_in = torch.empty(rows, k, dtype=torch.float8_e4m3fn, device="meta")
        weight = state[weights[0]] if weights else stand_in
        found += filter(None, [_scale_fault(scales[0], state[scales[0]], weight)])
    return found


def faults_of_shards(state: Mapping[str, Tensor], held: Mapping[str, Tensor | None]) -> list[str]:
    """A sharded layer can't take on another format, and PyTorch would convert the tensors."""
    return [
        f"{name} is {spell(tensor)}, but the sharded layer holds "
        f"{'no such tensor' if own is None else spell(own)}; load the checkpoint before sharding"
        for name, tensor in state.items()
        if (own := held.get(name)) is None
        or tensor.shape != own.shape
        or (tensor.dtype != own.dtype and not {tensor.dtype, own.dtype} <= {*FLOAT_DTYPES})
    ]


def _weight_fault(name: str, weight: Tensor, rows: int, k: int) -> str | None:
    if weight.dtype in FLOAT_DTYPES:
        return (
            f"{name} is {weight.dtype}, but the layer holds a quantized weight; "
            "load an unquantized checkpoint before octile.nn.convert, or skip this layer"
        )
    is_fp8 = weight.dtype == torch.float8_e4m3fn and weight.shape == (rows, k)
    is_fp4 = weight.dtype in _FP4_STORAGE and weight.shape == (rows, k // 2) and k % 32 == 0
    if is_fp8 or is_fp4:
        return None
    as_fp4 = f", or bytes of FP4 pairs of shape {(rows, k // 2)}" if k % 32 == 0 else ""
    return f"{name} is {spell(weight)}, but this layer needs e4m3 of shape {(rows, k)}{as_fp4}"


def _scale_fault(name: str, scale: Tensor, weight: Tensor) -> str | None:
    if scale.dtype not in _SCALE_STORAGE:
        remedy = "; NVFP4 is not supported" if scale.dtype == torch.float8_e4m3fn else ""
        return f"{name} is {scale.dtype}, but must hold floats or E8M0 bytes{remedy}"
    if scale.dim() > 2:
        return (
            f"{name} is {spell(scale)}, but a checkpoint's has two dimensions at most; "
            "if this is a packed weight, load the checkpoint that it came from"
        )
    try:
        block_of(*(torch.empty(t.shape, dtype=t.dtype, device="meta") for t in (weight, scale)))
    except OctileError as error:
        return f"{name} is {spell(scale)}, which fits no format: {error}"
    return None


def _as_grid(scale: Tensor) -> Tensor:
    return scale.reshape(-1, 1) if scale.dim() < 2 else scale


def spell(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)}"
