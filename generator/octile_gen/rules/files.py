"""The text format of measured rules. The library reads the same one, in dispatch/rule_file.cpp."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from pathlib import Path

from octile_gen.catalog.codes import GRANULARITIES, SCHEDULES, Pair, spell
from octile_gen.catalog.formats import DECODED_FORMATS
from octile_gen.errors import GeneratorError
from octile_gen.files import write_atomically
from octile_gen.shapes import (
    LAYER_GRANULARITIES,
    AnyShape,
    ExpertLayer,
    Shape,
    added_in_format_2,
    spell_granularity,
)

FORMAT = 2  # the first has no rules for expert layers or MX weights
RASTERS = ("heuristic", "along_m", "along_n")
COLUMNS = "layout groups m n k granularity kernel schedule splits raster swizzle us"
LAYER_COLUMNS = (
    "experts top_k tokens hidden inner granularity kernel splits down_kernel down_splits us"
)
_KEYWORDS = ("card", "sms", "library", "gemm", "moe")
_LARGEST_FILE = 16 << 20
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
    """The instance and the parts of K of an expert layer's two GEMMs. A direct one runs both."""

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

    def __str__(self) -> str:
        shape = self.shape
        if isinstance(shape, ExpertLayer):
            sizes = f"moe {shape.experts} {shape.top_k} {shape.tokens} {shape.hidden} {shape.inner}"
        else:
            sizes = f"gemm {shape.layout} {shape.groups} {shape.m} {shape.n} {shape.k}"
        choice = " ".join(map(str, astuple(self.choice)))
        return f"{sizes} {spell_granularity(shape)} {choice} {self.us:.2f}"


def _has_layers(rules: Iterable[Rule | None]) -> bool:
    return any(rule and isinstance(rule.shape, ExpertLayer) for rule in rules)


@dataclass(frozen=True)
class RuleFile:
    card: str
    sms: int
    library: str
    rules: tuple[Rule, ...] = ()
    # The lines as they were read, each with its rule if it holds one.
    lines: tuple[tuple[str, Rule | None], ...] = field(default=(), compare=False, repr=False)

    @property
    def kernels(self) -> list[str]:
        """The instances that its rules name, each once."""
        return list(dict.fromkeys(name for rule in self.rules for name in rule.choice.kernels))

    @property
    def format(self) -> int:
        """The earliest that holds its rules, so that earlier releases read all that they can."""
        return FORMAT if any(added_in_format_2(rule.shape) for rule in self.rules) else 1

    def __str__(self) -> str:
        """What was read keeps its place and its comments. New rules follow it."""
        head = [f"octile-rules {self.format}", f"card {self.card}", f"sms {self.sms}"]
        lines = list(self._kept_lines()) or [*head, f"library {self.library}", f"#    {COLUMNS}"]
        read = {rule for _, rule in self.lines}
        needs_heading = not _has_layers(read)
        for rule in self.rules:
            if needs_heading and isinstance(rule.shape, ExpertLayer):
                lines.append(f"#   {LAYER_COLUMNS}")
                needs_heading = False
            if rule not in read:
                lines.append(str(rule))
        return "".join(f"{line}\n" for line in lines)

    def _kept_lines(self) -> Iterator[str]:
        rules = set(self.rules)
        for text, rule in self.lines:
            content, mark, comment = text.partition("#")
            if content.split()[:1] == ["library"]:
                yield f"library {self.library} {mark}{comment}".rstrip()
            elif content.split()[:1] == ["octile-rules"]:
                yield re.sub("[0-9]+", str(self.format), text, count=1)
            elif rule is None or rule in rules:
                yield text
            elif mark:
                yield mark + comment


def _integer(text: str, name: str, least: int, most: int = _LARGEST_NUMBER) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", text) or not least <= int(text) <= most:
        raise ValueError(f"{name} is {text[:40]!r}, not a number from {least} to {most}")
    return int(text)


def _one_of(text: str, name: str, choices: Sequence[str]) -> str:
    if text not in choices:
        raise ValueError(f"{name} is {text[:40]!r}, not one of {', '.join(choices)}")
    return text


def _granularity(text: str, choices: Sequence[Pair]) -> tuple[Pair, str]:
    """And the format of b."""
    spelt = {spell(each): (each, "fp8") for each in choices}
    spelt |= {name: ((1, 128), name) for name in DECODED_FORMATS}
    return spelt[_one_of(text, "granularity", list(spelt))]


def _microseconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?", text):
        raise ValueError(f"us is {text[:40]!r}, not a time such as 12.5")
    return float(text)


