"""Makes a Shape or an ExpertLayer from named values, as people and spreadsheets spell them."""

import difflib
import functools
import re
from collections.abc import Mapping, Sequence

from octile_gen.catalog.codes import MOE_CHUNK_TOKENS, Pair
from octile_gen.catalog.formats import DECODED_FORMATS, FORMATS
from octile_gen.shapes import MAX_SIZE, AnyShape, ExpertLayer, Shape, ShapeError
from octile_gen.shapes.user_files import excerpt

SIZES = ("m", "n", "k")
LAYER_SIZES = ("tokens", "experts", "top_k", "hidden", "inner")
_TUNING = ("tune_group_sizes", "tune_timing")
TIMES = re.compile(r"[xX\u00d7*]")

_OPTIONAL = {
    "granularity": "granularity",
    "layout": "layout",
    "groups": "groups",
    "num_groups": "groups",
}
_LAYER_FIELDS = {size: size for size in LAYER_SIZES} | {
    "num_tokens": "tokens",
    "num_experts": "experts",
    "topk": "top_k",
    "hidden_size": "hidden",
    "intermediate_size": "inner",
    "moe_intermediate_size": "inner",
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


@functools.lru_cache(maxsize=1024)
def field_name(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", _plain(heading).lower())


def make_shape(fields: Sequence[str | None], values: Sequence[object]) -> AnyShape:
    """Values whose field is None, such as a name or a note, are ignored."""
    given = {
        field: value
        for field, value in zip(fields, values, strict=False)
        if field and value is not None and _plain(str(value))
    }
    return _layer(given) if given.keys() & LAYER_SIZES else _gemm(given)


def _sizes(given: Mapping[str, object], names: Sequence[str], what: str) -> list[int]:
    if missing := [name for name in names if name not in given]:
        listed = f"{', '.join(names[:-1])} and {names[-1]}"
        raise ShapeError(f"{missing[0]} is missing; every {what} needs {listed}")
    return [whole_number(name, given[name]) for name in names]


def _layer(given: Mapping[str, object]) -> ExpertLayer:
    if stray := [name for name in given if name not in (*LAYER_SIZES, "granularity", "format")]:
        raise ShapeError(
            f"{stray[0]} belongs to a GEMM, and other values here to an expert layer; "
            "list the two apart"
        )
    tokens, experts, top_k, hidden, inner = _sizes(given, LAYER_SIZES, "expert layer")
    scales = _scales(given, "1x128")
    return ExpertLayer(min(tokens, MOE_CHUNK_TOKENS), experts, top_k, hidden, inner, *scales)


def _gemm(given: Mapping[str, object]) -> Shape:
    m, n, k = _sizes(given, SIZES, "shape")
    groups = whole_number("groups", given.get("groups", 1))
    layout = field_name(str(given.get("layout", "dense" if groups == 1 else "offsets")))
    granularity, format = _scales(given, "1x1" if layout == "k_grouped" else "1x128")
    if layout != "dense" and FORMATS[format].needs_packing:
        raise ShapeError(
            f"{format} runs in linears and expert layers, not in the {layout} layout; "
            "list the layer, with tokens, experts, top_k, hidden and inner"
        )
    sizes = given.get("tune_group_sizes", "")
    sizes = sizes if isinstance(sizes, list) else _plain(str(sizes)).split()
    group_sizes = tuple(whole_number("tune_group_sizes", size) for size in sizes[: groups + 1])
    timing = field_name(str(given.get("tune_timing", "in_model")))
    if timing not in ("in_model", "back_to_back"):
        raise ShapeError(f"tune_timing is {excerpt(timing)}; use in_model or back_to_back")
    return Shape(m, n, k, granularity, layout, groups, format, group_sizes, timing != "in_model")


def names_gemm(headings: Sequence[str]) -> bool:
    return set(SIZES) <= set(map(field_name, headings))


def names_layer(headings: Sequence[str]) -> bool:
    return set(LAYER_SIZES) <= {_LAYER_FIELDS.get(field_name(each)) for each in headings}


def fields_of(headings: Sequence[str]) -> list[str | None]:
    """The field under each heading, if any. Beside m, n and k, a lone `tokens` is only a note."""
    has_gemms = any(field_name(heading) in SIZES for heading in headings)
    has_layers = not has_gemms or names_layer(headings)
    fields: list[str | None] = []
    for heading in headings:
        field = _field_of(heading, has_gemms, has_layers)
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
def _field_of(heading: str, has_gemms: bool, has_layers: bool) -> str | None:
    name = field_name(heading)
    if has_layers and name in _LAYER_FIELDS:
        return _LAYER_FIELDS[name]
    field = name if name in (*SIZES, *_TUNING, "format") else _OPTIONAL.get(name)
    if not field and (close := difflib.get_close_matches(name, _OPTIONAL, 1, 0.8)):
        raise ShapeError(f"{excerpt(heading)} looks like {close[0]!r}; correct or rename it")
    if has_gemms and _MAYBE_GROUPS.fullmatch(name):
        raise ShapeError(
            f"{excerpt(heading)} may count groups of m rows each; "
            "name it 'groups' if so, or else 'note'"
        )
    return field


def _scales(given: Mapping[str, object], default: str) -> tuple[Pair, str]:
    """Returns the rows per scale, and the format of b. Any other `format`, as "e4m3", is a note."""
    named = _format_name(given.get("format"))
    if named not in DECODED_FORMATS:
        return _granularity(given.get("granularity", default))
    granularity, format = _granularity(given.get("granularity", named))
    if format not in ("fp8", named):
        raise ShapeError(f"format is {named}, but granularity is {format}; remove one")
    return granularity, named


def _format_name(value: object) -> str:
    return re.sub("[_ -]", "", _plain(str(value)).lower())


def _granularity(value: object) -> tuple[Pair, str]:
    if (name := _format_name(value)) in DECODED_FORMATS:
        return (1, 128), name
    parts = value if isinstance(value, list) else TIMES.split(str(value))
    if len(parts) != 2 or name.startswith(("mx", "nv", "int")):
        raise ShapeError(
            f"granularity is {excerpt(value)}; write it as MxN, such as 1x128, "
            f"or as {' or '.join(DECODED_FORMATS)}"
        )
    return (whole_number("granularity", parts[0]), whole_number("granularity", parts[1])), "fp8"


def _plain(text: str) -> str:
    """Without outer spaces and quotes, and with every kind of space made a plain one."""
    return " ".join(text.replace("\u200b", "").split()).strip("'\"\u201c\u201d ")
