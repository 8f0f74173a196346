"""The host code behind octile.h, under AddressSanitizer and UBSan, on a pretend card."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.installed import build_folder, run

from octile_gen.build.ninja import default_jobs

HERE = Path(__file__).parent / "abi"
FLAGS = ("-std=c++17", "-g1", "-fsanitize=address,undefined,float-cast-overflow")
ROUNDS = {
    "careless_caller": 100_000,
    "careless_layer": 10_000,
    "careless_formats": 10_000,
    "careless_4_bits": 2_000,
}
PROGRAMS = (*ROUNDS, "slices")
# Planning spends its time here. Optimizing the other files would take longer than it saves.
HOT = {"cost", "cost_model", "selector", "schedule"}


@pytest.fixture(scope="module")
def run_program(tmp_path_factory):
    """Runs one of the programs in abi/, linked to the library's host code and the pretend card."""
    tmp_path = tmp_path_factory.mktemp("abi")
    build = build_folder(tmp_path / "library")
    units = re.findall(r"^build (\S+): (cpp|cu) (\S+)", (build / "build.ninja").read_text(), re.M)
    kernels = [output for output, rule, _ in units if rule == "cu"]
    sources = [source for _, rule, source in units if rule == "cpp"] + sorted(HERE.glob("*.cpp"))
    objects = [tmp_path / f"{index}.o" for index in range(len(sources))]
    mains = {name: objects[sources.index(HERE / f"{name}.cpp")] for name in PROGRAMS}

    def compile_one(source, output):
        includes = ("-Iinclude", "-Isrc", "-isystem", "toolchain/cuda")
        fatal = "-fno-sanitize-recover=all"
        level = "-O1" if Path(source).stem in HOT else "-O0"
        run("g++", *FLAGS, fatal, level, *includes, "-c", source, "-o", output, cwd=build)

    with ThreadPoolExecutor(default_jobs()) as pool:
        list(pool.map(compile_one, sources, objects))
    pretended = set(re.findall(r"__wrap_(\w+)", (HERE / "pretend_card.cpp").read_text()))
    libraries = ("toolchain/libcudart_static.a", "-ldl", "-lrt", "-pthread")
    wraps = [f"-Wl,--wrap={name}" for name in pretended]
    shared = [each for each in objects if each not in mains.values()] + kernels
    for name, main in mains.items():
        run("g++", *FLAGS, main, *shared, *libraries, *wraps, "-o", tmp_path / name, cwd=build)

    # A call that is not pretended must find no real card: the addresses are made up.
    return lambda name, *words: run(tmp_path / name, *words, env={"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize("driver", [12000, 12040, 13000])
def test_plans_fit_green_contexts_and_mig_slices(run_program, driver):
    assert "FAILED" not in run_program("slices", driver)


@pytest.mark.parametrize("program", ROUNDS)
def test_careless_calls_are_refused_without_a_fault(run_program, tmp_path, program):
    summary = run_program(program, ROUNDS[program], tmp_path / "rules")
    succeeded, refused, failed = map(int, re.findall(r"\d+", summary))
    assert failed == 0 and min(succeeded, refused) > ROUNDS[program]
