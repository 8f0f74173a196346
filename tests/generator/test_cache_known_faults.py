"""Which library the runtime loads, and the faults of its build cache."""

import os
import resource
import signal
import time

import pytest
from support.fake_toolchain import LOAD, edit_in_the_past

from octile_gen.build.cache import KEPT_ENTRIES

LINK = "liboctile.so.tmp"


def test_eight_processes_on_a_cold_cache_build_once(sandbox):
    processes = [sandbox.start("-c", LOAD) for _ in range(8)]
    results = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [0] * 8, results
    assert len({stdout for stdout, _ in results}) == 1
    assert sum("this happens once" in stderr for _, stderr in results) == 1
    assert sandbox.take_outputs().count(LINK) == 1
    assert sandbox.load().is_relative_to(sandbox.cache)
    assert sandbox.take_outputs() == []


def test_a_killed_builder_leaves_nothing_in_the_way(sandbox):
    stuck = sandbox.fake / "stuck"
    sandbox.before_compiling('touch "$FAKE/stuck"; while [ -e "$FAKE/stuck" ]; do sleep 0.1; done')
    builder = sandbox.start("-c", LOAD)
    try:
        while not stuck.exists():
            assert builder.poll() is None, builder.communicate()
            time.sleep(0.05)
        builder.send_signal(signal.SIGKILL)  # its compilers live on
        builder.wait()
        sandbox.before_compiling("")
        assert sandbox.load().is_file()
        assert not list(sandbox.cache.glob(".octile-building-*"))
    finally:
        stuck.unlink(missing_ok=True)


@pytest.mark.parametrize("complaint", ["internal compiler error", "No space left on device"])
def test_a_failing_compiler_is_quoted_and_nothing_is_cached(sandbox, complaint):
    sandbox.before_compiling(f'case $source in *.cu) echo > "$out"; echo {complaint}; exit 1; esac')
    assert complaint in sandbox.failed_load()
    assert not [path for path in sandbox.cache.iterdir() if path.is_dir()]
    sandbox.before_compiling("")
    assert sandbox.load().is_file()


def test_a_disk_that_takes_no_more_is_named(sandbox):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    sandbox.environment["PYTHONDONTWRITEBYTECODE"] = "1"
    message = sandbox.failed_load(preexec_fn=limit_file_size)
    assert str(sandbox.cache) in message and "OCTILE_CACHE_DIR" in message
    assert not [path for path in sandbox.cache.iterdir() if path.is_dir()]
    assert sandbox.load().is_file()


def test_a_broken_entry_is_rebuilt(sandbox):
    library = sandbox.load()
    whole, stamp = library.read_bytes(), library.with_name("liboctile.stamp")
    for path, content in [(library, b""), (library, whole[:4096]), (stamp, b"[]")]:
        path.write_bytes(content)
        assert sandbox.load().read_bytes() == whole
    assert sandbox.take_outputs().count(LINK) == 4


def test_every_input_is_in_the_key_by_content(sandbox):
    libraries = [sandbox.load()]
    for path in (
        sandbox.include / "octile/common/math.hpp",
        sandbox.include.parent / "stubs/catalog.cpp.j2",
        sandbox.fake / "cutlass/include/cutlass/version.h",
    ):
        edit_in_the_past(path)
        libraries.append(sandbox.load())
    (sandbox.fake / "version").write_text("release 13.1, V13.1.1\n")
    libraries.append(sandbox.load())
    assert len(set(libraries)) == 5


def test_the_cache_is_bounded_and_removes_only_its_own_files(sandbox):
    for age in range(KEPT_ENTRIES + 2):
        stamp = sandbox.cache / f"liboctile-{age:016}-{age:016}/liboctile.stamp"
        stamp.parent.mkdir(parents=True)
        stamp.touch()
        os.utime(stamp, (1000 - age, 1000 - age))
    notes = stamp.with_name("notes.txt")
    notes.touch()
    assert sandbox.load().is_file()
    assert len(list(sandbox.cache.glob("*/liboctile.stamp"))) == KEPT_ENTRIES
    assert notes.exists()


def test_without_nvcc_only_a_warm_cache_serves(sandbox):
    nvcc = sandbox.environment["OCTILE_NVCC"]
    sandbox.environment["OCTILE_NVCC"] = "/absent/nvcc"
    assert "pip install" in sandbox.failed_load()
    sandbox.environment["OCTILE_NVCC"] = nvcc
    library = sandbox.load()
    sandbox.environment["OCTILE_NVCC"] = "/absent/nvcc"
    assert sandbox.load() == library


def test_the_checkouts_library_is_used_only_while_it_is_current(sandbox):
    sandbox.generate()
    assert sandbox.load() == sandbox.emitted / "build/liboctile.so"
    edit_in_the_past(sandbox.include / "octile.h")
    result = sandbox.python("-c", LOAD)
    assert result.stdout.startswith(str(sandbox.cache))
    assert "out of date" in result.stderr and "python generate.py" in result.stderr


def test_a_named_library_is_loaded_or_refused_and_never_replaced(sandbox):
    sandbox.environment["OCTILE_LIBRARY"] = str(sandbox.fake / "library.so")
    assert sandbox.load() == sandbox.fake / "library.so"
    for name in ("absent.so", "version", "cuda"):
        sandbox.environment["OCTILE_LIBRARY"] = str(sandbox.fake / name)
        assert "OCTILE_LIBRARY" in sandbox.failed_load()
    assert sandbox.take_outputs() == []
