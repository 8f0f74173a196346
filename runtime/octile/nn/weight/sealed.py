"""Keeps a loader from taking a weight's data without its other tensors.

`torch.distributed.checkpoint` fills the keys that a model has, skips all others, and converts any
type. So an unconverted model would take FP8 data for the values, and a layer without zero points
would take codes that need them. Nothing of Octile's runs in such a load unless the file names it.
"""

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from octile.errors import ArgumentError, UnsupportedError
from octile.nn._callers import arguments_of

_COPIES = {Tensor.clone, Tensor.contiguous, Tensor.cpu, Tensor.detach, Tensor.to}
_COPIES |= {Tensor.new_empty, Tensor.pin_memory}  # `async_save` stages a state with these
_MEMORY = {Tensor.data_ptr, Tensor.storage, Tensor.untyped_storage}


class Guarded(Tensor):
    """A tensor of a quantized weight in a state.

    Copies of its data in host memory are guarded too, since checkpoints are written from those.
    Others are plain: a compiled graph can't pass a subclass to Octile's operators.

    Attributes:
        tensor_count: For a weight's data, how many tensors the weight has in the state; else 0.
        on_write: Passes a write on to the layer, if that holds the tensor in another form.
    """

    tensor_count = 0
    on_write: Callable[[], None] | None = None

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function is Tensor.copy_ and len(args) > 1:
                return _copy(*args, **(kwargs or {}))
            if function in _MEMORY and args[0].tensor_count:
                _check_is_described()
            result = function(*args, **(kwargs or {}))
            first = args[0] if args else None
            if type(result) is not Tensor or not isinstance(first, Guarded):
                return result
            if type(first) is NeedsItsScales and result.dtype == first.dtype:
                return _marked(result, NeedsItsScales, first.tensor_count, first.on_write)
            if function in _COPIES and first.tensor_count and result.dtype == first.dtype:
                return _marked(result, Guarded, first.tensor_count) if result.is_cpu else result
            return result

    def unguarded(self) -> Tensor:
        """A plain tensor on the same memory."""
        return self.as_subclass(Tensor)

    def __get_tensor_shard__(self, index: object) -> Tensor:
        """What a distributed checkpoint writes and fills."""
        return _marked(self.unguarded().detach(), NeedsItsScales, self.tensor_count, self.on_write)

    @property
    def __create_write_items__(self) -> Any:
        """A distributed checkpoint looks for this while it plans, before it opens any file.

        A planner is not told the file format, so the writer has to be found among its callers.
        """
        is_fp8 = self.tensor_count and self.dtype == torch.float8_e4m3fn
        may_have_zero_points = self.tensor_count > 2 and self.dtype == torch.int32
        is_at_risk = is_fp8 or may_have_zero_points
        call = arguments_of("torch.distributed.checkpoint", "storage_writer") if is_at_risk else {}
        writer = call.get("storage_writer")
        if getattr(getattr(writer, "serialization_format", None), "name", "") == "SAFETENSORS":
            raise UnsupportedError(
                "torch.distributed.checkpoint could load this quantized weight from safetensors "
                "files without its scales or zero points, and with no error; use its own format, "
                "or the model's save_pretrained, or safetensors.torch.save_file"
            )
        raise AttributeError("__create_write_items__")  # the planner's own items will do

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.unguarded().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.unguarded())


class NeedsItsScales(Guarded):
    """A tensor as a distributed checkpoint writes and fills it. Its files name this class."""

    __reduce_ex__ = Tensor.__reduce_ex__

    def __getstate__(self) -> dict[str, int]:
        return {"tensor_count": self.tensor_count}


def _check_is_described() -> None:
    """transformers' own `save_pretrained` writes no config for the data, and loads it as values."""
    model = arguments_of("transformers.modeling_utils", "save_directory").get("self")
    if model is not None and not getattr(model, "hf_quantizer", None):
        raise UnsupportedError(
            "transformers' own save_pretrained would write quantized layers that no config "
            "describes; call octile.nn.convert on this whole model, with skip='*' to convert no "
            "more, and then the model's save_pretrained"
        )


def _copy(target: Tensor, source: Any, *args: Any, **kwargs: Any) -> Tensor:
    """A plain target of the data's own type is a stager's or a converter's, which take each key."""
    count = getattr(source, "tensor_count", 0)
    own_count = getattr(target, "tensor_count", count)
    if count and (target.dtype != source.dtype or own_count != count):
        raise ArgumentError(
            f"the checkpoint holds a quantized weight, as {source.dtype} data and {count - 1} "
            "more, such as its scales, and the model has no place for them all; call "
            "octile.nn.convert first, in the format that was saved, and load the whole state"
        )
    if type(target) is NeedsItsScales and target.dtype != source.dtype:
        are_scales = not own_count and target.is_floating_point() and source.is_floating_point()
        if not (are_scales and source.to(target.dtype).double().equal(source.double())):
            raise ArgumentError(
                f"the checkpoint has {source.dtype} where a quantized weight has {target.dtype}, "
                "which would change its values; load it with the model's load_state_dict"
            )
    target.copy_(source, *args, **kwargs)
    if type(target) is NeedsItsScales and target.on_write:
        target.on_write()
    if count and type(target) is Tensor and target.is_cpu and target.shape == source.shape:
        _marked(target, Guarded, count)  # as `FileSystemWriter` stages a state for `async_save`
    return target


def _marked(
    tensor: Any, kind: type[Guarded], tensor_count: int, on_write: Callable[[], None] | None = None
) -> Any:
    """Changes the tensor's class in place, since a stager keeps the object that it copied into."""
    tensor.__class__, tensor.tensor_count, tensor.on_write = kind, tensor_count, on_write
    return tensor


torch.serialization.add_safe_globals([NeedsItsScales])
# `async_save` may send the staged state to another process.
ForkingPickler.register(Guarded, lambda t: (_marked, (t.unguarded(), Guarded, t.tensor_count)))
