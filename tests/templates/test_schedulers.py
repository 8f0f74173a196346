"""The tuned kernel's own scheduler code, run on the CPU for every CTA of random problems."""

from pathlib import Path

import pytest
from support.installed import run

from octile_gen.build.toolchain import find_toolchain
from octile_gen.locations import checkout
from octile_templates import INCLUDE, SOURCE

LAYOUTS = {"dense": 600, "offsets": 900, "indices": 400, "masked": 200, "k_grouped": 200}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    binary = tmp_path_factory.mktemp("schedulers") / "coverage"
    sources = [
        Path(__file__).parent / "schedulers/coverage.cpp",
        SOURCE / "families/tuned/schedule.cpp",
        SOURCE / "problem/checks.cpp",
        SOURCE / "problem/format.cpp",
        SOURCE / "problem/gemm.cpp",
    ]
    flags = ("-std=c++17", "-O1", "-U_FORTIFY_SOURCE")  # which refuses jumps between fibers
    flags += ("-fsanitize=undefined", "-fno-sanitize-recover=all")
    includes = ("-I", INCLUDE, "-I", SOURCE, "-I", checkout() / "emitted/src")
    includes += ("-isystem", find_toolchain(None).cuda.include)
    run("g++", *flags, *includes, *sources, "-o", binary)
    return binary


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_row_tile_and_k_block_is_computed_once(program, layout):
    problems = LAYOUTS[layout]
    assert int(run(program, list(LAYOUTS).index(layout), problems)) == problems
