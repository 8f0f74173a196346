"""What every format has in common. A format is a class, and a quantized matrix is its instance."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from octile.errors import ArgumentError
from octile.scaled import E8M0, FLOAT_DTYPES, FP4, WHOLE, Block, check_tensor, scale_shape
from octile_gen.catalog.formats import Format

if TYPE_CHECKING:
    from typing_extensions import Self

BYTES = (torch.uint8, torch.int8)
HELD_AS_BYTES = (FP4, E8M0)  # PyTorch has few operations on these, and files store them as bytes
CLASSES: dict[str, type[Quantized]] = {}  # by their own names, which operators take as arguments

# Writes a weight into the empty tensors of its packed form, and returns the largest relative
# change of a row. It is either the library's kernel or the format's own `convert_into`.
Convert = Callable[["Quantized", "Quantized"], Tensor]


@dataclasses.dataclass(eq=False, repr=False)
class Quantized:
    """Values `[..., R, C]` as `data`, one `scale` for each block, and any further tensors.

    A format with further tensors is a dataclass that adds them as fields. They are passed on by
    position, so only the last ones may be absent. All methods are plain PyTorch, for any device.

    Attributes:
        name: What `format=` calls it.
        record: The generator's record, which gives the types and what the library is told.
        dtypes: The types that each tensor may have, in the order of the fields. A weight's data has
            the first. The record gives the defaults for `data` and `scale`.
        blocks: The blocks that may share a scale. A new weight gets the first.
        cast_blocks, scalings: What `octile.quantize` can make, with the default scaling first.
        for_inputs: Whether a GEMM's `a` may be in this format too.
        is_packed: Whether the class is a layout from `pack`, which may change between releases.
        checkpoint_suffixes: What follows a weight's name in a checkpoint, for each tensor.
        compressed_tensors: The `format` in a config of compressed-tensors, if that describes it.
    """

    data: Tensor
    scale: Tensor

    name: ClassVar[str]
    record: ClassVar[Format]
    bits: ClassVar[int]
    k_multiple: ClassVar[int]
    layer_k_multiple: ClassVar[int]  # expert layers and checkpoints have no partial MX blocks
    dtypes: ClassVar[dict[str, tuple[torch.dtype, ...]]] = {}
    blocks: ClassVar[tuple[Block, ...]]
    cast_blocks: ClassVar[tuple[Block, ...]] = ()
    scalings: ClassVar[tuple[str, ...]] = ()
    for_inputs: ClassVar[bool] = False
    is_packed: ClassVar[bool] = False
    checkpoint_suffixes: ClassVar[tuple[str, ...]] = ("", "_scale")
    compressed_tensors: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        CLASSES[cls.__name__] = cls
        if record := vars(cls).get("record"):
            cls.bits, cls.k_multiple = record.element_bits, record.k_multiple
            cls.layer_k_multiple = record.layer_multiple
            scale_types = tuple(getattr(torch, name) for name in record.scale_types)
            cls.dtypes = {
                "data": (getattr(torch, record.dtype),),
                "scale": scale_types,
            } | cls.dtypes

    # The tensors

    def tensors(self) -> dict[str, Tensor]:
        """By name, without the optional ones that are absent."""
        return {
            name: getattr(self, name) for name in self.dtypes if getattr(self, name) is not None
        }

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.tensors().values())

    def __repr__(self) -> str:
        parts = (
            f"{name}={each.dtype} {tuple(each.shape)}" for name, each in self.tensors().items()
        )
        return f"{type(self).__name__}({', '.join(parts)})"

    def as_bytes(self) -> tuple[Tensor, ...]:
        """The tensors as files and layers hold them: FP4 and E8M0 are viewed as uint8."""
        return tuple(t.view(torch.uint8) if t.dtype in HELD_AS_BYTES else t for t in self)

    @classmethod
    def from_bytes(cls, *tensors: Tensor) -> Self:
        """The inverse of `as_bytes`. It checks nothing."""

        def typed(tensor: Tensor, dtypes: Sequence[torch.dtype]) -> Tensor:
            held = [dtype for dtype in dtypes if dtype in HELD_AS_BYTES]
            return tensor.view(held[0]) if held and tensor.dtype in BYTES else tensor

        return cls(*map(typed, tensors, cls.dtypes.values()))

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """With `function` applied to each tensor, which it sees as uint8 if that has one byte."""
        tensors = (
            function(t.view(torch.uint8)).view(t.dtype) if t.element_size() == 1 else function(t)
            for t in self
        )
        return type(self)(*tensors).with_block(self.block)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> Self:
        """On another device."""
        place = torch.device(device)  # a dtype is refused here
        return self.map(lambda tensor: tensor.to(place, non_blocking=non_blocking))

    def matrices(self) -> list[Self]:
        """Views of each of its matrices."""
        weight, places = self.with_scale_grid(), itertools.product(*map(range, self.shape[:-2]))
        return [weight.map(itemgetter(place)) for place in places]

    def grids(self) -> list[Tensor]:
        """The tensors with a value for each block: the scales, and any zero points."""
        return [each for name, each in self.tensors().items() if name in ("scale", "zero_point")]

    def replace(self, **tensors: Any) -> Self:
        return dataclasses.replace(self, **tensors).with_block(self.block)

    # Shapes

    @functools.cached_property
    def block(self) -> Block:
        """The first that fits. Several fit only where they mean the same, as for a single row."""
        for block in self.blocks:
            if self.fits(block):
                return block
        raise ArgumentError(f"the shapes of {self!r} fit none of its blocks, {self.blocks}")

    def with_block(self, block: Block) -> Self:
        """Settles `block` on a new instance, and returns that instance."""
        self.block = block
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values."""
        return self._value_shape(self.block)

    @classmethod
    def values_per_item(cls) -> int:
        """How many values one item of `data` holds. They are neighbours in a block."""
        return 8 * cls.dtypes["data"][0].itemsize // cls.bits

    @classmethod
    def columns_of(cls, data: Tensor) -> int:
        """K, where the blocks lie along the rows."""
        return data.shape[-1] * cls.values_per_item()

    @classmethod
    def data_shape(cls, shape: Sequence[int], block: Block) -> tuple[int, ...]:
        """Of the data that holds values of `shape`."""
        (*leading, rows, columns), n = shape, cls.values_per_item()
        return (*leading, rows // n, columns) if block[1] == 1 else (*leading, rows, columns // n)

    def _value_shape(self, block: Block) -> tuple[int, ...]:
        if self.bits == 8:
            return tuple(self.data.shape)
        *leading, rows, columns = self.data.shape
        if block[1] == 1:
            return (*leading, rows * self.values_per_item(), columns)
        return (*leading, rows, self.columns_of(self.data))

    def fits(self, block: Block) -> bool:
        """Whether the tensors' shapes agree under this block."""
        return tuple(self.scale.shape) == scale_shape(self._value_shape(block), block)

    def check_rest(self, name: str) -> None:
        """Raises unless the further tensors suit the data and the scale, which fit."""

    def wanted_scale(self, block: Block) -> str:
        """The shape that `fits` asks for, in the words of an error message."""
        only = " in E8M0" if self.dtypes["scale"] == (E8M0,) else ""
        meaning = f"{block[0]}x{block[1]} blocks"
        if WHOLE in block:
            meaning = "one scale a row" if block[0] == 1 else "one scale a column"
        return f"{scale_shape(self._value_shape(block), block)} for {meaning}{only}"

    def with_scale_grid(self) -> Self:
        """The same weight, with its scales viewed as `[..., row blocks, column blocks]`."""
        return self

    def kernel_scale(self) -> tuple[Tensor, int]:
        """The view whose strides the library is told, and octile_format's `scale_block_stride`."""
        return self.scale, 0

    # Values

    @classmethod
    def zeros(cls, shape: Sequence[int], device: torch.device | str | None = None) -> Self:
        """A weight of zeros, whose scales are 1."""
        block, dtype = cls.blocks[0], cls.dtypes["data"][0]
        *leading, columns = cls.data_shape(shape, block)
        data = torch.zeros(*leading, columns * dtype.itemsize, dtype=torch.uint8, device=device)
        scale = torch.ones(scale_shape(shape, block), dtype=torch.float32, device=device)
        return cls(data.view(dtype), scale.to(cls.dtypes["scale"][0])).with_block(block)

    @classmethod
    def quantize(cls, values: Tensor) -> Self:
        """A weight in the class's first block and type."""
        return cls.cast(values, cls.blocks[0], cls.dtypes["data"][0], None)

    @classmethod
    def cast(cls, values: Tensor, block: Block, dtype: torch.dtype, scaling: str | None) -> Self:
        """The reference of `octile.quantize`."""
        raise NotImplementedError

    def elements(self, dtype: torch.dtype) -> Tensor:
        """A new tensor of the values before scaling, for blocks that lie along the rows."""
        # On the CPU, a table of all 256 bytes is several times faster than a conversion.
        table = self._byte_values().to(dtype)
        return table.index_select(0, self.data.view(torch.uint8).int().flatten()).view(self.shape)

    def _byte_values(self) -> Tensor:
        """`[256, values in a byte]`."""
        codes = torch.arange(256, device=self.data.device).to(torch.uint8)
        return codes.view(self.data.dtype)[:, None]

    def values(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The elements times their scales, computed in `dtype`. In float64 that is exact."""
        if self.block[1] == 1:
            return self.map(lambda t: t.mT).with_block(self.block[::-1]).values(dtype).mT
        (height, width), (rows, columns) = self.block, self.shape[-2:]
        values, scale = self.elements(dtype), self.with_scale_grid().scale.detach().to(dtype)
        scale = scale.repeat_interleave(max(height, 1), -2)[..., :rows, :]
        if width == WHOLE:
            return values.mul_(scale)
        whole = columns // width
        values[..., : whole * width].unflatten(-1, (whole, width)).mul_(scale[..., :whole, None])
        if columns % width:
            values[..., whole * width :] *= scale[..., whole:]
        return values

    # Packing

    def pack(
        self, convert: Convert, room: float, may_synchronize: bool, like: Quantized | None
    ) -> Quantized:
        """The form that runs fastest, or itself if that needs over `room` bytes beside the data.

        Where the values could decide the form, `like` decides it instead, if it is given.
        """
        return self

    def convert_into(self, packed: Any) -> Tensor:
        """The reference of the `Convert` that its `pack` calls."""
        raise NotImplementedError

    def unpack(self) -> Quantized:
        """The same values in a layout that may be stored."""
        return self

    def residue(self, packed: Quantized) -> tuple[Tensor, ...] | None:
        """What `restore` needs besides `packed`; or None if that would take much memory."""
        return ()

    @classmethod
    def restore(cls, packed: Quantized, residue: Sequence[Tensor]) -> Quantized:
        """The weight that was packed, bit for bit, though its scales may stay widened."""
        return packed.unpack()


def check_values(values: Tensor, kind: type[Quantized]) -> None:
    """Raises unless `kind` can quantize them."""
    check_tensor("values", values, (*FLOAT_DTYPES, torch.float64))
    if values.dim() < 2 or not values.numel() or values.shape[-1] % kind.k_multiple:
        raise ArgumentError(
            f"values has shape {tuple(values.shape)}, but must be [..., N, K], not empty, with K a "
            f"multiple of {kind.k_multiple}"
        )


def for_each_matrix(
    function: Callable[[Tensor], Sequence[Tensor]], stack: Tensor
) -> Sequence[Tensor]:
    """The stacked results of `function` on each matrix. One at a time bounds the memory."""
    if stack.dim() == 2:
        return function(stack)
    leading, outputs = stack.shape[:-2], list[Tensor]()
    for place in itertools.product(*map(range, leading)):
        parts = function(stack[place])
        outputs = outputs or [part.new_empty((*leading, *part.shape)) for part in parts]
        for output, part in zip(outputs, parts, strict=True):
            output[place] = part
    if not outputs:  # there are no matrices
        parts = function(stack.new_zeros(stack.shape[-2:]))
        outputs = [part.new_empty((*leading, *part.shape)) for part in parts]
    return outputs
