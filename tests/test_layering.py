"""Folders depend one way: each uses only those on the lines before its own."""

import ast
import re
from pathlib import Path

import pytest

import octile
import octile_templates

RUNTIME = Path(octile.__file__).parent
TEMPLATES = Path(octile_templates.__file__).parent
RUNTIME_LAYERS = (
    "errors",
    "_checks _native _packed_mxfp4",
    "activation groups options scaled",
    "dispatch",
    "_cast _gemm moe_plan",
    "_moe",
    "reference",
    "_traced",
    "casts matmul moe packing routing",
    "__init__",  # names the public modules, and loads each on first use
    "_doctor nn",
    "__main__ deep_gemm hf tune vllm",
    "timing timing_in_model",
)
ADAPTERS = ("deep_gemm", "vllm")
HOST_LAYERS = ("host", "problem", "launch", "dispatch", "api")


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def uses():
    """(file, its part of the package, another part that it imports, the whole imported name)."""
    parts = {path.stem for path in RUNTIME.iterdir()}
    found = []
    for path in RUNTIME.rglob("*.py"):
        user = Path(path.relative_to(RUNTIME).parts[0]).stem
        for name in imported_modules(path):
            package, part, *_ = *name.split("."), None
            if package == "octile" and part != user:
                found.append((path, user, part if part in parts else "__init__", name))
    return found


def test_the_runtime_depends_one_way(uses):
    level = {part: i for i, line in enumerate(RUNTIME_LAYERS) for part in line.split()}
    upward = [
        f"{path} imports {name}"
        for path, user, used, name in uses
        if level[used] >= level[user] and user != "__init__" and (user, used) != ("nn", "hf")
    ]
    assert uses and not upward


def test_adapters_use_only_the_public_api(uses):
    names = [name for _, user, _, name in uses if user in ADAPTERS]
    assert names and not [name for name in names if "._" in name]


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
