"""A program that follows a release's manual keeps working. record_manual.py kept the manuals."""

import functools
import inspect
import json
import pkgutil
import re
import sys
from pathlib import Path

import pytest
import torch
from support.installed import run
from support.samples import program, run_program

import octile

PAGES = sorted(Path(__file__).parent.glob("*/samples/*.txt"))
COMMANDS = {
    "python generate.py": [Path(__file__).parents[2] / "generate.py"],
    "python -m octile explain": ["-m", "octile", "explain"],
    "python -m octile.tune": ["-m", "octile.tune"],
}


@pytest.fixture
def manual(released):
    return json.loads((released / "manual.json").read_text())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parents[1].name}/{page.stem}")
def test_the_samples_run(page, device, tmp_path):
    if not (source := program(page, device)):
        pytest.skip("it has no sample for this device")
    # The current manual's samples cover Inductor, which takes many seconds.
    run_program(source.replace("fullgraph=True", 'fullgraph=True, backend="aot_eager"'), tmp_path)


def test_the_names_exist(manual):
    pytest.importorskip("transformers")
    assert len(manual["names"]) > 25
    for name in manual["names"]:
        assert pkgutil.resolve_name(name)


def test_the_calls_take_the_same_arguments(manual):
    pytest.importorskip("transformers")
    assert len(manual["signatures"]) > 10
    for call in manual["signatures"]:
        name, _, parameters = call.partition("(")
        old = inspect.signature(eval(f"lambda {parameters[:-1]}: None", {"torch": torch}))
        new = inspect.signature(pkgutil.resolve_name(name))
        shown = [each for each in old.parameters.values() if each.kind != each.VAR_KEYWORD]
        positional = [each.name for each in shown if each.kind != each.KEYWORD_ONLY]
        assert list(new.bind(*positional).arguments) == positional, call
        new.bind(**{each.name: None for each in shown})
        new.bind(*[None for each in shown if each.default is each.empty])
        changed = [each for each in shown if new.parameters[each.name].default != each.default]
        assert all((name, each.name) == ("octile.explain", "a_dtype") for each in changed), call


@pytest.mark.parametrize("b_format", ["block", "per_row", "per_tensor", "mxfp8", "mxfp4"])
def test_explains_default_a_dtype_is_still_e4m3_for_the_released_formats(b_format):
    plan = functools.partial(octile.explain, 16, 4096, 4096, b_format=b_format)
    assert plan() == plan(a_dtype="float8_e4m3fn")


@pytest.mark.parametrize("command", COMMANDS)
def test_the_commands_take_the_same_flags(first, second, command):
    manuals = [json.loads((each / "manual.json").read_text()) for each in (first, second)]
    shown = {flag for manual in manuals for flag in manual["flags"][command]}
    taken = re.findall(r"--[\w-]+", run(sys.executable, *COMMANDS[command], "--help"))
    assert shown and not shown - set(taken)
