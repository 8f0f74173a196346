"""Reads files of measured rules. The library reads the same format, in dispatch/rule_file.cpp."""

import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from pathlib import Path

from octile_gen.catalog.codes import GRANULARITIES, RASTERS, SCHEDULES, Pair, spell
from octile_gen.catalog.formats import DECODED_FORMATS, FORMATS
from octile_gen.errors import GeneratorError
from octile_gen.shapes import (
    LAYER_GRANULARITIES,
    AnyShape,
    ExpertLayer,
    Shape,
    newest_feature,
    spell_granularity,
)

FORMAT = 3  # 2 added expert layers and MX weights, and 3 added INT4 and NVFP4
COLUMNS = "layout groups m n k granularity kernel schedule splits raster swizzle us"
LAYER_COLUMNS = (
    "experts top_k tokens hidden inner granularity kernel splits down_kernel down_splits us"
)
_KEYWORDS = ("card", "sms", "library", "gemm", "moe")
MOST_BYTES = 16 << 20
MOST_LINES = 400_000
MOST_INSTANCES = 2_000
LONGEST_LINE = 1_000  # without its comment
_LONG_LINE = re.compile(rf"^[^#\n]{{{LONGEST_LINE + 1}}}", re.MULTILINE)
# Captures the kernel of a GEMM's rule, or both kernels of a layer's.
_INSTANCE_NAMES = re.compile(
    r"^[ \t]*(?:gemm|moe)(?:[ \t]+\S+){6}[ \t]+(\S+)[ \t]+(?:[0-9]+[ \t]+(\S+))?", re.MULTILINE
)
_LARGEST_SETTING = 1 << 20
_LARGEST_NUMBER = 1 << 30


class RulesError(GeneratorError, ValueError):
    """A rules file that cannot be read or written."""


@dataclass(frozen=True)
class Choice:
    """An instance and its run-time settings. A swizzle of 0 leaves it to the library."""

    kernel: str
    schedule: str = "data_parallel"
    splits: int = 1
    raster: str = "heuristic"
    swizzle: int = 0

    @property
    def kernels(self) -> tuple[str, ...]:
        return (self.kernel,)


@dataclass(frozen=True)
class LayerChoice:
    """The instance and the parts of K of an expert layer's two GEMMs. Some run both."""

    kernel: str
    splits: int
    down_kernel: str
    down_splits: int

    @property
    def kernels(self) -> tuple[str, ...]:
        return self.kernel, self.down_kernel


@dataclass(frozen=True)
class Rule:
    """A Shape has a Choice, and an ExpertLayer a LayerChoice."""

    shape: AnyShape
    choice: Choice | LayerChoice
    us: float
    line: int = field(default=0, compare=False)  # in the file that it was read from

    def __str__(self) -> str:
        shape = self.shape
        if isinstance(shape, ExpertLayer):
            sizes = f"moe {shape.experts} {shape.top_k} {shape.tokens} {shape.hidden} {shape.inner}"
        else:
            sizes = f"gemm {shape.layout} {shape.groups} {shape.m} {shape.n} {shape.k}"
        choice = " ".join(map(str, astuple(self.choice)))
        return f"{sizes} {spell_granularity(shape)} {choice} {self.us:.2f}"


@dataclass(frozen=True)
class RuleFile:
    card: str
    sms: int
    library: str
    rules: tuple[Rule, ...] = ()

    @property
    def kernels(self) -> list[str]:
        """The instances that its rules name, each once."""
        return list(dict.fromkeys(name for rule in self.rules for name in rule.choice.kernels))

    @property
    def version(self) -> int:
        """Format 2 unless its rules need a later one, so that older libraries can read it."""
        return max([2, *(FORMATS[rule.shape.format].rules_format for rule in self.rules)])

    def __str__(self) -> str:
        head = [f"octile-rules {self.version}", f"card {self.card}", f"sms {self.sms}"]
        head += [f"library {self.library}", f"# gemm {COLUMNS}", f"# moe {LAYER_COLUMNS}"]
        return "".join(f"{line}\n" for line in (*head, *self.rules))


def _integer(text: str, name: str, least: int = 1, most: int = _LARGEST_NUMBER) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", text) or not least <= int(text) <= most:
        raise ValueError(f"{name} is {text[:40]!r}, not a number from {least} to {most}")
    return int(text)


def _one_of(text: str, name: str, choices: Sequence[str]) -> str:
    if text not in choices:
        raise ValueError(f"{name} is {text[:40]!r}, not one of {', '.join(choices)}")
    return text


def _granularity(text: str, choices: Sequence[Pair]) -> tuple[Pair, str]:
    """Returns the rows per scale, and the format of b."""
    spelt = {spell(each): (each, "fp8") for each in choices}
    spelt |= {name: ((1, 128), name) for name in DECODED_FORMATS}
    return spelt[_one_of(text, "granularity", list(spelt))]


def _microseconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?", text):
        raise ValueError(f"us is {text[:40]!r}, not a time such as 12.5")
    return float(text)


