"""Adds rules to a file that its owner may also edit, and leaves every other line as it is."""

import contextlib
import os
import re
from collections.abc import Container, Sequence
from pathlib import Path

from octile_gen.files import write_atomically
from octile_gen.rules.files import (
    MOST_BYTES,
    Rule,
    RuleFile,
    RulesError,
    checked_lines,
    parse_rule,
    parse_rules,
    read_bytes,
    read_rules,
    split_line,
)


def earlier_rules(path: Path, stamp: RuleFile) -> Sequence[Rule]:
    """The rules in a file that is to be continued on the card of `stamp`, if it exists."""
    if parse_rules(_encoded(str(stamp)), "the card's name") != stamp:
        raise RulesError(f"a rules file can't hold the card's name, {stamp.card!r}")
    if not path.exists() or not path.stat().st_size:
        return ()
    file = read_rules(path)
    if (file.card, file.sms) != (stamp.card, stamp.sms):
        raise RulesError(f"{path} was measured on {file.card}, not {stamp.card}; name another file")
    return file.rules


def add_rules(
    path: Path, new: RuleFile, outranked: Container[Rule] = (), replace: bool = False
) -> None:
    """Puts the new rules before the first of the `outranked` ones, or else at the file's end.

    With `replace` the outranked rules go, but their comments stay. The file is read again each time
    and replaced in one step, so neither an edit nor an interruption loses anything.
    """

    def content() -> bytes:
        return read_bytes(path) if path.exists() else b""

    def attempt(before: bytes) -> bool:
        after = _edited(before, new, outranked, replace) if before else _encoded(str(new))
        checked_lines(after, f"with more rules, {path}")
        return write_atomically(path.resolve(), after, proceed=lambda: content() == before)

    try:
        while not attempt(content()):
            continue
    except OSError as error:
        raise RulesError(f"can't write {path}: {error.strerror}; choose another place") from None


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _edited(data: bytes, new: RuleFile, outranked: Container[Rule], replace: bool) -> bytes:
    found = re.search(rb"\r\n?|\n", data)
    end = found[0].decode() if found else "\n"
    added = "".join(f"{rule}{end}" for rule in new.rules)
    lines = []
    for line in (each.decode(errors="surrogateescape") for each in data.splitlines(keepends=True)):
        keyword, rest = split_line(line)
        if keyword == "octile-rules" and rest.isdecimal() and int(rest) < new.version:
            line = line.replace(rest, str(new.version), 1)
        elif keyword == "library":
            line = re.sub(r"library[^#\r\n]*(?<![ \t])", f"library {new.library}", line, count=1)
        elif outranked and _rule_of(keyword, rest) in outranked:
            line = added + ("".join(line.partition("#")[1:]) if replace else line)
            added = ""
        lines.append(line)
    if added and not data.endswith((b"\r", b"\n")):
        added = end + added
    return _encoded("".join(lines) + added)


def _rule_of(keyword: str, rest: str) -> Rule | None:
    """None for any other line, even one that is half edited."""
    if keyword in ("gemm", "moe"):
        with contextlib.suppress(ValueError):
            return parse_rule(keyword, rest)
    return None


def _version_of(path: Path) -> int:
    """The format that the file states, or 0."""
    with contextlib.suppress(OSError), path.open(errors="replace") as stream:
        keyword, rest = next((each for each in map(split_line, stream) if each[0]), ("", ""))
        return int(rest) if keyword == "octile-rules" and rest.isdecimal() else 0
    return 0


def append_samples(path: Path, new: RuleFile) -> None:
    """Samples are many, so their file is only appended to, unless they need a later format."""
    if new.version > _version_of(path) > 0:
        add_rules(path, new)
        return
    lines = "".join(f"{rule}\n" for rule in new.rules)
    with path.open("a+b") as stream:
        if stream.tell() and os.pread(stream.fileno(), 1, stream.tell() - 1) not in b"\r\n":
            lines = f"\n{lines}"
        data = _encoded(lines if stream.tell() else str(new))
        if stream.tell() + len(data) > MOST_BYTES:
            raise RulesError(f"{path} would be over 16 MB, the limit for samples; name a new file")
        stream.write(data)
