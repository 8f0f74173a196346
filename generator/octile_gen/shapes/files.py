"""Reads a file of shapes: a table, lines of MxNxK, or JSON."""

import csv
import re
from collections.abc import Iterator, Sized
from pathlib import Path
from typing import NamedTuple

from octile_gen.catalog.formats import FORMATS
from octile_gen.shapes import AnyShape, Shape, ShapeError, located, newest_feature
from octile_gen.shapes.fields import (
    SIZES,
    TIMES,
    field_name,
    fields_of,
    make_shape,
    names_gemm,
    names_layer,
)
from octile_gen.shapes.user_files import excerpt, parse_json, read_text

# Of JSON. 2 added expert layers and MX weights, 3 the fields for the tuner, and 4 INT4 and NVFP4.
FORMAT = 4
MAX_ENTRIES = 10_000
MAX_LINES = 100_000  # of a table, with its blank ones
MAX_COLUMNS = 16_384

# In order of precedence: where semicolons separate the cells, commas may be in the numbers.
_SEPARATORS = ("\t", ";", "|", ",", "x", " ")
_TIMES_BETWEEN_CELLS = re.compile(rf"(?!xperts){TIMES.pattern}", re.IGNORECASE)
_DECORATION = re.compile(r"""[\s,;|"':=+-]*|```\w*""")
_COMMENT = re.compile(r'[ "]*#(?!DIV/0|N/A|NAME|NULL|NUM|REF|VALUE|#*[,;|\t])')  # or a failed cell
_TOTAL = re.compile(r'[\s",;|]*(grand )?(totals?|sum)[:" ]*[,;|\t]', re.IGNORECASE)
_PRODUCT = re.compile(rf"[0-9][0-9, ]*(?:{TIMES.pattern} *[0-9][0-9, ]*){{2}}(?<![, ])")
_TRAILING_COMMENT = re.compile(r"\s#.*")
_NUMBERED = re.compile(r'[ "]*#[0-9]')
_THREE_SIZES = re.compile(
    rf"(?<![\w.-])(?:[mnk] ?[=:] ?)?[0-9]+k?"
    rf"(?:(?:[\s,;|]|{TIMES.pattern})+(?:[mnk] ?[=:] ?)?[0-9]+k?){{2}}\b",
    re.IGNORECASE,
)
_ORDER = re.compile(r"\b([mnk])[\s,;x\u00d7*]*([mnk])[\s,;x\u00d7*]*([mnk])\b", re.IGNORECASE)


class _Header(NamedTuple):
    separator: str
    headings: list[str]
    fields: list[str | None]  # under each heading
    last_field: int  # its column


def read_shape_file(path: Path) -> list[AnyShape]:
    """The file's shapes in their order, each once."""
    with located(str(path)):
        text = read_text(path)
        is_json = re.match(r'\s*(\{|\[\s*[\[\]{"0-9])', text) or path.suffix.lower() == ".json"
        shapes = list(dict.fromkeys(_from_json(text) if is_json else _from_lines(text)))
        if not shapes:
            raise ShapeError("no shapes found; write a header m,n,k and a row for each shape")
        return shapes


def _check_length(entries: Sized) -> None:
    if len(entries) > MAX_ENTRIES:
        raise ShapeError(f"it has {len(entries)} rows or entries; the limit is {MAX_ENTRIES}")


def _json_format(stated: object) -> int:
    for version in range(1, FORMAT + 1):
        if stated in (version, str(version)):
            return version
    raise ShapeError(f"format is {excerpt(stated)}; this version reads 1 to {FORMAT}")


def _check_version(shape: AnyShape, version: int) -> None:
    needed, feature = newest_feature(shape, FORMATS[shape.format].shapes_format)
    if needed < 3 and isinstance(shape, Shape) and (shape.group_sizes or shape.back_to_back):
        feature, needed = "tune_group_sizes or tune_timing", 3
    if version < needed:
        raise ShapeError(
            f'{feature} needs format {needed}; write {{"format": {needed}, "shapes": [...]}}'
        )


def _from_json(text: str) -> Iterator[AnyShape]:
    entries, version = parse_json(text), 1
    if isinstance(entries, dict):
        document = {field_name(key): value for key, value in entries.items()}
        version = _json_format(document.get("format", version))
        if version > 1 and "layers" in document:
            raise ShapeError('"layers" is no key of this format; list them under "shapes"')
        entries = document.get("shapes")
    if not isinstance(entries, list):
        raise ShapeError('expected a list of shapes, or an object with such a list under "shapes"')
    _check_length(entries)
    for number, entry in enumerate(entries, 1):
        with located(f"shape {number}"):
            sizes = TIMES.split(entry) if isinstance(entry, str) else entry
            if isinstance(entry, dict):
                shape = make_shape(fields_of(list(entry)), list(entry.values()))
                _check_version(shape, version)
                yield shape
            elif isinstance(sizes, list) and len(sizes) == len(SIZES):
                yield make_shape(SIZES, sizes)
            else:
                raise ShapeError(f'{excerpt(entry)} is not an object, [m, n, k] or "MxNxK"')


