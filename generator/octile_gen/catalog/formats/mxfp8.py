"""MXFP8: FP8 elements, with a power-of-two scale for each 32."""

from octile_gen.catalog.formats.record import Format

FORMAT = Format(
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
