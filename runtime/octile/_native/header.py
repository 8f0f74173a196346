"""Reads the structs of octile.h as ctypes classes, so that they are declared in one place."""

import ctypes
import re
from typing import Any

import octile_templates

_TEXT = (octile_templates.INCLUDE / "octile.h").read_text(encoding="utf-8")
_CODE = re.sub(r"/\*.*?\*/", "", _TEXT, flags=re.DOTALL)
_BODIES = dict(re.findall(r"typedef struct (\w+) \{(.*?)\}", _CODE, flags=re.DOTALL))
_TYPES: dict[str, Any] = {
    "char": ctypes.c_char,
    "char*": ctypes.c_char_p,
    "double": ctypes.c_double,
    "float": ctypes.c_float,
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
}


class _Sized(ctypes.Structure):
    """A struct whose first field is its own size. The constructor takes only the other fields."""

    def __init__(self, *values: Any, **named: Any) -> None:
        super().__init__(ctypes.sizeof(self), *values, **named)


def read_struct(name: str) -> type[Any]:
    """The class of a struct. Those that it contains must have been read before."""
    fields = []
    for declaration in _BODIES[name].split(";")[:-1]:  # such as "const void* data", "int64_t m, n"
        kind, names = declaration.strip().removeprefix("const ").split(maxsplit=1)
        ctype = _TYPES.get(kind, ctypes.c_void_p) if kind.endswith("*") else _TYPES[kind]
        for field, length in re.findall(r"(\w+)(?:\[(\d+)\])?", names):
            fields.append((field, ctype * int(length) if length else ctype))
    base = _Sized if fields[0][0] == "size" else ctypes.Structure
    _TYPES[name] = struct = type(name, (base,), {"_fields_": fields})
    return struct
