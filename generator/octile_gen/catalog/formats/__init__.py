"""The weight formats. Each is a module that defines FORMAT."""

from octile_gen.catalog.formats import fp8, mxfp4, mxfp8
from octile_gen.catalog.formats.record import Format

FP8 = fp8.FORMAT  # the default, which the library expects first
FORMATS: dict[str, Format] = {each.FORMAT.name: each.FORMAT for each in (fp8, mxfp8, mxfp4)}
DECODED_FORMATS = tuple(name for name, format in FORMATS.items() if format.decodes)
