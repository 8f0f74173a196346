"""Hands the library to C and C++ projects: installed, or as sources that CMake builds."""

from pathlib import Path
from typing import Any

from octile_gen import locations
from octile_gen.build import toolchain
from octile_gen.build.folder import sync, write_if_changed
from octile_gen.build.render import Project, compiled_units, render
from octile_gen.errors import GeneratorError
from octile_templates import STUBS

# CMake, make, pkg-config or the linker's options give each of these a meaning.
SPECIAL_IN_BUILD_FILES = "\"#$'*,:;<>?[\\]`|\t\n\r"


def check_prefix(prefix: Path) -> None:
    # pkg-config prints a variable with its & unescaped, into a command of a Makefile.
    if found := [each for each in str(prefix.absolute()) if each in f"{SPECIAL_IN_BUILD_FILES}&"]:
        raise GeneratorError(
            f"--prefix is {str(prefix.absolute())!r}, and CMake and pkg-config can't take its "
            f"{found[0]!r}; choose another folder"
        )


def _render(name: str, **context: Any) -> bytes:
    return render(f"package/{name}.j2", "#", special=SPECIAL_IN_BUILD_FILES, **context)


def _package_files() -> dict[str, bytes]:
    """The licence and the files that describe an installed library, by their path in the prefix."""
    rendered = (
        "lib/cmake/octile/octile-config.cmake",
        "lib/cmake/octile/octile-config-version.cmake",
        "lib/pkgconfig/octile.pc",
    )
    files = {target: _render(Path(target).name) for target in rendered}
    return files | {"share/doc/octile/LICENSE": (STUBS / "package/LICENSE").read_bytes()}


def install(build_folder: Path, prefix: Path) -> None:
    """The installed files name no absolute path, so the prefix can be moved."""
    copies = {
        "include/octile.h": "include/octile.h",
        f"lib/{locations.SONAME}": locations.SHARED_LIBRARY,
        f"lib/{locations.STATIC_LIBRARY}": locations.STATIC_LIBRARY,
        # The static library must be linked with the runtime that it was compiled against.
        "lib/octile/libcudart_static.a": "toolchain/libcudart_static.a",
    }
    for target, source in copies.items():
        write_if_changed(prefix / target, (build_folder / source).read_bytes())
    link = prefix / "lib" / locations.SHARED_LIBRARY
    link.unlink(missing_ok=True)
    link.symlink_to(locations.SONAME)
    for target, content in _package_files().items():
        write_if_changed(prefix / target, content)


def export(project: Project, folder: Path) -> None:
    """The files name no absolute path, so the folder can be moved or checked in."""
    files = project.files | locations.cpp_files()
    del files["build.ninja"]
    package = _package_files()
    del package["lib/cmake/octile/octile-config.cmake"]  # CMake writes its own
    files |= {Path(target).name: content for target, content in package.items()}
    files["CMakeLists.txt"] = _render(
        "CMakeLists.txt",
        units=compiled_units(project.sources),
        package_files=package,
        oldest_nvcc=".".join(map(str, toolchain.OLDEST_NVCC)),
        oldest_cutlass=".".join(map(str, toolchain.OLDEST_CUTLASS)),
        oldest_gxx=toolchain.OLDEST_GXX,
    )
    sync(folder, files)
