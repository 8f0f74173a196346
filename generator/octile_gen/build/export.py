"""Writes a source tree that another project builds with CMake and nvcc, without Python."""

from pathlib import Path

from octile_gen import locations
from octile_gen.build import toolchain
from octile_gen.build.folder import sync
from octile_gen.build.install import package_files
from octile_gen.build.render import Project, compiled_units, render


def export(project: Project, folder: Path) -> None:
    """The files name no absolute path, so the folder can be moved or checked in."""
    files = project.files | locations.cpp_files()
    del files["build.ninja"]
    package = package_files()
    del package["lib/cmake/octile/octile-config.cmake"]  # CMake writes its own
    files |= {Path(target).name: content for target, content in package.items()}
    files["CMakeLists.txt"] = render(
        "package/CMakeLists.txt.j2",
        "#",
        units=compiled_units(project.sources),
        package_files=package,
        oldest_nvcc=".".join(map(str, toolchain.OLDEST_NVCC)),
        oldest_cutlass=".".join(map(str, toolchain.OLDEST_CUTLASS)),
        oldest_gxx=toolchain.OLDEST_GXX,
    )
    sync(folder, files)
