"""Plans for a card that another process described, until this one starts CUDA."""

import ctypes
import os
import sys

import pytest
from support.installed import run

from octile._native import abi, card

# It notes each process whose CUDA runtime asks. That finds it too old, so an H100 stands in.
DRIVER = """
#include <stdio.h>
#include <unistd.h>
static int started;
int cuInit(unsigned flags) { started = 1; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return started ? 0 : 3; }
int cuDriverGetVersion(int* version) {
  FILE* log = fopen(LOG, "a");
  fprintf(log, "%d\\n", getpid());
  fclose(log);
  *version = 1000;
  return 0;
}
"""
SCRIPT = """
import ctypes, os, sys, warnings
import octile
from octile._native import abi

def asked_the_driver():
    return str(os.getpid()) in open(sys.argv[1]).read().split()

h100 = octile.explain(4096, 4096, 4096)
octile.explain_moe(16, 8, 512, 256, 2)
assert open(sys.argv[1]).read() and not asked_the_driver()

small = abi.Card(16, 4, 4e5, b"A slice")
abi.check(abi.library().octile_assume_card(ctypes.byref(small)))
assert octile.explain(4096, 4096, 4096).estimated_us > 4 * h100.estimated_us
assert b"not on A slice with 16" in abi.library().octile_rules_warnings()
assert not asked_the_driver()

ctypes.CDLL("libcuda.so.1").cuInit(0)
assert octile.explain(4096, 4096, 4096) == h100 and asked_the_driver()
"""


def described_here():
    here = abi.Card()
    abi.check(abi.library().octile_describe_card(ctypes.byref(here)))
    return here


def test_only_another_process_asks_the_driver_until_this_one_starts_it(tmp_path):
    log, rules = tmp_path / "log", tmp_path / "h100.rules"
    rules.write_text("octile-rules 1\ncard NVIDIA H100 80GB HBM3\nsms 132\n")
    flags = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f'-DLOG="{log}"'
    run("gcc", *flags, "-xc", "-", "-o", tmp_path / "libcuda.so.1", input=DRIVER)
    paths = {"LD_LIBRARY_PATH": tmp_path, "PYTHONPATH": os.pathsep.join(sys.path)}
    run(sys.executable, "-c", SCRIPT, log, env=os.environ | paths | {"OCTILE_RULES": rules})


def test_another_process_describes_the_same_card():
    elsewhere = card.describe_elsewhere(abi.library()._name, ctypes.sizeof(abi.Card))
    assert elsewhere == bytes(described_here())


@pytest.mark.parametrize("executable", [None, "/absent", "/bin/true"])
def test_without_an_interpreter_there_is_no_description(executable, monkeypatch):
    monkeypatch.setattr(sys, "executable", executable)
    assert card.describe_elsewhere(abi.library()._name, ctypes.sizeof(abi.Card)) is None


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("size", 8),
        ("sm_count", 0),
        ("max_cluster", 9),
        ("memory_bytes_per_us", float("nan")),
        ("name", b"x" * 256),
    ],
)
def test_an_impossible_card_is_refused(field, value):
    before, wrong = bytes(described_here()), described_here()
    setattr(wrong, field, value)
    with pytest.raises(ValueError, match=field):
        abi.check(abi.library().octile_assume_card(ctypes.byref(wrong)))
    assert bytes(described_here()) == before
