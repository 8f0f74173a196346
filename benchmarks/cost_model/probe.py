"""Asks the library's own cost code about samples, through probe.cpp."""

import ctypes
import os
import subprocess
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from benchmarks.cost_model.samples import PEAK_BYTES_PER_US, ZERO_POINTS, Array
from octile_gen.catalog.formats import FORMATS
from octile_gen.locations import STATIC_LIBRARY
from octile_gen.rules.costs import Costs
from octile_gen.rules.files import RuleFile

BUILD = Path(__file__).resolve().parents[2] / "emitted/build"
_FLAGS = "-std=c++17 -O1 -shared -fPIC -Iinclude -Isrc -isystem toolchain/cuda"
_LIBRARIES = f"{STATIC_LIBRARY} toolchain/libcudart_static.a -ldl -lrt -pthread -Wl,--no-undefined"


def compile_probe(build: Path) -> ctypes.CDLL:
    """A private copy of the library in `build`, whose constants can be changed."""
    if not (build / STATIC_LIBRARY).is_file():
        raise ValueError(f"{build} has no {STATIC_LIBRARY}; run `python generate.py` first")
    names = sorted({name for constants in Costs.read().layers.values() for name in constants})
    constants = "-DLAYER_CONSTANTS=" + " ".join(f"CONSTANT({name})" for name in names)
    compiler, source = os.environ.get("CXX") or "g++", Path(__file__).resolve().with_suffix(".cpp")
    with tempfile.TemporaryDirectory() as folder:
        files = [str(source), "-o", path := f"{folder}/probe.so"]
        command = [compiler, *_FLAGS.split(), constants, *files, *_LIBRARIES.split()]
        if subprocess.run(command, cwd=build, check=False).returncode:
            raise ValueError(f"{source} does not build against {build}; run `python generate.py`")
        library = ctypes.CDLL(path)
    library.open_samples.restype = ctypes.c_void_p
    return library


class Probe:
    """Its results have a row for each rule of the file, with NaN where the library has none."""

    def __init__(self, library: ctypes.CDLL, file: RuleFile) -> None:
        text, rate = str(file), ctypes.c_double(PEAK_BYTES_PER_US[file.card])
        self._library = library
        self._samples = ctypes.c_void_p(
            library.open_samples(text.encode(), rate, ZERO_POINTS in file.library)
        )
        self._rows = text.count("\n") + 1
        self._rules = slice(self._rows - len(file.rules), None)
        weakref.finalize(self, library.close_samples, self._samples)

    def gemm_terms(self) -> tuple[Array, Array]:
        """The cost terms, and the trees' features."""
        terms, features = (
            np.full((self._rows, ctypes.c_int.in_dll(self._library, count).value), np.nan, dtype)
            for count, dtype in (("term_count", np.float64), ("feature_count", np.float32))
        )
        self._library.gemm_terms(self._samples, terms.ctypes, features.ctypes)
        return terms[self._rules], features[self._rules].astype(np.float64)

    def layer_estimates(self, format: str, constants: Mapping[str, float]) -> Array:
        code = [*FORMATS].index(format)
        for name, value in constants.items():
            self._library.set_layer_constant(code, name.encode(), ctypes.c_double(value))
        us = np.full(self._rows, np.nan)
        self._library.layer_estimates(self._samples, us.ctypes)
        return us[self._rules]
