"""FP8, which the tensor cores read as it is. A stride of 0 gives one scale a row or a tensor."""

from octile_gen.catalog.codes import SCALE_TYPES
from octile_gen.catalog.formats.record import Format

FORMAT = Format(
    name="fp8",
    dtype="float8_e4m3fn",
    block_cols=128,
    block_rows=(1, 128),
    scale_types=SCALE_TYPES,
    k_multiple=16,
    decodes=False,
    packing="scales",
    header="octile/formats/fp8.cuh",
    decoder="formats::Fp8",
)
