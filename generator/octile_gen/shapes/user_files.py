"""Reads the small text and JSON files that users pass in, however they were saved."""

import json
import math
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from octile_gen.shapes import ShapeError

MAX_FILE_BYTES = 2**20
_WORKBOOK = b"PK\x03\x04"  # how .xlsx and .ods files start

# Each character of a shape takes a zero byte in the wide encodings, and in no other.
_NARROW, _WIDE = ["utf_8", "cp1252"], ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]


def read_text(path: Path) -> str:
    """The file's text, with plain line ends and without byte-order marks."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ShapeError(f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ShapeError(f"the file is larger than the limit of {MAX_FILE_BYTES} bytes")
    encodings = _WIDE if data.count(0) >= len("1x1x16") else _NARROW
    # A table is mostly digits and marks, which the default threshold would reject as noise.
    decoded = from_bytes(data, cp_isolation=encodings, threshold=math.inf).best()
    if decoded is None or data.startswith(_WORKBOOK) or "\0" in (text := str(decoded)):
        raise ShapeError("this is not a text file in a known encoding; save it as CSV in UTF-8")
    text = text.replace("\ufeff", "").rstrip("\x1a")  # DOS's end-of-file mark
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ShapeError(f"line {error.lineno}: not valid JSON: {error.msg}") from None
    except ShapeError:
        raise
    except (RecursionError, ValueError):
        raise ShapeError("the JSON is nested too deeply, or a number in it is too long") from None


def excerpt(value: object) -> str:
    """A value as a message shows it."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise ShapeError(f"an object has two values for {excerpt(key)}; remove one")
        values[key] = value
    return values
