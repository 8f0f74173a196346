"""Makes a Shape from named values, as people and spreadsheets spell them."""

import difflib
import functools
import re
from collections.abc import Sequence

from octile_gen.shapes import MAX_SIZE, Shape, ShapeError
from octile_gen.shapes.user_files import excerpt

SIZES = ("m", "n", "k")
TIMES = re.compile(r"[xX\u00d7*]")

_OPTIONAL = {
    "granularity": "granularity",
    "layout": "layout",
    "groups": "groups",
    "num_groups": "groups",
}
# These count matrices in some tables, and in others are part of m already.
_MAYBE_GROUPS = re.compile(r"g|(n_|num_)?experts|batch(es|_size|_count)?")
_WHOLE_NUMBER = re.compile(
    r"""\+?(?P<digits>0 | [1-9][0-9]* | [1-9][0-9]{0,2} (?P<mark>[,.'\u2019_ ]) [0-9]{3}
                                        (?:(?P=mark)[0-9]{3})*)
        (?:(?!(?P=mark))[.,]0+)?""",
    re.VERBOSE,
)
_EXPONENT = re.compile(r"([1-9])[.,]([0-9]+)[eE]\+?([0-9]{1,2})")
_THOUSANDS_OR_DECIMALS = re.compile(r"\+?[0-9]{1,3}[.,]000")


def field_name(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", _plain(heading).lower())


def make_shape(headings: Sequence[str], values: Sequence[object]) -> Shape:
    """Values under other headings, such as a name or a note, are ignored."""
    given = {
        field: value
        for field, value in zip(fields_of(headings), values, strict=False)
        if field and value is not None and _plain(str(value))
    }
    if missing := [size for size in SIZES if size not in given]:
        raise ShapeError(f"{missing[0]} is missing; every shape needs m, n and k")
    m, n, k = (whole_number(size, given[size]) for size in SIZES)
    groups = whole_number("groups", given.get("groups", 1))
    layout = field_name(str(given.get("layout", "dense" if groups == 1 else "offsets")))
    granularity = _granularity(
        given.get("granularity", "1x1" if layout == "k_grouped" else "1x128")
    )
    return Shape(m, n, k, granularity, layout, groups)


def fields_of(headings: Sequence[str]) -> list[str | None]:
    """The field of Shape under each heading, if any."""
    fields: list[str | None] = []
    for heading in headings:
        field = _field_of(heading)
        if field and field in fields:
            raise ShapeError(f"{field} is named twice; remove one")
        fields.append(field)
    return fields


def whole_number(name: str, value: object) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = _plain(str(value)) if isinstance(value, (str, int)) else ""
    # Spreadsheets round what they show with an exponent, so it must spell out every digit.
    if (parts := _EXPONENT.fullmatch(text)) and len(parts[2]) >= (power := int(parts[3])):
        text = f"{parts[1]}{parts[2][:power]}.0" if not parts[2][power:].strip("0") else text
    if _THOUSANDS_OR_DECIMALS.fullmatch(text):
        raise ShapeError(
            f"{name} is {text!r}, which may mean {text[:-4]} or {text[:-4]}000; write plain digits"
        )
    if not (match := _WHOLE_NUMBER.fullmatch(text)):
        raise ShapeError(
            f"{name} is {excerpt(value)}; write a positive whole number in plain digits, "
            "such as 4096"
        )
    digits = re.sub("[^0-9]", "", match["digits"])
    if len(digits) > len(str(MAX_SIZE)):
        raise ShapeError(f"{name} is {excerpt(value)}; no size may be above {MAX_SIZE}")
    return int(digits)


@functools.lru_cache(maxsize=1024)
def _field_of(heading: str) -> str | None:
    name = field_name(heading)
    field = name if name in SIZES else _OPTIONAL.get(name)
    if not field and (close := difflib.get_close_matches(name, _OPTIONAL, 1, 0.8)):
        raise ShapeError(f"{excerpt(heading)} looks like {close[0]!r}; correct or rename it")
    if _MAYBE_GROUPS.fullmatch(name):
        raise ShapeError(
            f"{excerpt(heading)} may count groups of m rows each; "
            "name it 'groups' if so, or else 'note'"
        )
    return field


def _granularity(value: object) -> tuple[int, int]:
    parts = value if isinstance(value, list) else TIMES.split(str(value))
    if len(parts) != 2:
        raise ShapeError(f"granularity is {excerpt(value)}; write it as MxN, such as 1x128")
    return whole_number("granularity", parts[0]), whole_number("granularity", parts[1])


def _plain(text: str) -> str:
    """Without outer spaces and quotes, and with every kind of space made a plain one."""
    return " ".join(text.replace("\u200b", "").split()).strip("'\"\u201c\u201d ")
