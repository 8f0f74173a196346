"""The weight formats: what the generator, the library and the runtime know about each."""

from dataclasses import dataclass
from typing import Literal

from octile_gen.catalog.codes import DTYPES, FLOAT_DTYPES

WHOLE_ROW = -1  # as a group's size


@dataclass(frozen=True)
class Format:
    """The library tells formats apart by `dtype` and group size, so no two share both.

    Attributes:
        name: Its spelling in flags, shapes files, rules and the names of instances.
        dtype: The type of its elements, a key of `DTYPES`.
        block_cols: The elements along K that share a scale: a group.
        block_rows: The numbers of rows that may share a scale.
        scale_types: The types that its scales may have, the usual one first.
        k_multiple: K must be a multiple of this power of two.
        decodes: Whether a kernel decodes the elements in registers before it multiplies them. Such
            a format's name stands in place of a granularity in shapes files and rules.
        packing: What `octile_pack` does. "scales" keeps the data and reorders the scales, "fold"
            converts the weight to FP8, and "interleave" writes the decoder's own layout.
        header: The device header that defines `decoder`.
        decoder: The C++ type through which every kernel reads it.
        other_groups: The sizes that a group may have besides `block_cols`.
        third_tensor: The field of `octile_operand` that it has beside `data` and `scale`, if any.
        needs_packing: Whether it runs only packed, and on 16-bit input. Other formats also run as
            they are published, and multiply FP8 operands.
        rules_format, shapes_format: The first version of rules files, and of shapes in JSON, that
            may name it.
    """

    name: str
    dtype: str
    block_cols: int
    block_rows: tuple[int, ...]
    scale_types: tuple[str, ...]
    k_multiple: int
    decodes: bool
    packing: Literal["scales", "fold", "interleave"]
    header: str
    decoder: str
    other_groups: tuple[int, ...] = ()
    third_tensor: Literal["zero_point", "global_scale"] | None = None
    needs_packing: bool = False
    rules_format: int = 2
    shapes_format: int = 2

    @property
    def groups(self) -> tuple[int, ...]:
        return (self.block_cols, *self.other_groups)

    @property
    def decoders(self) -> tuple[str, str]:
        """What decodes it for uncast input: without zero points, and with them."""
        if self.third_tensor != "zero_point":
            return self.decoder, self.decoder
        return f"{self.decoder}<false>", f"{self.decoder}<true>"

    @property
    def layer_multiple(self) -> int:
        """An expert layer's hidden and inner sizes are multiples of this."""
        return self.block_cols if self.decodes and not self.needs_packing else 16

    def usual_group(self, k: int) -> int:
        """The first of `groups` that suits this K, or else `block_cols`."""
        return next((each for each in self.groups if k % each == 0), self.block_cols)

    @property
    def runs_uncast(self) -> bool:
        """Whether, once packed, it multiplies 16-bit input in the streaming and mixed kernels."""
        return self.packing == "interleave"

    @property
    def element_bits(self) -> int:
        return DTYPES[self.dtype].bits

    @property
    def suffix(self) -> str:
        """Ends the names of the instances that run it."""
        return f"_{self.name}" if self.decodes else ""

    def data_bytes(self, elements: int) -> int:
        return elements * self.element_bits // 8


# FP8, which the tensor cores read as it is. A stride of 0 gives one scale a row or a tensor.
FP8 = Format(
    name="fp8",
    dtype="float8_e4m3fn",
    block_cols=128,
    block_rows=(1, 128),
    scale_types=("float32", "bfloat16", "float16", "float8_e8m0fnu"),
    k_multiple=16,
    decodes=False,
    packing="scales",
    header="octile/formats/fp8.cuh",
    decoder="formats::Fp8",
    rules_format=1,
    shapes_format=1,
)
# MXFP8: FP8 elements, with a power-of-two scale for each 32.
MXFP8 = Format(
    name="mxfp8",
    dtype="float8_e4m3fn",
    block_cols=32,
    block_rows=(1, 32),
    scale_types=("float8_e8m0fnu",),
    k_multiple=16,
    decodes=True,
    packing="fold",
    header="octile/formats/mxfp8.cuh",
    decoder="formats::Mxfp8",
)
# MXFP4: e2m1 elements, two to a byte, with a power-of-two scale for each 32.
MXFP4 = Format(
    name="mxfp4",
    dtype="float4_e2m1fn_x2",
    block_cols=32,
    block_rows=(1, 32),
    scale_types=("float8_e8m0fnu",),
    k_multiple=32,
    decodes=True,
    packing="interleave",
    header="octile/formats/mxfp4.cuh",
    decoder="formats::Mxfp4",
)
# INT4: unsigned codes, with a scale of any sign and perhaps a zero point for each group.
INT4 = Format(
    name="int4",
    dtype="uint4",
    block_cols=128,
    block_rows=(1,),
    scale_types=FLOAT_DTYPES,
    k_multiple=8,
    decodes=True,
    packing="interleave",
    header="octile/formats/int4.cuh",
    decoder="formats::Int4",
    other_groups=(64, 32, WHOLE_ROW),
    third_tensor="zero_point",
    needs_packing=True,
    rules_format=3,
    shapes_format=4,
)
# NVFP4: e2m1 elements, with an e4m3 scale for each 16 and a float for each row or tensor.
NVFP4 = Format(
    name="nvfp4",
    dtype="float4_e2m1fn_x2",
    block_cols=16,
    block_rows=(1,),
    scale_types=("float8_e4m3fn",),
    k_multiple=16,
    decodes=True,
    packing="interleave",
    header="octile/formats/nvfp4.cuh",
    decoder="formats::Nvfp4",
    third_tensor="global_scale",
    needs_packing=True,
    rules_format=3,
    shapes_format=4,
)

# The library expects the default, FP8, first.
FORMATS = {each.name: each for each in (FP8, MXFP8, MXFP4, INT4, NVFP4)}
DECODED_FORMATS = tuple(name for name, format in FORMATS.items() if format.decodes)
UNCAST_FORMATS = tuple(name for name, format in FORMATS.items() if format.runs_uncast)
