"""A real build of the library, installed as a C programmer would have it."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from octile._native.library import find_prebuilt
from octile_gen.build.package import install
from octile_gen.build.toolchain import find_cuda, find_toolchain
from octile_gen.cli import main
from octile_gen.errors import GeneratorError
from support.fake_toolchain import ROOT

EXAMPLES = ("example", "example_static", "moe", "int4")


def run(*command, **options):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=False, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")


def build_folder(scratch):
    """The folder that built the library in use; failing that, a new build of two families."""
    found = find_prebuilt()
    if found and found.path.with_name("liboctile.a").is_file():
        return found.path.parent
    try:
        find_toolchain()
    except GeneratorError as error:
        pytest.skip(f"cannot build the library: {error}")
    assert (
        main(["--out", str(scratch), "--only", "tuned*", "--only", "cast*", "--only", "*_int4"])
        == 0
    )
    return scratch / "build"


def build_examples(build: Path, scratch: Path):
    """Builds examples/c and examples/cmake outside the checkout, and returns their programs."""
    need("make", "cmake", "pkg-config")
    install(build, scratch / "first place")
    prefix = (scratch / "first place").rename(scratch / "prefix")
    for example in ("c", "cmake"):
        ignored = shutil.ignore_patterns("build", *EXAMPLES)
        shutil.copytree(ROOT / "examples" / example, scratch / example, ignore=ignored)
    environment = os.environ | {
        "CUDA_HOME": str(find_cuda().include.parent),
        "PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig"),
    }
    for folder, command in [
        ("c", ["make"]),
        ("cmake", ["cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}"]),
        ("cmake", ["cmake", "--build", "build"]),
    ]:
        run(*command, cwd=scratch / folder, env=environment)
    return [scratch / folder / name for folder in ("c", "cmake/build") for name in EXAMPLES]
