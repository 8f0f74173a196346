"""The built library as C sees it: its header, its symbols, and programs that link it."""

import os
import re
import subprocess
import sys

import pytest
from support.fake_toolchain import ROOT
from support.installed import build_examples, need, run

from octile_gen.build.package import install
from octile_gen.locations import SONAME
from octile_templates import INCLUDE

HEADER = INCLUDE / "octile.h"


@pytest.fixture(scope="module")
def programs(build, tmp_path_factory):
    return build_examples(build, tmp_path_factory.mktemp("examples"))


def needed_libraries(binary):
    return re.findall(r"\(NEEDED\).*\[(.*)\]", run("readelf", "-d", binary))


@pytest.mark.parametrize("language", [("-xc", "-std=c99"), ("-xc++", "-std=c++11")])
def test_the_header_stands_alone(language):
    run("gcc", *language, "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", HEADER)
    assert re.findall(r"#include (.*)", HEADER.read_text()) == ["<stdint.h>"]


def test_the_exports_are_exactly_the_headers_functions(build):
    declared = re.findall(r"^OCTILE_API [^(]*\b(octile_\w+)\(", HEADER.read_text(), re.M)
    symbols = run("nm", "-D", "--defined-only", build / "liboctile.so").splitlines()
    assert sorted(line.split()[-1] for line in symbols) == sorted(declared)


def test_the_library_is_small_and_needs_only_the_c_and_cxx_runtimes(build):
    library = build / "liboctile.so"
    assert library.stat().st_size <= 25_000_000
    system = r"(ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+))\.so\.\d+"
    assert [name for name in needed_libraries(library) if not re.fullmatch(system, name)] == []


def test_the_examples_link_shared_and_static(programs):
    for program in programs:
        assert (SONAME in needed_libraries(program)) == ("static" not in program.name)
        hidden = {"CUDA_VISIBLE_DEVICES": ""}
        result = subprocess.run([program], env=hidden, capture_output=True, text=True, check=False)
        assert re.match(r"Octile \S+ with [1-9]\d* instances", result.stdout), result.stderr
        assert result.returncode == 1 and result.stderr.startswith("error: ")


def test_the_manuals_program_builds_by_the_manuals_commands(build, tmp_path):
    need("pkg-config")
    page = (ROOT / "docs/c-api.md").read_text()
    (tmp_path / "app.c").write_text(re.search(r"```c\n(.*?)```", page, re.S)[1])
    install(build, tmp_path)
    paths = {"PREFIX": str(tmp_path), "PKG_CONFIG_PATH": str(tmp_path / "lib/pkgconfig")}
    shared, static = re.findall(r"^cc .*", page, re.M)
    for command in (shared, static):
        printed = run("sh", "-c", f"{command} && ./a.out", cwd=tmp_path, env=os.environ | paths)
        assert printed.endswith("bytes of workspace\n")


@pytest.mark.gpu
def test_the_examples_get_right_results(programs):
    for program in programs:
        assert run(program).endswith("all results are right\n")


@pytest.mark.gpu
def test_loading_the_library_does_not_load_the_driver(build):
    code = "import ctypes, sys; ctypes.CDLL(sys.argv[1]); print(open('/proc/self/maps').read())"
    mapped = run(sys.executable, "-c", code, build / "liboctile.so")
    assert "liboctile.so" in mapped and "libcuda.so" not in mapped
