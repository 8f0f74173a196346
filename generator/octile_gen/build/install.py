"""Installs a built library for C and C++ programs, with a CMake package and a pkg-config file."""

from pathlib import Path

from octile_gen import locations
from octile_gen.build.folder import write_if_changed
from octile_gen.build.render import render
from octile_templates import STUBS


def package_files() -> dict[str, bytes]:
    """The licence and the files that describe an installed library, by their path in the prefix."""
    rendered = (
        "lib/cmake/octile/octile-config.cmake",
        "lib/cmake/octile/octile-config-version.cmake",
        "lib/pkgconfig/octile.pc",
    )
    files = {target: render(f"package/{Path(target).name}.j2", "#") for target in rendered}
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
    for target, content in package_files().items():
        write_if_changed(prefix / target, content)
