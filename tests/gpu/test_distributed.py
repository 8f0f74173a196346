"""Tensor parallelism and FSDP2: on two CPU ranks over loopback, and on one GPU rank."""

import json
import os
import subprocess
import sys

import pytest
import torch
from support.ranks import CHECKS

RANKS = {"cpu": 2, "cuda": 1}
pytestmark = pytest.mark.skipif(
    torch.__version__ < "2.11",
    reason="PyTorch 2.8 unfreezes what it shards, and on gloo it sums what it should average",
)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def reports(device, tmp_path_factory):
    """What each rank found, and all that they printed. One start serves every check."""
    folder, count = tmp_path_factory.mktemp("ranks"), RANKS[device]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-m", "support.ranks", device, str(count), folder]
    try:
        output = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=120
        ).stderr
    except subprocess.TimeoutExpired as error:
        output = f"{error}\n{error.stderr}"
    files = [folder / f"{rank}.json" for rank in range(count)]
    return [json.loads(file.read_text()) if file.exists() else {} for file in files], output


@pytest.mark.parametrize("check", CHECKS)
def test_every_rank_passes(reports, check):
    by_rank, output = reports
    for rank, faults in enumerate(by_rank):
        assert check in faults, f"rank {rank} ended early:\n{output}"
        if faults[check]:
            pytest.fail(f"rank {rank}:\n{faults[check]}", pytrace=False)
