"""`--export`: a tree that another project builds with only CMake, nvcc and CUTLASS."""

import json
import os
import string
import subprocess

import pytest
from support.fake_toolchain import ROOT, clean_environment
from support.installed import need, run

from octile_gen import locations
from octile_gen.build.ninja import default_jobs
from octile_gen.build.package import SPECIAL_IN_BUILD_FILES, export
from octile_gen.build.render import Project, render
from octile_gen.build.toolchain import find_toolchain
from octile_gen.cli import main
from octile_gen.errors import GeneratorError

# What examples/c runs, with a tile from beyond the menu.
GEMM = "tuned_64x176_block_e4m3_c1x1_r1"
CASTS = ("stream_quantize", "tiled_quantize", "stream_dequantize")
FILTERS = [f"--only={GEMM}", *(f"--only=cast_{cast}_float32" for cast in CASTS)]
CONSUMER = """cmake_minimum_required(VERSION 3.18)
project(consumer {languages})
{take}
include_directories(SYSTEM ${{OCTILE_CUDA_INCLUDE}})
add_executable(example "{main}")
target_link_libraries(example PRIVATE octile::octile ${{OCTILE_CUDART}} dl rt pthread m)
add_executable(example_static EXCLUDE_FROM_ALL "{main}")
target_link_libraries(example_static PRIVATE octile::octile_static m)
"""
SUBDIRECTORY = 'add_subdirectory("third party/octile")'
FETCH = """include(FetchContent)
FetchContent_Declare(octile URL "${CMAKE_SOURCE_DIR}/third party/octile")
FetchContent_MakeAvailable(octile)"""


@pytest.fixture(scope="module")
def tools():
    need("cmake", "make")
    try:
        toolchain = find_toolchain()
    except GeneratorError as error:
        pytest.skip(f"cannot build the library: {error}")
    return clean_environment() | {
        "OCTILE_NVCC": str(toolchain.cuda.nvcc.path),
        "OCTILE_CUTLASS": str(toolchain.cutlass.path),
    }


def write_consumer(folder, take=SUBDIRECTORY, languages="C CXX"):
    assert main(["--export", str(folder / "first place"), *FILTERS]) == 0
    (folder / "third party").mkdir()
    (folder / "first place").rename(folder / "third party/octile")
    text = CONSUMER.format(languages=languages, take=take, main=ROOT / "examples/c/main.c")
    (folder / "CMakeLists.txt").write_text(text)


@pytest.fixture(scope="module")
def programs(tools, tmp_path_factory):
    folder = tmp_path_factory.mktemp("consumer")
    write_consumer(folder)
    run("cmake", "-B", "build", cwd=folder, env=tools)
    names = ("example", "example_static")
    run("cmake", "--build", "build", "-j", default_jobs(), "-t", *names, cwd=folder, env=tools)
    return [folder / "build" / name for name in names]


def test_the_c_example_links_to_an_export(programs):
    for program in programs:
        hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        result = subprocess.run([program], env=hidden, capture_output=True, text=True, check=False)
        assert " with 4 instances" in result.stdout, result.stderr
    (library,) = programs[0].parent.rglob("liboctile.so")
    symbols = run("nm", "-D", "--defined-only", "--format=just-symbols", library).split()
    assert symbols and all(symbol.startswith("octile_") for symbol in symbols)


@pytest.mark.gpu
def test_an_export_gets_right_results(programs):
    for program in programs:
        printed = run(program)
        assert f"running {GEMM}" in printed and printed.endswith("all results are right\n")


def test_a_c_project_fetches_it_and_is_told_what_is_missing(tools, tmp_path):
    write_consumer(tmp_path, FETCH, "C")
    without = {name: value for name, value in tools.items() if name != "OCTILE_CUTLASS"}
    options = {"cwd": tmp_path, "env": without}
    refused = subprocess.run(["cmake", "-Bbuild"], capture_output=True, check=False, **options)
    assert refused.returncode and b"OCTILE_CUTLASS is ''" in refused.stderr
    run("cmake", "-Bbuild", f"-DOCTILE_CUTLASS={tools['OCTILE_CUTLASS']}", **options)
    assert "octile_kernels" in run("cmake", "--build", "build", "-t", "help", **options)


