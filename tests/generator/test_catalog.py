"""The records hold together, and what is listed in them reaches the rendered tables."""

import subprocess
from dataclasses import replace

import pytest

from octile_gen import space
from octile_gen.build.render import render, tables
from octile_gen.catalog import codes
from octile_gen.catalog.activations import ACTIVATIONS, ActivationKind
from octile_gen.catalog.epilogues import EPILOGUES, PLAIN
from octile_gen.catalog.formats import FORMATS, FP8
from octile_templates import INCLUDE


def compile_tables(*assertions):
    """The compiler's complaints about tables.hpp, followed by these static assertions."""
    source = tables([])[0]
    text = render(source.template, **source.context).decode()
    text += "".join(f"static_assert(octile::{each});" for each in assertions)
    command = ["g++", "-std=c++17", "-w", "-fsyntax-only", "-I", INCLUDE, "-xc++", "-"]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=False).stderr


def test_the_defaults_come_first():
    assert next(iter(FORMATS.values())) == FP8 and next(iter(EPILOGUES.values())) == PLAIN


def test_the_library_can_tell_the_formats_apart():
    assert len({(each.dtype, each.block_cols) for each in FORMATS.values()}) == len(FORMATS)


def test_k_multiples_are_powers_of_two():
    assert all(each.k_multiple.bit_count() == 1 for each in FORMATS.values())


@pytest.mark.parametrize("record", [*FORMATS.values(), *EPILOGUES.values()], ids=lambda r: r.name)
def test_a_record_has_an_instance(record):
    assert any(record.name in each.manifest().values() for each in space.legal())


def test_a_listed_format_reaches_the_host_but_no_kernel_that_lacks_it(monkeypatch):
    monkeypatch.setitem(FORMATS, "new4", replace(FORMATS["mxfp4"], name="new4", block_cols=16))
    last = f"kFormats[{len(FORMATS) - 1}]"
    assert not compile_tables(f"{last}.block_cols == 16", f"{last}.element_bits == 4")
    for tile in ((16, 64), (8, 16)):
        region = {"tile": [tile], "format": ["new4"]}
        (instance,) = space.construct(region, space.Filters(), [])
        assert "does not decode new4" in instance.rejection()


def test_a_record_that_the_header_lacks_stops_the_build(monkeypatch):
    monkeypatch.setitem(ACTIVATIONS, "new", ActivationKind("new"))
    assert "OCTILE_NEW" in compile_tables()


def test_a_code_that_differs_from_the_headers_stops_the_build(monkeypatch):
    monkeypatch.setattr(codes, "LAYOUTS", codes.LAYOUTS[::-1])
    assert "static assertion failed" in compile_tables()
