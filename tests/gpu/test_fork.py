"""Calls that need no GPU leave CUDA uninitialized, so a child of `fork` can still start it."""

import os
import subprocess
import sys
from pathlib import Path

RULES = Path(__file__).parents[1] / "released/0.1.0/tuned.rules"
SCRIPT = """
import os, sys, traceback
import torch
import octile

torch.set_num_threads(1)

def child_works():
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if torch.ones(4, device=sys.argv[1]).sum().item() == 4 else 1)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0

for call in (
    "octile.nn.convert(torch.nn.Linear(128, 16))(torch.ones(128))",
    "octile.kernels()",
    "octile.explain(16, 4096, 7168)",
    "octile.explain_moe(16, 8, 512, 256, 2)",
    "octile.recommended_alignment(8, 128, 4096, 7168)",
):
    eval(call)
    assert not torch.cuda.is_initialized() and child_works(), call + " started CUDA"

early = octile.explain(16, 4096, 7168)
torch.ones(1, device=sys.argv[1])
assert octile.explain(16, 4096, 7168) == early, "the plan was not for this card"
"""


def test_a_forked_child_can_use_the_device(device):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OCTILE_RULES": RULES}
    command = [sys.executable, "-c", SCRIPT, device]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
