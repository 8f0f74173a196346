"""The ninja build, with compilers that stand in for the real ones."""

import subprocess

import pytest
from support.fake_toolchain import Sandbox, edit_in_the_past

from octile_gen.build.toolchain import find_cuda
from octile_gen.cli import main
from octile_gen.errors import GeneratorError

ONLY = ("--only", "collective*")


def test_only_what_includes_a_changed_header_is_rebuilt(whole_sandbox):
    sandbox = whole_sandbox
    sandbox.generate(*ONLY)
    sandbox.take_outputs()
    (sandbox.include / "octile.h").touch()
    sandbox.generate(*ONLY)
    assert sandbox.take_outputs() == []
    edit_in_the_past(sandbox.include.parent / "src/host/catalog.hpp")
    sandbox.generate(*ONLY)
    assert set(sandbox.take_outputs()) == {
        "obj/src/catalog.cpp.o",
        "obj/src/api/catalog.cpp.o",
        "liboctile.so.tmp",
    }


def test_a_copied_folder_rebuilds_only_what_differs(sandbox, tmp_path):
    sandbox.generate(*ONLY)
    sandbox.take_outputs()
    copy = tmp_path / "copy"
    subprocess.run(["cp", "-r", sandbox.emitted, copy], check=True)
    assert "Building" not in sandbox.generate(*ONLY, "--out", copy).stderr
    assert sandbox.take_outputs() == []
    (copy / "build/obj/src/catalog.cpp.o").write_bytes(b"torn")
    sandbox.generate(*ONLY, "--out", copy)
    assert sandbox.take_outputs() == ["obj/src/catalog.cpp.o", "liboctile.so.tmp"]


def test_a_change_that_is_undone_after_a_killed_build_is_rebuilt(sandbox):
    sandbox.generate(*ONLY)
    header = sandbox.include.parent / "src/host/catalog.hpp"
    original = header.read_bytes()
    edit_in_the_past(header)
    record = sandbox.emitted / "build/.octile-times"
    sandbox.before_compiling('cp .octile-times "$FAKE/midway"')
    sandbox.generate(*ONLY)
    record.write_bytes((sandbox.fake / "midway").read_bytes())
    sandbox.take_outputs()
    header.write_bytes(original)
    sandbox.generate(*ONLY)
    assert "obj/src/catalog.cpp.o" in sandbox.take_outputs()


def test_another_cutlass_rebuilds_the_kernels_but_not_the_host_code(sandbox):
    sandbox.generate(*ONLY)
    kernels = {output for output in sandbox.take_outputs() if output.endswith(".cu.o")}
    edit_in_the_past(sandbox.fake / "cutlass/include/cutlass/version.h")
    sandbox.generate(*ONLY)
    assert kernels and set(sandbox.take_outputs()) == kernels | {"liboctile.so.tmp"}


def test_a_damaged_library_is_linked_again(sandbox):
    sandbox.generate(*ONLY)
    library = sandbox.emitted / "build/liboctile.so"
    library.write_bytes(b"")
    sandbox.generate(*ONLY)
    assert library.stat().st_size > 0


def test_a_failed_build_keeps_the_library_and_compiles_its_torn_object_again(sandbox):
    sandbox.generate(*ONLY)
    edit_in_the_past(sandbox.include / "octile/gemm/collective/gemm.cuh")
    sandbox.before_compiling(': > "$out"; echo No space left on device; exit 1')
    assert "No space left on device" in sandbox.generate(*ONLY, status=1).stderr
    assert (sandbox.emitted / "build/liboctile.so").stat().st_size > 0
    sandbox.before_compiling("")
    sandbox.generate(*ONLY)
    assert all(path.stat().st_size for path in sandbox.emitted.glob("build/obj/src/*.o"))


def test_odd_paths_reach_neither_ninja_nor_a_shell(tmp_path):
    odd = "a b $HOME ;touch ran& 'é字\""
    sandbox = Sandbox(tmp_path / f"{odd} $(touch ran)")
    sandbox.generate(*ONLY, "--out", tmp_path / odd, "--prefix", tmp_path / "a (b) é")
    assert (tmp_path / "a (b) é/lib/liboctile.so").is_file()
    assert (tmp_path / "a (b) é/share/doc/octile/LICENSE").is_file()
    assert "HOME" not in (tmp_path / odd / "build/build.ninja").read_text()
    assert not list(tmp_path.rglob("ran"))


@pytest.mark.parametrize("name", ["$(touch ran)", "`touch ran`", "${HOME}", '\\";touch ran;\\"'])
def test_a_path_that_nvcc_would_run_is_refused(sandbox, tmp_path, name, monkeypatch):
    """nvcc resolves links, and puts the source's whole path into a shell's command."""
    (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to(name)
    refusal = sandbox.generate(*ONLY, "--out", tmp_path / "link", status=1).stderr
    assert "to a shell; name another with --out" in refusal and not sandbox.take_outputs()
    monkeypatch.setenv("TMPDIR", str(tmp_path / name))
    with pytest.raises(GeneratorError, match=r"TMPDIR is .* to a shell"):
        find_cuda()


def test_a_cache_or_a_compiler_that_nvcc_would_run_is_refused(sandbox, tmp_path):
    sandbox.environment["OCTILE_CACHE_DIR"] = str(tmp_path / "$(touch ran)")
    assert "to a shell; name another with" in sandbox.failed_load()
    (compiler := sandbox.fake / "cuda/bin/`touch ran`").symlink_to("compiler")
    sandbox.environment["CXX"] = str(compiler)
    assert "rename the program" in sandbox.generate(*ONLY, status=1).stderr
    assert not sandbox.take_outputs()


@pytest.mark.parametrize("name", ["a$(touch ran)", "it's", "a,b", "a;b", "a&b"])
def test_a_prefix_that_its_users_could_not_name_is_refused_before_the_build(tmp_path, name, capsys):
    assert main(["--prefix", str(tmp_path / name), "--out", str(tmp_path / "out")]) == 1
    assert "choose another folder" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_two_generators_share_a_folder(sandbox):
    processes = [sandbox.start("generate.py", *ONLY) for _ in range(2)]
    results = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], results
    assert sandbox.take_outputs().count("liboctile.so.tmp") == 1


def test_a_spill_is_a_warning_and_with_strict_an_error(sandbox):
    only = ("--only", "cast*")
    sandbox.before_compiling(
        'case $source in *.cu) echo "ptxas info : Function properties for slow_kernel";'
        'echo "8 bytes stack frame, 12 bytes spill stores, 12 bytes spill loads"; esac'
    )
    assert "warning: slow_kernel spills 12 bytes" in sandbox.generate(*only).stderr
    assert "slow_kernel spills" in sandbox.generate(*only, "--strict", status=1).stderr


@pytest.mark.parametrize(
    ("variable", "remedy"),
    [("OCTILE_NVCC", "cuda-toolkit["), ("OCTILE_CUTLASS", "nvidia-cutlass"), ("CXX", "g++")],
)
def test_a_missing_tool_is_named_with_its_remedy_but_rendering_needs_none(
    sandbox, variable, remedy
):
    sandbox.environment[variable] = "/absent"
    stderr = sandbox.generate(status=1).stderr
    assert "/absent" in stderr and remedy in stderr
    sandbox.generate("--emit-only")


def test_an_old_nvcc_is_refused(sandbox):
    (sandbox.fake / "version").write_text("release 11.8, V11.8.89\n")
    assert "version 11.8.89" in sandbox.generate(status=1).stderr
