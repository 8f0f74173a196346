"""The host code behind octile.h, under AddressSanitizer and UBSan, on a pretend card."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.installed import build_folder, run

from octile_gen.build.ninja import default_jobs

HERE = Path(__file__).parent / "abi"
FLAGS = ("-std=c++17", "-g1", "-fsanitize=address,undefined,float-cast-overflow")
ROUNDS = 100_000


def test_careless_calls_are_refused_without_a_fault(tmp_path):
    build = build_folder(tmp_path / "library")
    units = re.findall(r"^build (\S+): (cpp|cu) (\S+)", (build / "build.ninja").read_text(), re.M)
    kernels = [output for output, rule, _ in units if rule == "cu"]
    sources = [source for _, rule, source in units if rule == "cpp"] + sorted(HERE.glob("*.cpp"))
    objects = [tmp_path / f"{index}.o" for index in range(len(sources))]

    def compile_one(source, output):
        includes = ("-Iinclude", "-Isrc", "-isystem", "toolchain/cuda")
        fatal = "-fno-sanitize-recover=all"
        run("g++", *FLAGS, fatal, *includes, "-c", source, "-o", output, cwd=build)

    with ThreadPoolExecutor(default_jobs()) as pool:
        list(pool.map(compile_one, sources, objects))
    pretended = set(re.findall(r"__wrap_(\w+)", (HERE / "pretend_card.cpp").read_text()))
    libraries = ("toolchain/libcudart_static.a", "-ldl", "-lrt", "-pthread")
    wraps = [f"-Wl,--wrap={name}" for name in pretended]
    run("g++", *FLAGS, *objects, *kernels, *libraries, *wraps, "-o", tmp_path / "abi", cwd=build)

    # A call that is not pretended must find no real card: the addresses are made up.
    summary = run(tmp_path / "abi", ROUNDS, tmp_path / "rules", env={"CUDA_VISIBLE_DEVICES": ""})
    succeeded, refused, failed = map(int, re.findall(r"\d+", summary))
    assert failed == 0 and succeeded > ROUNDS and refused > ROUNDS