def test_an_export_follows_the_filters_and_keeps_other_files(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    assert main(["--export", str(tmp_path)]) == 0
    filters = ["--tile", "128x176", "--schedule", "stream_k", "--granularity", "1x1"]
    assert main(["--export", str(tmp_path), *filters]) == 0
    capsys.readouterr()
    assert main(["--list", *filters]) == 0
    files = locations.read_tree(tmp_path, ("",))
    exported = [each["name"] for each in json.loads(files["manifest.json"])["instances"]]
    assert exported == capsys.readouterr().out.split()
    assert "src/tuned_0.cu" not in files and files["notes.txt"] == b"mine"
    assert not [name for name in files if os.fsencode(ROOT) in files[name]]


def test_an_export_leaves_a_projects_own_cmakelists_alone(tmp_path, capsys):
    (tmp_path / "CMakeLists.txt").write_text("mine")
    assert main(["--export", str(tmp_path)]) == 1
    assert "CMakeLists.txt exists" in capsys.readouterr().err
    assert locations.read_tree(tmp_path, ("",)) == {"CMakeLists.txt": b"mine"}


PARENT = """cmake_minimum_required(VERSION 3.18)
project(parent C CXX)
add_subdirectory(octile)
add_library(parent STATIC parent.c)
target_link_libraries(parent PUBLIC octile::octile)
install(TARGETS parent EXPORT parent)
install(EXPORT parent DESTINATION lib/cmake/parent)
export(EXPORT parent)
"""
USER = """cmake_minimum_required(VERSION 3.18)
project(user C)
find_package(octile REQUIRED)
find_package(parent REQUIRED CONFIGS parent.cmake)
add_executable(shared main.c)
target_link_libraries(shared parent)
add_executable(static main.c)
target_link_libraries(static octile::octile_static)
"""


@pytest.fixture
def small_export(monkeypatch):
    """Exports one function and one kernel, which build in seconds."""
    files = {
        "include/octile.h": locations.cpp_files()["include/octile.h"],
        "src/host.cpp": b'#include <octile.h>\nconst char* octile_version() { return "small"; }',
        "src/device.cu": b"#include <octile.h>\n__global__ void kernel() {}",
    }
    monkeypatch.setattr(locations, "cpp_files", lambda: files)
    project = Project([], {"build.ninja": b"", "exports.map": render("exports.map.j2", "#")})
    return lambda folder: export(project, folder)


def test_a_parent_installs_an_export_from_any_folder_that_is_not_refused(
    tools, small_export, tmp_path
):
    allowed = "".join(sorted(set(string.punctuation) - set(f"/{SPECIAL_IN_BUILD_FILES}")))
    parent, prefix = tmp_path / f"é {allowed} x", tmp_path / f"prefix {allowed} x"
    small_export(parent / "octile")
    (parent / "CMakeLists.txt").write_text(PARENT)
    (parent / "parent.c").write_text("int parent;")
    (temporary := tmp_path / "$(touch ran)").mkdir()
    options = {"cwd": parent, "env": tools | {"TMPDIR": str(temporary)}}
    run("cmake", "-Bbuild", **options)
    run("cmake", "--build", "build", **options)
    run("cmake", "--install", "build", "--prefix", tmp_path / "first place", **options)
    (tmp_path / "first place").rename(prefix)
    assert (prefix / "share/doc/octile/LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    assert (parent / "octile/LICENSE").is_file() and (prefix / "lib/pkgconfig/octile.pc").is_file()

    (tmp_path / "CMakeLists.txt").write_text(USER)
    main_c = "#include <octile.h>\n#include <stdio.h>\nint main() { puts(octile_version()); }"
    (tmp_path / "main.c").write_text(main_c)
    run("cmake", "-Bbuild", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    assert [run(tmp_path / "build" / name) for name in ("shared", "static")] == ["small\n"] * 2
    assert not list(tmp_path.rglob("ran"))


@pytest.mark.parametrize("name", ["a$(touch ran)", "`touch ran`", "it's", "a,b", "a#b", "a[b]"])
@pytest.mark.parametrize("role", ["source folder", "build folder", "CUTLASS", "nvcc"])
def test_cmake_refuses_a_path_that_a_tool_would_misread(tools, small_export, tmp_path, role, name):
    paths = {"source folder": tmp_path / "source", "build folder": tmp_path / "build"}
    paths |= {
        "CUTLASS": tools["OCTILE_CUTLASS"],
        "nvcc": tools["OCTILE_NVCC"],
        role: tmp_path / name,
    }
    small_export(paths["source folder"])
    command = ["cmake", "-S", paths["source folder"], "-B", paths["build folder"]]
    command.append("-DCMAKE_CXX_COMPILER_WORKS=1")
    environment = tools | {
        "OCTILE_CUTLASS": str(paths["CUTLASS"]),
        "OCTILE_NVCC": str(paths["nvcc"]),
    }
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    message = " ".join(result.stderr.split())
    assert result.returncode and f"{role} is {tmp_path / name}, and build tools would" in message
