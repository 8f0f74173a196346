"""Reads the small text and JSON files that users pass in, however they were saved."""

import codecs
import json
from pathlib import Path
from typing import Any

from octile_gen.shapes import ShapeError

MAX_FILE_BYTES = 2**20

_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    """The file's text, with plain line ends and without byte-order marks."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ShapeError(f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ShapeError(f"the file is larger than the limit of {MAX_FILE_BYTES} bytes")
    try:
        text = data.decode(_encoding(data))
    except UnicodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise ShapeError("this is not a text file; save a spreadsheet as CSV")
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


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if data[:4:2] == b"\0\0":
        return "utf-16-be"
    return "utf-16-le" if data[1:4:2] == b"\0\0" else "utf-8"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise ShapeError(f"an object has two values for {excerpt(key)}; remove one")
        values[key] = value
    return values
