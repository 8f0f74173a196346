"""Finds nvcc, the host compiler, ninja and CUTLASS."""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from octile_gen.errors import GeneratorError
from octile_gen.locations import digest, read_tree

OLDEST_NVCC = (12, 8)
OLDEST_CUTLASS = (4, 2)
OLDEST_GXX = 11  # the first whose std::from_chars reads doubles
_GET_NVCC = (
    "install a CUDA toolkit, or NVIDIA's wheels with "
    "`pip install 'cuda-toolkit[nvcc,cudart,cccl]==13.0.*'`, or set OCTILE_NVCC to an nvcc"
)
_GET_CUTLASS = (
    "run `pip install nvidia-cutlass==4.2.0.0`, or name a CUTLASS tree with --cutlass or "
    "OCTILE_CUTLASS"
)
# nvcc runs its steps through a shell, with each source's real path between double quotes.
_READ_BY_NVCC = re.compile(r'`|\$[({\[]|\\["\\]|[\x00-\x1f]')


@dataclass(frozen=True)
class Tool:
    path: Path
    version: str


@dataclass(frozen=True)
class Cuda:
    nvcc: Tool
    include: Path
    cudart: Path  # the static library

    @property
    def major(self) -> int:
        return int(self.nvcc.version.partition(".")[0])


@dataclass(frozen=True)
class Toolchain:
    cuda: Cuda
    cxx: Tool
    ninja: Tool
    cutlass: Tool  # its include folder

    def host_identity(self) -> bytes:
        return f"nvcc {self.cuda.nvcc.version}\n{self.cxx.version}\n".encode()

    def device_identity(self) -> bytes:
        return self.host_identity() + self._cutlass_identity()

    def library_identity(self) -> bytes:
        """Equal where libraries are interchangeable: an update of g++ changes no kernel."""
        cxx = _gxx_major(self.cxx.version) or self.cxx.version
        return f"nvcc {self.cuda.nvcc.version}\n{cxx}\n".encode() + self._cutlass_identity()

    def _cutlass_identity(self) -> bytes:
        content = digest(read_tree(self.cutlass.path, (".h", ".hpp", ".inl")))
        return f"CUTLASS {self.cutlass.version} {content}\n".encode()


def check_for_nvcc(path: Path | str, role: str, remedy: str) -> None:
    if found := _READ_BY_NVCC.search(str(path)):
        raise GeneratorError(
            f"{role} is {str(path)!r}, and nvcc would pass its {found[0]!r} to a shell; {remedy}"
        )


def _gxx_major(version: str) -> int | None:
    """From a line such as "g++ (Debian 12.2.0-14) 12.2.0". None for another compiler's."""
    found = re.match(r"\S+ \(.*?\) (\d+)\.\d+\.\d+", version)
    return int(found[1]) if found else None


def _output(program: Path, *arguments: str) -> str:
    try:
        result = subprocess.run(
            [program, *arguments], capture_output=True, text=True, errors="replace", check=False
        )
    except OSError as error:
        raise GeneratorError(f"cannot run {program}: {error.strerror}") from error
    if result.returncode:
        raise GeneratorError(f"`{program} {' '.join(arguments)}` failed: {result.stderr.strip()}")
    return result.stdout + result.stderr


def _in_packages(relative: str) -> Iterator[Path]:
    return (path for entry in sys.path if (path := Path(entry, relative).absolute()).exists())


def _program(name: str | Path) -> Path | None:
    found = shutil.which(name)
    return Path(found).absolute() if found else None


def _inspect_cuda(nvcc: Path) -> Cuda:
    version = re.search(r"V((\d+)\.(\d+)\.\d+)", _output(nvcc, "--version"))
    if not version:
        raise GeneratorError(f"{nvcc} does not report a CUDA version")
    if (int(version[2]), int(version[3])) < OLDEST_NVCC:
        oldest = ".".join(map(str, OLDEST_NVCC))
        raise GeneratorError(f"{nvcc} is version {version[1]}, and Octile needs {oldest} or later")
    # nvcc may be a wrapper script, so ask it where its toolkit is.
    settings = dict(re.findall(r"^#\$ (\w+)=(.*)$", _output(nvcc, "--dryrun", "-E", "a.cu"), re.M))
    top = Path(settings.get("TOP", nvcc.parents[1])).resolve()
    roots = [top / settings.get("_TARGET_DIR_", ""), top, Path("/usr")]
    for root in roots:
        folders = [root / "lib64", root / "lib", *root.glob("lib/*-linux-gnu")]
        for cudart in (folder / "libcudart_static.a" for folder in folders):
            if cudart.is_file() and (root / "include/cuda_runtime_api.h").is_file():
                return Cuda(Tool(nvcc, version[1]), root / "include", cudart)
    raise GeneratorError(f"{nvcc} has no CUDA runtime (libcudart_static.a and headers) in {top}")


