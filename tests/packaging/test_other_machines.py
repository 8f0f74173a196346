"""Drivers, compilers and caches that differ from those that a library was built with."""

import os
import shutil

import pytest
from support.fake_toolchain import Sandbox
from support.installed import run

from octile_gen.build import cache, toolchain
from octile_gen.errors import GeneratorError

DRIVER = """
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
int cuInit(unsigned flags) { return 100; }
"""


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path)


def install_driver(sandbox, version):
    folder = sandbox.fake / "driver"
    folder.mkdir(exist_ok=True)
    command = ["gcc", "-shared", f"-DVERSION={version}", "-xc", "-", "-o", folder / "libcuda.so.1"]
    run(*command, input=DRIVER)
    sandbox.environment["LD_LIBRARY_PATH"] = str(folder)


def compiler(folder, version, otherwise="false"):
    path = folder / "bin/g++"
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        f'#!/bin/sh\n[ "$1" = --version ] && exec echo "{version}"\nexec "{otherwise}" "$@"\n'
    )
    path.chmod(0o755)
    return str(path)


def use_gxx(sandbox, version):
    fake = sandbox.environment["OCTILE_NVCC"]
    sandbox.environment["CXX"] = compiler(sandbox.fake, f"g++ (GCC) {version}", fake)


def doctor_on_driver(sandbox):
    report = sandbox.python("-m", "octile", "doctor", status=1).stdout  # there is no card
    return next(line for line in report.splitlines() if line.split()[1] == "driver")


def test_doctor_compares_the_driver_with_the_library_and_needs_no_nvcc(sandbox, build):
    sandbox.environment |= {"OCTILE_LIBRARY": str(build / "liboctile.so"), "OCTILE_NVCC": "/absent"}
    major = int((build / "toolchain/host.txt").read_text().split()[1].partition(".")[0])
    install_driver(sandbox, (major - 1) * 1000 + 40)
    line = doctor_on_driver(sandbox)
    assert line.startswith("FIX") and f"the library needs a driver for CUDA {major}" in line
    assert f"is for CUDA {major - 1}.4" in line
    # An nvcc that is too new doesn't matter, since nothing is to be built.
    install_driver(sandbox, major * 1000)
    sandbox.environment["OCTILE_NVCC"] = sandbox.environment["CXX"]
    (sandbox.fake / "version").write_text("release 99.0, V99.0.1\n")
    assert doctor_on_driver(sandbox).startswith("ok")


def test_a_build_that_the_driver_cannot_run_warns_before_it_compiles(sandbox):
    install_driver(sandbox, 12040)
    sandbox.before_compiling("exit 1")
    complaint = "a build with nvcc 13.0.88 needs a driver for CUDA 13"
    assert complaint in doctor_on_driver(sandbox)
    first_use = ("-c", "import octile; octile.kernels()")
    for command in (("generate.py", "--only", "cast*"), first_use):
        stderr = sandbox.python(*command, status=1).stderr
        assert stderr.startswith(f"warning: {complaint}") and "CUDA 12.4" in stderr
    install_driver(sandbox, 13000)
    assert "warning" not in sandbox.python(*first_use, status=1).stderr


def test_a_warm_cache_serves_other_compilers(sandbox, monkeypatch):
    use_gxx(sandbox, "12.2.0")
    library = sandbox.load()
    sandbox.take_outputs()
    use_gxx(sandbox, "12.2.1 20230201")
    assert sandbox.load() == library

    # Another major version gets its own entry, but only if one can be written. Permissions
    # don't stop root, so a folder stands in the lock's way.
    use_gxx(sandbox, "13.1.0")
    lock = sandbox.cache / ".octile-lock"
    lock.unlink(missing_ok=True)
    lock.mkdir()
    assert sandbox.load() == library
    assert sandbox.take_outputs() == []

    # `doctor` only looks, so it goes by the folder's permissions.
    for name, value in sandbox.environment.items():
        monkeypatch.setenv(name, value)
    assert cache.find() is None
    monkeypatch.setattr(
        cache.os, "access", lambda path, mode, real=os.access: mode != os.W_OK and real(path, mode)
    )
    assert cache.find() == library

    shutil.rmtree(library.parent)
    assert "cannot write to the cache" in sandbox.failed_load()


@pytest.mark.parametrize(
    ("version", "refused"),
    [
        ("g++ (GCC) 8.5.0 20210514 (Red Hat 8.5.0-22)", 8),
        ("x86_64-linux-gnu-g++-10 (Debian 10.2.1-6) 10.2.1 20210110", 10),
        ("g++ (Ubuntu 11.4.0-1ubuntu1~22.04) 11.4.0", None),
        ("Debian clang version 14.0.6", None),
    ],
)
def test_an_old_gxx_is_refused_with_the_minimum(tmp_path, monkeypatch, version, refused):
    monkeypatch.setenv("CXX", compiler(tmp_path, version))
    if refused:
        with pytest.raises(GeneratorError, match=rf"is g\+\+ {refused}, .* needs g\+\+ 11"):
            toolchain.find_cxx()
    else:
        assert toolchain.find_cxx().version == version
