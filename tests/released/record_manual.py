"""Keeps what a release's manual tells users to write: `python record_manual.py RELEASE FOLDER`."""

import json
import re
import sys
from pathlib import Path

BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n+)?```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(python generate\.py|octile-generate|python -m octile[.\w]*)([^`#&\n]*)")
FILES = ("octile.h", "octile.pc", "octile.rules")

release, out = map(Path, sys.argv[1:])
pages = [release / "README.md", *sorted(release.glob("docs/*.md"))]
pages = [page for page in pages if page.name != "testing.md"]  # its samples are the tests' own
text = "\n".join(page.read_text() for page in pages)
(out / "samples").mkdir(exist_ok=True)
for page in pages:
    blocks = BLOCK.finditer(page.read_text())
    if samples := [block[0] + "\n" for block in blocks if block[2] == "python"]:
        (out / "samples" / f"{page.stem}.txt").write_text("\n".join(samples))
calls = "".join(code for _, language, code in BLOCK.findall(text) if language == "text")
flags = {}
for command, rest in COMMAND.findall(text):
    words = [command, *re.findall(r"^ (explain|doctor)", rest)]
    flags.setdefault(" ".join(words), set()).update(re.findall(r"--[a-z][\w-]*", rest))
shown = {
    "names": sorted(set(re.findall(r"(?<![\w./])octile(?:\.\w+)+", text)) - {*FILES}),
    "signatures": [
        " ".join(call.split())
        for call in re.findall(r"^(octile[\w.]+\(.*?\))(?: ->[^\n]*)?$", calls, re.M | re.S)
    ],
    "flags": {command: sorted(found) for command, found in sorted(flags.items())},
}
(out / "manual.json").write_text(json.dumps(shown, indent=1) + "\n")