def _from_lines(text: str) -> Iterator[AnyShape]:
    if text.count("\n") > MAX_LINES:
        raise ShapeError(f"it has over {MAX_LINES} lines, which is the limit")
    records = [record for record in _records(text) if not _DECORATION.fullmatch(record[1])]
    _check_length(records)
    headers = {}
    for number, line in records:
        with located(f"line {number}"):
            if found := _as_header(line):
                headers[number] = found
    header, title, order, started = None, "", "", False
    for number, line in records:
        with located(f"line {number}"):
            if number in headers:
                header = headers[number]
            elif _TOTAL.match(line):
                continue
            elif _COMMENT.match(line):
                _check_comment(line, header)
                order = _stated_order(line) or order
            elif header:
                yield _table_row(_without_comment(line, header), header)
            elif _is_data(line, above_header=bool(headers)) or (started and not headers):
                yield _bare_row(_TRAILING_COMMENT.sub("", line), title, order)
                started = True
            else:
                title, order = line, _stated_order(line) or order


def _records(text: str) -> Iterator[tuple[int, str]]:
    """Each line with its number. A quoted cell, such as a note, may run over several lines."""
    cell = r'(?<![^\n,;|\t])"(?:[^"]|"")*"(?![^\n,;|\t])'
    number = 1
    for match in re.finditer(rf"((?:{cell}|[^\n])*)\n", text + "\n"):
        yield number, match[1].replace("\n", " ")
        number += match[0].count("\n")


def _cells(line: str, separator: str) -> list[str]:
    if separator == "x":
        return _TIMES_BETWEEN_CELLS.split(line.strip(',;"\t '))
    if separator == " ":
        line = " ".join(line.split())
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=separator != "\t"))
    except csv.Error:
        raise ShapeError(
            f"a cell is over the limit of {csv.field_size_limit()} characters"
        ) from None


def _as_header(line: str) -> _Header | None:
    """The header, if the line names a GEMM's sizes or a layer's. It may be written as a comment."""
    text = line.lstrip("# ") if _COMMENT.match(line) else line
    for separator in _SEPARATORS:
        headings = _cells(text, separator)
        if len(headings) > MAX_COLUMNS:
            raise ShapeError(f"it has {len(headings)} cells; the limit is {MAX_COLUMNS}")
        if names_gemm(headings) or names_layer(headings):
            fields = fields_of(headings)
            if None in fields and (separator == " " or text != line):
                return None  # it is prose
            last = max(column for column, field in enumerate(fields) if field)
            return _Header(separator, headings, fields, last)
    return None


def _stated_order(prose: str) -> str:
    """Such as "mkn", if a title or a comment lists the three sizes."""
    listed = ("".join(letters).lower() for letters in _ORDER.findall(prose))
    return next((order for order in listed if set(order) == set(SIZES)), "")


def _check_comment(line: str, header: _Header | None) -> None:
    if not header or not _NUMBERED.match(line) or header.fields[0]:
        return
    if len(_cells(line, header.separator)) > len(SIZES):
        raise ShapeError(
            "this may be a comment or a numbered row; put a space after the # or remove it"
        )


def _without_comment(line: str, header: _Header) -> str:
    """A # starts a comment only after the last field, since a name before that may hold one."""
    row = _TRAILING_COMMENT.sub("", line)
    cells = _cells(row, header.separator)
    is_whole = len(cells) > header.last_field or len(cells) == len(_cells(line, header.separator))
    return row if is_whole or _PRODUCT.fullmatch(row.strip()) else line


def _table_row(line: str, header: _Header) -> AnyShape:
    if header.separator != "x" and _PRODUCT.fullmatch(line.strip(',;"\t ')):
        order = tuple(field for field in header.fields if field in SIZES)
        if order not in ((), SIZES):
            raise ShapeError("this may be MxNxK or follow the header's order; write it as a row")
        return make_shape(SIZES, _cells(line, "x"))
    cells = _cells(line, header.separator)
    if any(cell.strip() for cell in cells[len(header.headings) :]):
        raise ShapeError(
            f"there are {len(cells)} cells under {len(header.headings)} headings; "
            "write numbers in plain digits, and quote text that holds the separator"
        )
    return make_shape(header.fields, cells)


def _bare_row(line: str, title: str, order: str) -> AnyShape:
    """Without a header, a line is m, n and k in that order."""
    product = _PRODUCT.fullmatch(line.strip(',;"\t '))
    separator = "x" if product else next((s for s in _SEPARATORS if s in line.strip()), " ")
    cells = [cell for cell in _cells(line, separator) if cell.strip()]
    if len(cells) != len(SIZES):
        raise ShapeError(
            f"{excerpt(line)} is not three sizes; write MxNxK, or name the columns in a header "
            "that has m, n and k, or tokens, experts, top_k, hidden and inner"
        )
    if not product and sum(bool(cell.strip()) for cell in _cells(title, separator)) == len(SIZES):
        raise ShapeError(f"the header {excerpt(title)} must name the columns m, n and k")
    if order not in ("", "".join(SIZES)):
        raise ShapeError(
            f"this may be MxNxK or follow the order {order.upper()} that is named above; "
            f"write the order as a header on a line of its own, such as {','.join(order)}"
        )
    return make_shape(SIZES, cells)


def _is_data(line: str, above_header: bool) -> bool:
    """Whether a line ahead of the first shape is meant as one, rather than as a title."""
    line = _TRAILING_COMMENT.sub("", line)
    cells = [cell for cell in re.split(rf"""[\s,;|"]|{TIMES.pattern}""", line) if cell]
    numbers = sum(cell.isdecimal() for cell in cells)
    if above_header:
        return numbers == len(cells) >= 3
    return 2 * numbers > len(cells) or bool(_THREE_SIZES.search(line))
