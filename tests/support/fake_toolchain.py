"""A copy of the sources with compilers that take milliseconds, for tests of the build itself."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCE_ROOTS = ("generator", "templates", "runtime")

# Stands for nvcc and g++. It logs each output, writes real depfiles, and obeys $FAKE/before.
COMPILER = r"""#!/bin/sh
case "$1" in
  --version) cat "$FAKE/version"; exit ;;
  --dryrun) echo "#\$ TOP=$FAKE/cuda"; exit ;;
esac
while [ $# -gt 0 ]; do
  case "$1" in -o) out=$2 ;; -c) source=$2 ;; -MF) depfile=$2 ;; esac
  shift
done
echo "$out" >> "$FAKE/log"
. "$FAKE/before"
if [ -z "$source" ]; then exec cp "$FAKE/library.so" "$out"; fi
gcc -MM -MG -MT "$out" -MF "$depfile" -nostdinc -w -Iinclude -Isrc -x c++ "$source" 2> /dev/null
cp "$source" "$out"
"""
LIBRARY = """
const char* octile_version(void) { return "fake"; }
int octile_cuda_version(void) { return 13000; }
long octile_kernel_count(void) { return 7; }
"""
LOAD = "from octile._native.library import load; print(load()._name)"


def clean_environment():
    unwanted = ("OCTILE_", "PYTHONPATH", "CUDA_HOME")
    return {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}


def copy_sources(target):
    for root in SOURCE_ROOTS:
        shutil.copytree(ROOT / root, target / root, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "generate.py", target)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


class Sandbox:
    def __init__(self, folder):
        self.checkout, self.cache, self.fake = (folder / name for name in ("repo", "cache", "fake"))
        self.emitted = self.checkout / "emitted"
        self.include = self.checkout / "templates/octile_templates/include"
        copy_sources(self.checkout)
        for name in ("log", "cuda/include/cuda_runtime_api.h", "cuda/lib/libcudart_static.a"):
            write(self.fake / name, "")
        write(self.fake / "version", "release 13.0, V13.0.88\n")
        write(
            self.fake / "cutlass/include/cutlass/version.h",
            "#define CUTLASS_MAJOR 4\n#define CUTLASS_MINOR 2\n#define CUTLASS_PATCH 0\n",
        )
        compiler = self.fake / "cuda/bin/compiler"
        write(compiler, COMPILER)
        compiler.chmod(0o755)
        self.before_compiling("")
        link = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", self.fake / "library.so"]
        subprocess.run(link, input=LIBRARY, text=True, check=True)
        self.environment = clean_environment() | {
            "FAKE": str(self.fake),
            "OCTILE_NVCC": str(compiler),
            "CXX": str(compiler),
            "OCTILE_CUTLASS": str(self.fake / "cutlass"),
            "OCTILE_CACHE_DIR": str(self.cache),
            "PYTHONPATH": os.pathsep.join(str(self.checkout / root) for root in SOURCE_ROOTS),
        }

    def before_compiling(self, script):
        """Shell code that each compiler runs first, with $source and $out set."""
        write(self.fake / "before", script)

    def take_outputs(self):
        """What the compilers wrote since the last call."""
        outputs = (self.fake / "log").read_text().splitlines()
        write(self.fake / "log", "")
        return outputs

    def start(self, *arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.Popen(
            command, cwd=self.checkout, env=self.environment, **pipes, **options
        )

    def python(self, *arguments, status=0, **options):
        process = self.start(*arguments, **options)
        stdout, stderr = process.communicate(timeout=300)
        assert process.returncode == status, stdout + stderr
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def generate(self, *arguments, **options):
        result = self.python("generate.py", *arguments, **options)
        assert "Traceback" not in result.stderr
        return result

    def load(self):
        """The library that a new process loads."""
        return Path(self.python("-c", LOAD).stdout.strip())

    def failed_load(self, **options):
        """The message of the LibraryError that a new process gets."""
        stderr = self.python("-c", LOAD, status=1, **options).stderr
        _, found, message = stderr.rpartition("octile.errors.LibraryError: ")
        assert found, stderr
        return message


def edit_in_the_past(path):
    """Changes a file's content, but neither its size nor its time stamp."""
    before = path.stat()
    path.write_bytes(path.read_bytes().removesuffix(b"\n") + b" ")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
