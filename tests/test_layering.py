"""The C++ folders depend one way. import-linter checks the Python ones: see pyproject.toml."""

import re
from pathlib import Path

import octile_templates
from octile_gen.catalog.families import FAMILIES
from octile_gen.catalog.formats import DECODED_FORMATS

TEMPLATES = Path(octile_templates.__file__).parent
HOST_LAYERS = ("host", "problem", "launch", "families", "dispatch", "api")


def included_folders(folder):
    """(file, the first folder of a path that it includes)."""
    sources = [path for path in folder.rglob("*") if path.is_file()]
    pattern = re.compile(r'^\s*#\s*include\s*["<]([\w.]+)/', re.MULTILINE)
    return [(path, first) for path in sources for first in pattern.findall(path.read_text())]


def test_host_code_depends_one_way():
    assert {path.name for path in (TEMPLATES / "src").iterdir()} == set(HOST_LAYERS)
    for i, layer in enumerate(HOST_LAYERS):
        included = included_folders(TEMPLATES / "src" / layer)
        assert included and not [
            each for each in included if each[1] in ("..", *HOST_LAYERS[i + 1 :])
        ]


def test_device_headers_include_no_host_code():
    included = included_folders(TEMPLATES / "include")
    assert included and not [each for each in included if each[1] in ("..", "src", *HOST_LAYERS)]


def files_that_name(folder, words):
    """The host files whose code, without comments and messages, has one of these words."""
    code = {
        path.name: re.sub(r'//.*|"[^"\n]* [^"\n]*"', "", path.read_text())
        for path in folder.rglob("*.?pp")
    }
    assert code
    return [name for name, text in code.items() if re.search("|".join(words), text, re.I)]


def test_the_dispatcher_knows_no_family_by_name():
    # The routing kernels are in every build, and a linear's cast goes through the C interface.
    names = {family.name for family in FAMILIES} - {"route", "cast"}
    assert not files_that_name(TEMPLATES / "src/dispatch", [rf"\b{name}\b" for name in names])


def test_host_code_knows_no_format_by_name():
    assert not files_that_name(TEMPLATES / "src", [*DECODED_FORMATS, "e2m1"])
