"""Runs a router: by the kernels where they take the sizes, and else by the reference."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from octile._native import abi
from octile._native.launch import Launch, increment_versions, repeat
from octile.ops.gemm.operands import LEADING_AND_ROWS, aligned_rows, set_strides
from octile.ops.router import reference
from octile.ops.router.call import Inputs, Settings, allocate, check_call, check_residual

_ROW_MULTIPLE = 8  # columns, so that a row of 16-bit values ends on 16 bytes
_MATRICES = ("x", "router", "residual", "normed")


def run(inputs: Inputs, settings: Settings) -> Sequence[Tensor]:
    if not (isinstance(inputs.x, Tensor) and inputs.x.is_cuda):
        return reference.run(inputs, settings)
    key = _key(inputs, settings)
    results = repeat(key, [each for each in inputs if each is not None])
    if results is None:
        check_call(inputs, settings)
        if inputs.x.shape[-1] % _ROW_MULTIPLE or not inputs.x.numel():
            return reference.run(inputs, settings)
        check_residual(inputs)
        results = _launch(inputs, settings, key)
    if inputs.residual is not None:
        increment_versions((inputs.residual,))
    return results


def _key(inputs: Inputs, settings: Settings) -> Hashable:
    return "router", inputs.x.numel(), settings, *[each is None for each in inputs]


def _launch(inputs: Inputs, settings: Settings, key: Hashable) -> Sequence[Tensor]:
    given = {name: _readable(name, each) for name, each in inputs.given().items()}
    results = repeat(key, [*given.values()])  # the copies may be laid out like earlier ones
    if results is None:
        allocated = allocate(inputs, settings)
        fields = ("normed", "expert_ids", "weights")[-len(allocated) :]
        outputs = dict(zip(fields, allocated, strict=True))
        args = router_args(given | outputs, settings)
        select, shared = abi.library().octile_select_with_shared_experts, settings.shared_experts
        results = Launch(
            lambda filled: select(filled, shared),
            args,
            given,
            outputs,
            allocates=True,
            workspace_bytes=lambda stream: ask_plan(abi.on_stream(args, stream))["workspace_bytes"],
        ).first(key)
    if inputs.residual is not None and given["residual"] is not inputs.residual:
        inputs.residual.detach().copy_(given["residual"])
    return results


def _readable(name: str, tensor: Tensor) -> Tensor:
    """The tensor, or a copy if the library can't address it as it lies."""
    return aligned_rows(tensor) if name in (*_MATRICES, "norm_weight") else tensor.contiguous()


def router_args(tensors: dict[str, Tensor], settings: Settings) -> Any:
    """The library's struct for readable tensors, which are named by their fields."""
    experts, hidden = tensors["router"].shape
    args = abi.SelectExpertsArgs(tensors["x"].numel() // hidden, settings.top_k, experts, hidden)
    for name, tensor in tensors.items():
        setattr(args, name, tensor.data_ptr())
        if name in _MATRICES:
            set_strides(args, tensor, **{f"{name}_row_stride": LEADING_AND_ROWS})
        if hasattr(args, f"{name}_dtype"):
            setattr(args, f"{name}_dtype", abi.dtype_code(tensor.dtype))
    args.scoring, args.kernel = (
        abi.SCORING_CODES[settings.scoring],
        abi.encode_name(settings.kernel),
    )
    args.groups, args.top_groups = settings.groups or 0, settings.top_groups or 0
    args.renormalize, args.batch_invariant = settings.renormalize, settings.batch_invariant
    args.scale, args.eps = settings.scale, settings.eps
    return args


def ask_plan(args: Any) -> dict[str, Any]:
    return abi.ask("octile_select_experts_plan", args, abi.Plan)
