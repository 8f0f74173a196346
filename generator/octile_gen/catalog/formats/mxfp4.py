"""MXFP4: e2m1 elements, two to a byte, with a power-of-two scale for each 32."""

from octile_gen.catalog.formats.record import Format

FORMAT = Format(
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
