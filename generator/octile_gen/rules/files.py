"""The text format of measured rules. The library reads the same one, in dispatch/rule_file.cpp."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from octile_gen.errors import GeneratorError
from octile_gen.files import write_atomically
from octile_gen.instance import GRANULARITIES, SCHEDULES, spell
from octile_gen.shapes import Shape

FORMAT = 1
RASTERS = ("heuristic", "along_m", "along_n")
COLUMNS = "layout groups m n k granularity kernel schedule splits raster swizzle us"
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


@dataclass(frozen=True)
class Rule:
    shape: Shape
    choice: Choice
    us: float

    def __str__(self) -> str:
        shape, choice = self.shape, self.choice
        return (
            f"gemm {shape.layout} {shape.groups} {shape.m} {shape.n} {shape.k} "
            f"{spell(shape.granularity)} {choice.kernel} {choice.schedule} {choice.splits} "
            f"{choice.raster} {choice.swizzle} {self.us:.2f}"
        )


@dataclass(frozen=True)
class RuleFile:
    card: str
    sms: int
    library: str
    rules: tuple[Rule, ...] = ()
    # The lines as they were read, each with its rule if it holds one.
    lines: tuple[tuple[str, Rule | None], ...] = field(default=(), compare=False, repr=False)

    def __str__(self) -> str:
        """What was read keeps its place and its comments. New rules follow it."""
        head = [f"octile-rules {FORMAT}", f"card {self.card}", f"sms {self.sms}"]
        head += [f"library {self.library}", f"#    {COLUMNS}"]
        read = {rule for _, rule in self.lines}
        added = [rule for rule in self.rules if rule not in read]
        return "".join(f"{line}\n" for line in (*(list(self._kept_lines()) or head), *added))

    def _kept_lines(self) -> Iterator[str]:
        rules = set(self.rules)
        for text, rule in self.lines:
            content, mark, comment = text.partition("#")
            if content.split()[:1] == ["library"]:
                yield f"library {self.library} {mark}{comment}".rstrip()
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


def _parse_rule(words: Sequence[str]) -> Rule:
    if len(words) != len(COLUMNS.split()):
        raise ValueError(f"a rule has the columns: {COLUMNS}")
    layout, groups, m, n, k, granularity, kernel, schedule, splits, raster, swizzle, us = words
    granularities = {spell(each): each for each in GRANULARITIES}
    shape = Shape(
        _integer(m, "m", 1),
        _integer(n, "n", 1),
        _integer(k, "k", 1),
        granularities[_one_of(granularity, "granularity", list(granularities))],
        layout,
        _integer(groups, "groups", 1),
    )
    choice = Choice(
        kernel,
        _one_of(schedule, "schedule", SCHEDULES),
        _integer(splits, "splits", 1, 1 if schedule == "data_parallel" else _LARGEST_SETTING),
        _one_of(raster, "raster", RASTERS),
        _integer(swizzle, "swizzle", 0, _LARGEST_SETTING),
    )
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?", us):
        raise ValueError(f"us is {us[:40]!r}, not a time such as 12.5")
    return Rule(shape, choice, float(us))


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
            elif _one_of(keyword, "the keyword", ["card", "sms", "library", "gemm"]) == "gemm":
                rules[number] = _parse_rule(words)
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
