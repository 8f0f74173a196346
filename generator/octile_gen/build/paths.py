"""Refuses the paths that a build tool would misread, or run as a command."""

import re
from pathlib import Path

from octile_gen.errors import GeneratorError

# nvcc runs its steps through a shell, with each source's real path between double quotes.
_READ_BY_NVCC = re.compile(r'`|\$[({\[]|\\["\\]|[\x00-\x1f]')
# CMake, make, pkg-config or the linker's options give each of these a meaning.
SPECIAL_IN_BUILD_FILES = "\"#$'*,:;<>?[\\]`|\t\n\r"


def check_for_nvcc(path: Path | str, role: str, remedy: str) -> None:
    if found := _READ_BY_NVCC.search(str(path)):
        raise GeneratorError(
            f"{role} is {str(path)!r}, and nvcc would pass its {found[0]!r} to a shell; {remedy}"
        )


def check_prefix(prefix: Path) -> None:
    # pkg-config prints a variable with its & unescaped, into a command of a Makefile.
    if found := [each for each in str(prefix.absolute()) if each in f"{SPECIAL_IN_BUILD_FILES}&"]:
        raise GeneratorError(
            f"--prefix is {str(prefix.absolute())!r}, and CMake and pkg-config can't take its "
            f"{found[0]!r}; choose another folder"
        )