def find_cuda() -> Cuda:
    """OCTILE_NVCC, or else the first usable nvcc of CUDA_HOME, PATH, the wheels and /usr/local."""
    check_for_nvcc(os.environ.get("TMPDIR", ""), "TMPDIR", "set it to another folder")
    places: list[str | Path]
    if chosen := os.environ.get("OCTILE_NVCC"):
        places = [chosen]
    else:
        homes = [Path(home, "bin/nvcc")] if (home := os.environ.get("CUDA_HOME")) else []
        wheels = _in_packages("nvidia/cu13/bin/nvcc")
        places = [*homes, "nvcc", *wheels, "/usr/local/cuda/bin/nvcc"]
    faults = []
    for nvcc in dict.fromkeys(filter(None, map(_program, places))):
        try:
            return _inspect_cuda(nvcc)
        except GeneratorError as error:
            faults.append(str(error))
    missing = f"OCTILE_NVCC is {chosen}, which is not a program" if chosen else "nvcc was not found"
    raise GeneratorError(f"{'; '.join(faults) or missing}; {_GET_NVCC}")


def find_cxx() -> Tool:
    name = os.environ.get("CXX") or "g++"
    if not (path := _program(name)):
        raise GeneratorError(
            f"the C++ compiler {shlex.quote(name)} was not found; install g++, or set CXX to the "
            "path of one compiler, without arguments"
        )
    version = _output(path, "--version").partition("\n")[0]
    if (major := _gxx_major(version)) and major < OLDEST_GXX:
        raise GeneratorError(
            f"{path} is g++ {major}, and Octile needs g++ {OLDEST_GXX} or later; install one, and "
            "set CXX to its path"
        )
    return Tool(path, version)


def find_ninja() -> Tool:
    try:
        import ninja  # its folder is not on PATH unless the environment is activated

        path = _program(Path(ninja.BIN_DIR, "ninja")) or _program("ninja")
    except ImportError:
        path = _program("ninja")
    if not path:
        raise GeneratorError("ninja was not found; run `pip install ninja`")
    return Tool(path, _output(path, "--version").strip())


def find_cutlass(tree: Path | None = None) -> Tool:
    chosen = tree or os.environ.get("OCTILE_CUTLASS")
    root = Path(chosen) if chosen else next(_in_packages("cutlass_library/source"), None)
    if root is None:
        raise GeneratorError(f"CUTLASS's headers were not found; {_GET_CUTLASS}")
    for include in (root / "include", root):
        if (header := include / "cutlass/version.h").is_file():
            numbers = re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", header.read_text())
            version = ".".join(numbers)
            if tuple(map(int, numbers)) < OLDEST_CUTLASS:
                raise GeneratorError(f"CUTLASS {version} in {root} is too old; {_GET_CUTLASS}")
            return Tool(include.resolve(), version)
    raise GeneratorError(f"{root} has no include/cutlass/version.h; {_GET_CUTLASS}")


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that this machine's driver runs, if it has one. The driver isn't started."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def driver_mismatch(subject: str, cuda_major: int) -> str | None:
    """Why this machine's driver can't run `subject`, made with that CUDA, and the remedy."""
    driver = driver_version()
    if not driver or driver[0] >= cuda_major:
        return None
    major, minor = driver
    remedy = f"install a driver for CUDA {cuda_major}"
    if major >= OLDEST_NVCC[0]:
        oldest = ".".join(map(str, max(OLDEST_NVCC, (major, 0))))
        remedy += f", or build with an nvcc {major} ({oldest} or later) named by OCTILE_NVCC"
    return (
        f"{subject} needs a driver for CUDA {cuda_major}, and this machine's is for CUDA "
        f"{major}.{minor}; {remedy}"
    )


def find_toolchain(cutlass: Path | None = None, *, warn: bool = True) -> Toolchain:
    """The tools for a build. An old driver only gets a warning: the library may run elsewhere."""
    cxx = find_cxx()  # first, since nvcc fails obscurely without one
    cuda = find_cuda()
    if warn and (fault := driver_mismatch(f"a build with nvcc {cuda.nvcc.version}", cuda.major)):
        print(f"warning: {fault}", file=sys.stderr, flush=True)
    return Toolchain(cuda, cxx, find_ninja(), find_cutlass(cutlass))