def _parse_gemm_rule(words: Sequence[str], line: int) -> Rule:
    if len(words) != len(COLUMNS.split()):
        raise ValueError(f"a rule has the columns: {COLUMNS}")
    layout, *sizes, granularity, kernel, schedule, splits, raster, swizzle, us = words
    pair, format = _granularity(granularity, GRANULARITIES)
    groups, m, n, k = map(_integer, sizes, ("groups", "m", "n", "k"))
    choice = Choice(
        kernel,
        _one_of(schedule, "schedule", SCHEDULES),
        _integer(splits, "splits", most=1 if schedule == "data_parallel" else _LARGEST_SETTING),
        _one_of(raster, "raster", RASTERS),
        _integer(swizzle, "swizzle", least=0, most=_LARGEST_SETTING),
    )
    return Rule(Shape(m, n, k, pair, layout, groups, format), choice, _microseconds(us), line)


def _parse_layer_rule(words: Sequence[str], line: int) -> Rule:
    if len(words) != len(columns := LAYER_COLUMNS.split()):
        raise ValueError(f"a layer's rule has the columns: {LAYER_COLUMNS}")
    *sizes, granularity, kernel, splits, down, down_splits, us = words
    experts, top_k, tokens, hidden, inner = map(_integer, sizes, columns)
    scales = _granularity(granularity, LAYER_GRANULARITIES)
    if kernel != down and any("_moe" in name for name in (kernel, down)):
        raise ValueError("an instance for the whole layer must be both kernel and down_kernel")
    choice = LayerChoice(
        kernel,
        _integer(splits, "splits", most=_LARGEST_SETTING),
        down,
        _integer(down_splits, "down_splits", most=_LARGEST_SETTING),
    )
    layer = ExpertLayer(tokens, experts, top_k, hidden, inner, *scales)
    return Rule(layer, choice, _microseconds(us), line)


def split_line(line: str) -> tuple[str, str]:
    """The line's keyword and the rest, without its comment."""
    content = line.partition("#")[0].removeprefix("\ufeff").strip(" \t\r\n")
    keyword, *rest = re.split(r"[ \t]+", content, maxsplit=1)
    return keyword, "".join(rest)


def parse_rule(keyword: str, rest: str, line: int = 0) -> Rule:
    """Raises ValueError, with the cause."""
    parse = {"gemm": _parse_gemm_rule, "moe": _parse_layer_rule}
    return parse[_one_of(keyword, "the keyword", _KEYWORDS)](re.split(r"[ \t]+", rest), line)


def checked_lines(data: bytes, origin: str) -> list[str]:
    """Refuses a file that is past a limit, before the time goes into parsing it."""
    if len(data) > MOST_BYTES:
        raise RulesError(f"{origin} is over 16 MB, the limit for rules; name a smaller file")
    if b"\0" in data:
        raise RulesError(f"{origin} is binary or UTF-16; save it as text in UTF-8")
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").removesuffix(b"\n")
    if data.count(b"\n") >= MOST_LINES:
        raise RulesError(
            f"{origin} has over {MOST_LINES} lines, the limit for rules; name a smaller file"
        )
    text = data.decode(errors="surrogateescape")
    if long := _LONG_LINE.search(text):
        number = text.count("\n", 0, long.start()) + 1
        raise RulesError(
            f"{origin}:{number}: the line has over {LONGEST_LINE} characters before any comment, "
            "the limit for rules; shorten it"
        )
    if len(set().union(*set(_INSTANCE_NAMES.findall(text))) - {""}) > MOST_INSTANCES:
        raise RulesError(
            f"{origin} names over {MOST_INSTANCES} instances, the limit for rules; remove some"
        )
    return text.split("\n")


def _check_version(shape: AnyShape, version: int) -> None:
    needed, feature = newest_feature(shape, FORMATS[shape.format].rules_format)
    if version < needed:
        raise ValueError(f"{feature} needs a file that starts with 'octile-rules {needed}'")


def parse_rules(data: bytes, origin: str) -> RuleFile:
    stamps: dict[str, str] = {}
    rules: list[Rule] = []
    version = 0
    for number, line in enumerate(checked_lines(data, origin), start=1):
        keyword, rest = split_line(line)
        try:
            if not keyword:
                continue
            if not version:
                if keyword != "octile-rules":
                    raise ValueError("a rules file starts with 'octile-rules'")
                if (version := _integer(rest, "the format")) > FORMAT:
                    break
            elif keyword in ("card", "sms", "library"):
                stamps[keyword] = str(_integer(rest, "sms")) if keyword == "sms" else rest
            else:
                rules.append(parse_rule(keyword, rest, number))
                _check_version(rules[-1].shape, version)
        except ValueError as error:
            raise RulesError(
                f"{origin}:{number}: {error}; mend the line or name another file"
            ) from None
    if version > FORMAT:
        raise RulesError(f"{origin} has format {version}, newer than {FORMAT}; update Octile")
    if not stamps.get("card") or "sms" not in stamps:
        raise RulesError(
            f"{origin} lacks its 'card' or its 'sms' line; pass a file that the tuner wrote"
        )
    return RuleFile(stamps["card"], int(stamps["sms"]), stamps.get("library", ""), tuple(rules))


def read_bytes(path: Path) -> bytes:
    """Reads at most one byte past the size limit, which is enough to refuse a larger file."""
    try:
        with path.open("rb") as stream:
            return stream.read(MOST_BYTES + 1)
    except OSError as error:
        raise RulesError(
            f"can't read the rules in {path}: {error.strerror}; check the path"
        ) from None


def read_rules(path: Path) -> RuleFile:
    return parse_rules(read_bytes(path), str(path))
