"""A tensor that reports each write to it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from octile.errors import UnsupportedError
from octile.nn.weight.sealed import Guarded


class Linked(Guarded):
    """A tensor of a quantized weight in a state. It has memory, as any tensor does.

    Its views are linked too. Nothing else that comes from it is.
    """

    plain: Tensor

    @staticmethod
    def of(tensor: Tensor, on_write: Callable[[], None] | None, tensor_count: int = 0) -> Tensor:
        with torch.inference_mode(tensor.is_inference()):
            linked = Tensor._make_subclass(Linked, tensor)
        linked.plain, linked.on_write, linked.tensor_count = tensor, on_write, tensor_count
        return linked

    def unguarded(self) -> Tensor:
        return self.plain

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        written = written_arguments(operator, args, kwargs or {}, cls)
        first = args[0] if args else None
        args, kwargs = tree_map_only(cls, unlinked, (args, kwargs or {}))
        result = finished(operator, operator(*args, **kwargs))
        for each in written:
            if each.on_write:
                each.on_write()

        def relink(tensor: Tensor) -> Tensor:
            if operator.is_view and isinstance(first, cls):
                is_view = torch._C._is_alias_of(tensor, first.plain)  # type: ignore[attr-defined]
                return cls.of(tensor, first.on_write, first.tensor_count) if is_view else tensor
            return next((each for each in written if each.plain is tensor), tensor)

        return tree_map_only(Tensor, relink, result)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.plain.numpy(force=force)
        array.flags.writeable = False  # no write to it could be reported
        return array

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, source: Tensor) -> None:
        raise UnsupportedError("a quantized weight's tensor can't be replaced; use its copy_()")

    def tolist(self) -> Any:
        return self.plain.tolist()


def unlinked(tensor: Tensor) -> Tensor:
    return tensor.unguarded() if isinstance(tensor, Guarded) else tensor


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any], kind: type) -> list[Any]:
    """The tensors of this kind that the operator writes to."""
    schema = operator._schema
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    written = [
        given.get(each.name)
        for each in schema.arguments
        if each.alias_info and each.alias_info.is_write
    ]
    if _is_collective(operator):  # their schemas don't say so
        written.append(args[0])
    return [each for each in tree_leaves(written) if isinstance(each, kind)]


def finished(operator: Any, result: Any) -> Any:
    """The operator's result, once it has written: a collective does that in the background."""
    handle = tree_leaves(result)[-1] if _is_collective(operator) else None
    work = None if handle is None else torch.distributed.Work.unbox(handle)
    if work is not None:  # NCCL gives none for a collective that runs on the current stream
        work.wait()
    return result


def _is_collective(operator: Any) -> bool:
    return bool(operator.namespace == "c10d" and operator._schema.name.endswith("_"))
