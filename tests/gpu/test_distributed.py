"""Tensor parallelism and FSDP2: on two CPU ranks over loopback, and on one GPU rank."""

import pytest
import torch
from support.processes import collect_reports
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
    return collect_reports(["support.ranks", device, str(count)], device, count, folder, 120)


@pytest.mark.parametrize("check", CHECKS)
def test_every_rank_passes(reports, check):
    by_rank, output = reports
    for rank, faults in enumerate(by_rank):
        assert check in faults, f"rank {rank} ended early:\n{output}"
        if faults[check]:
            pytest.fail(f"rank {rank}:\n{faults[check]}", pytrace=False)
