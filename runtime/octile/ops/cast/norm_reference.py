"""The RMS norm and its cast in plain PyTorch. It sums in the kernel's order, for the same bits."""

from torch import Tensor
from torch.nn import functional

from octile._native.memory import may_overlap
from octile.errors import ArgumentError
from octile.ops.cast import spec as cast_spec
from octile.ops.cast.reference import quantize
from octile.scaled import Operand, Scaled

_RUN, _CHUNK = 16, 16384  # as in cast/norm_params.hpp


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    scaling: str | None = None,
    out: Operand | None = None,
) -> Scaled:
    """See `octile.rms_norm_quantize`."""
    spec = cast_spec.rms_norm_quantize(x, out, weight, eps, residual, scaling)
    result = Scaled(*(spec.allocate() if out is None else out))
    if x.is_meta or not x.numel():
        return result
    written = {"out's data": result.data, "out's scale": result.scale}
    if residual is not None:
        written = {"residual": residual} | written
    _check_apart({"x": x, "weight": weight}, written)
    values = x.detach().float()
    if residual is not None:
        values = residual.detach().copy_(residual.detach().float() + values).float()
    mean_square = _sum_of_squares(values) * (1 / x.shape[-1])
    factor = (mean_square + eps).sqrt().reciprocal()
    return quantize(values * factor * weight.detach().float(), scaling=scaling, out=result)


def _sum_of_squares(values: Tensor) -> Tensor:
    """Neighbours are summed in pairs. The runs of later chunks are added to those of the first."""
    length = values.shape[-1]
    chunk = min(max(1 << (length - 1).bit_length(), _RUN), _CHUNK)
    squares = functional.pad(values * values, (0, -length % chunk))
    sums, *others = _sum_pairwise(squares.unflatten(-1, (-1, chunk // _RUN, _RUN))).unbind(-2)
    return _sum_pairwise(sum(others, sums))[..., None]


def _sum_pairwise(values: Tensor) -> Tensor:
    while values.shape[-1] > 1:
        values = values[..., ::2] + values[..., 1::2]
    return values[..., 0]


def _check_apart(read: dict[str, Tensor], written: dict[str, Tensor]) -> None:
    earlier = dict(read)
    for name, tensor in written.items():
        for other_name, other in earlier.items():
            if may_overlap(tensor, other):
                raise ArgumentError(
                    f"{name} overlaps {other_name} in memory; pass separate buffers"
                )
        earlier[name] = tensor