def _parse_rule(words: Sequence[str]) -> Rule:
    if len(words) != len(COLUMNS.split()):
        raise ValueError(f"a rule has the columns: {COLUMNS}")
    layout, groups, m, n, k, granularity, kernel, schedule, splits, raster, swizzle, us = words
    pair, format = _granularity(granularity, GRANULARITIES)
    shape = Shape(
        _integer(m, "m", 1),
        _integer(n, "n", 1),
        _integer(k, "k", 1),
        pair,
        layout,
        _integer(groups, "groups", 1),
        format,
    )
    choice = Choice(
        kernel,
        _one_of(schedule, "schedule", SCHEDULES),
        _integer(splits, "splits", 1, 1 if schedule == "data_parallel" else _LARGEST_SETTING),
        _one_of(raster, "raster", RASTERS),
        _integer(swizzle, "swizzle", 0, _LARGEST_SETTING),
    )
    return Rule(shape, choice, _microseconds(us))


def _parse_layer_rule(words: Sequence[str]) -> Rule:
    if len(words) != len(LAYER_COLUMNS.split()):
        raise ValueError(f"a layer's rule has the columns: {LAYER_COLUMNS}")
    experts, top_k, tokens, hidden, inner, granularity, kernel, splits, down, down_splits, us = (
        words
    )
    layer = ExpertLayer(
        _integer(tokens, "tokens", 1),
        _integer(experts, "experts", 1),
        _integer(top_k, "top_k", 1),
        _integer(hidden, "hidden", 1),
        _integer(inner, "inner", 1),
        *_granularity(granularity, LAYER_GRANULARITIES),
    )
    if kernel != down and any(name.startswith("direct") for name in (kernel, down)):
        raise ValueError("a direct instance must be both kernel and down_kernel")
    choice = LayerChoice(
        kernel,
        _integer(splits, "splits", 1, _LARGEST_SETTING),
        down,
        _integer(down_splits, "down_splits", 1, _LARGEST_SETTING),
    )
    return Rule(layer, choice, _microseconds(us))


def parse_rules(text: str, origin: str) -> RuleFile:
    stamps: dict[str, str] = {}
    rules: dict[int, Rule] = {}
    lines = re.sub(r"\r\n?", "\n", text).removeprefix("\ufeff").removesuffix("\n").split("\n")
    for number, line in enumerate(lines, start=1):
        keyword, *words = re.split(r"[ \t]+", line.partition("#")[0].strip(" \t"))
        if not keyword:
            continue
        try:
            if not stamps:
                if keyword != "octile-rules":
                    raise RulesError(
                        f"{origin}:{number}: a rules file starts with 'octile-rules'; "
                        "name another file"
                    )
                version = _integer(" ".join(words), "the format", 1)
                if version > FORMAT:
                    raise RulesError(
                        f"{origin} has format {version}, newer than {FORMAT}; update Octile"
                    )
            elif _one_of(keyword, "the keyword", _KEYWORDS) == "gemm":
                rules[number] = _parse_rule(words)
                if version == 1 and (news := added_in_format_2(rules[number].shape)):
                    raise ValueError(f"{news} needs a file that starts with 'octile-rules 2'")
            elif keyword == "moe":
                if version == 1:
                    raise ValueError("'moe' needs a file that starts with 'octile-rules 2'")
                rules[number] = _parse_layer_rule(words)
            elif keyword == "sms":
                _integer(" ".join(words), "sms", 1)
        except RulesError:
            raise
        except ValueError as error:
            raise RulesError(
                f"{origin}:{number}: {error}; mend the line or run the tuner again"
            ) from None
        stamps[keyword] = " ".join(words)
    if not stamps.get("card") or "sms" not in stamps:
        raise RulesError(
            f"{origin} lacks its 'card' or its 'sms' line; pass a file that the tuner wrote"
        )
    stamp = (stamps["card"], int(stamps["sms"]), stamps.get("library", ""))
    read = tuple((line, rules.get(number)) for number, line in enumerate(lines, start=1))
    return RuleFile(*stamp, tuple(rules.values()), read)


def read_rules(path: Path) -> RuleFile:
    try:
        with path.open("rb") as stream:
            data = stream.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise RulesError(
            f"can't read the rules in {path}: {error.strerror}; check the path"
        ) from None
    if len(data) > _LARGEST_FILE:
        raise RulesError(f"{path} is over 16 MB; pass a file that the tuner wrote")
    return parse_rules(data.decode(errors="surrogateescape"), str(path))


def write_rules(path: Path, file: RuleFile) -> None:
    """Replaces the file in one step, so that an interruption leaves the old one whole."""
    try:
        write_atomically(path.resolve(), str(file).encode(errors="surrogateescape"))
    except OSError as error:
        raise RulesError(f"can't write {path}: {error.strerror}; choose another place") from None
