"""What the generator, the library and the runtime know about a weight format."""

from dataclasses import dataclass
from typing import Literal

from octile_gen.catalog.codes import DTYPES


@dataclass(frozen=True)
class Format:
    """The library tells formats apart by `dtype` and `block_cols`, so no two share both.

    Attributes:
        name: Its spelling in flags, shapes files, rules and the names of instances.
        dtype: The type of its elements, a key of `DTYPES`.
        block_cols: The elements along K that share a scale.
        block_rows: The numbers of rows that may share a scale.
        scale_types: The types that its scales may have, the usual one first.
        k_multiple: K must be a multiple of this power of two.
        decodes: Whether a kernel decodes the elements in registers before it multiplies them. Such
            a format's name stands in place of a granularity in shapes files and rules.
        packing: What `octile_pack` does. "scales" keeps the data and reorders the scales, "fold"
            converts the weight to FP8, and "interleave" writes the decoder's own layout.
        header: The device header that defines `decoder`.
        decoder: The C++ type through which every kernel reads it.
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

    @property
    def element_bits(self) -> int:
        return DTYPES[self.dtype].bits

    @property
    def suffix(self) -> str:
        """Ends the names of the instances that run it."""
        return f"_{self.name}" if self.decodes else ""

    def data_bytes(self, elements: int) -> int:
        return elements * self.element_bits // 8
