"""The real DeepGEMM, where it is installed, for the names that Octile lacks."""

import functools
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

_NAME, _IN_VLLM = "deep_gemm", "vllm.third_party.deep_gemm"
_settings: dict[str, object] = {}  # the last value given to each of its setters


def find() -> importlib.machinery.ModuleSpec | None:
    """Finds a package named deep_gemm, and so passes over the file that switches to Octile."""
    specs = (importlib.machinery.PathFinder.find_spec(_NAME, [folder]) for folder in sys.path)
    return next(
        (spec for spec in specs if spec and spec.loader and spec.submodule_search_locations), None
    )


def getter(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for one of Octile's modules, such as "octile.deep_gemm.utils"."""
    path = module.split(".")[2:]

    def get(name: str) -> Any:
        lacks = f"module {module!r} has no attribute {name!r}"
        if name.startswith("__"):  # what inspect, pickle and their like probe for
            raise AttributeError(lacks)
        original = load()
        if isinstance(original, str):
            raise AttributeError(f"{lacks}, and {original}")
        return getattr(functools.reduce(getattr, path, original), name)

    return get


def pass_on(setter: str, value: object) -> None:
    """Its grouped kernels read the same rows as Octile's, so both need the same settings."""
    _settings[setter] = value
    if load.cache_info().currsize:
        _apply(load())


@functools.cache
def load() -> ModuleType | str:
    """The package, or why there is none."""
    try:
        if spec := find():
            original = _import_beside_ours(spec)
        elif (vllm := sys.modules.get("vllm")) and Path(
            vllm.__path__[0], "third_party", _NAME
        ).is_dir():
            original = importlib.import_module(_IN_VLLM)
        else:
            return "DeepGEMM is not installed"
    except Exception as error:  # it asserts that there is a CUDA toolkit, among other things
        return f"DeepGEMM could not be imported: {error!r}"
    _apply(original)
    return original


def _import_beside_ours(spec: importlib.machinery.ModuleSpec) -> ModuleType:
    """DeepGEMM imports its parts by name, so Octile's leave `sys.modules` meanwhile."""
    names = [name for name in sys.modules if name.partition(".")[0] == _NAME]
    ours = {name: sys.modules[name] for name in names if not _is_original(sys.modules[name])}
    for name in ours:
        del sys.modules[name]
    try:
        return sys.modules.get(_NAME) or _execute(spec)
    finally:
        sys.modules.update(ours)


def _is_original(module: ModuleType | None) -> bool:
    return module is not None and not module.__name__.startswith("octile.")


def _execute(spec: importlib.machinery.ModuleSpec) -> ModuleType:
    assert spec.loader is not None
    sys.modules[_NAME] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[_NAME]
        raise
    return module


def _apply(original: ModuleType | str) -> None:
    for setter, value in _settings.items():
        if hasattr(original, setter):
            getattr(original, setter)(value)
