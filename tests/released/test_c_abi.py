"""A C program that was built with the released header works with the current library."""

import re
from pathlib import Path

import pytest
from support.installed import run

from octile_templates import INCLUDE


@pytest.fixture(scope="module")
def program(released, build, tmp_path_factory):
    source, program = Path(__file__).with_name("program.c"), tmp_path_factory.mktemp("c") / "app"
    headers = ("-I", released, "-isystem", build / "toolchain/cuda")
    libraries = (f"-L{build}", f"-Wl,-rpath,{build}", "-loctile")
    runtime = (build / "toolchain/libcudart_static.a", "-ldl", "-lrt", "-pthread")
    run(
        "gcc", "-std=c11", "-Wall", "-Werror", *headers, source, *libraries, *runtime, "-o", program
    )
    return program


def test_the_program_calls_every_released_function(released, program):
    declared = re.findall(r"OCTILE_API .*?\b(octile_\w+)\(", (released / "octile.h").read_text())
    assert set(declared) == set(re.findall(r"octile_\w+", run("nm", "-u", program)))
    assert run(program, released / "tuned.rules") == "planned\n"


@pytest.mark.gpu
def test_the_program_launches(released, program):
    assert run(program, released / "tuned.rules", "launch") == "launched\n"


def test_fields_and_constants_keep_their_places_and_values(released, tmp_path):
    header = re.sub(r"/\*.*?\*/", "", (released / "octile.h").read_text(), flags=re.S)
    values = re.findall(r"(OCTILE_\w+) = ", header)
    for struct, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", header, re.S):
        for field in re.findall(r"(\w+)(?:\[\d+\])?[,;]", body):
            values += [f"offsetof({struct}, {field})", f"sizeof((({struct}*)0)->{field})"]
    prints = "".join(f'printf("{each} %d\\n", (int){each});' for each in values)
    # The current header must also declare each released function as the release did.
    functions = "".join(re.findall(r"^OCTILE_API .*?;", header, re.M | re.S))
    includes = "".join(f"#include <{name}.h>\n" for name in ("octile", "stddef", "stdio"))
    source = f"{includes}{functions}int main(void) {{{prints}}}"

    def layout(folder):
        run("gcc", "-I", folder, "-xc", "-", "-o", tmp_path / "layout", input=source)
        return run(tmp_path / "layout").splitlines()

    assert len(values) > 150 and layout(INCLUDE) == layout(released)
