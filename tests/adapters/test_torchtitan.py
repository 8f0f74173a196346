"""torchtitan's experts: its real modules of any release, and the real trainer of release 0.3."""

import copy
import importlib
import importlib.metadata
import logging

import pytest
import torch
from support.processes import collect_reports
from support.tensors import relative_error

import octile

pytest.importorskip("torchtitan")
RELEASE = tuple(map(int, importlib.metadata.version("torchtitan").split(".")[:2]))
FP8_ERROR = 0.085  # a gradient passes through up to seven roundings
COUNTS = (16, 0, 48, 32)


def experts_of(device):
    """A module, and its second argument."""
    counts = torch.tensor(COUNTS, device=device)
    if RELEASE < (0, 3):
        moe = importlib.import_module("torchtitan.models.moe.moe")
        module = moe.GroupedExperts(64, 48, 4, use_grouped_mm=False)
    elif RELEASE == (0, 3):
        moe = importlib.import_module("torchtitan.models.common.moe")
        module = moe.GroupedExperts.Config(dim=64, hidden_dim=48, num_experts=4).build()
    else:
        kind = importlib.import_module("torchtitan.models.common.linear").GroupedLinear
        module = kind.Config(group_size=4, in_features=64, out_features=48, num_linears=2).build()
        counts = counts.cumsum(0).int()
    torch.manual_seed(0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.125)
    return module.to(device, torch.bfloat16), counts


def test_convert_keeps_the_module_and_trains_it_in_fp8(device):
    plain, counts = experts_of(device)
    model = torch.nn.ModuleDict({"any_name": copy.deepcopy(plain), "gate": torch.nn.Linear(64, 4)})
    for _ in range(2):
        octile.nn.convert(model, trainable=True)
    converted = copy.deepcopy(model)["any_name"]
    assert type(converted) is type(plain) and type(model["gate"]) is torch.nn.Linear
    x, results = torch.randn(sum(COUNTS), 64).to(device, torch.bfloat16).requires_grad_(), []
    for module in (converted, plain):
        y = module(x, counts)
        torch.manual_seed(1)
        dy = torch.randn_like(y)
        results.append([y.detach(), *torch.autograd.grad(y, [x, *module.parameters()], dy)])
    assert all(0.02 < relative_error(*pair) < FP8_ERROR for pair in zip(*results, strict=True))


def test_experts_that_stay_are_named(caplog):
    module, _ = experts_of("cpu")
    with caplog.at_level(logging.WARNING, "octile.nn"):
        octile.nn.convert(module)
        own = {"forward": lambda self: None, "_grouped_mm": lambda self: None}
        module.__class__ = type("Adapted", (type(module),), own)
        octile.nn.convert(module, trainable=True)
    assert "only with trainable=True" in caplog.text and "a way of its own" in caplog.text


@pytest.mark.skipif(
    RELEASE != (0, 3) or torch.__version__ < "2.13",
    reason="the ranks use that release's trainer, which needs a recent PyTorch",
)
def test_the_trainer_follows_bfloat16_under_fsdp_and_expert_parallelism(device, tmp_path):
    count = 2 if device == "cpu" else 1
    command = ["support.titan_ranks", device, str(count)]
    by_rank, output = collect_reports(command, device, count, tmp_path, 180)
    for faults in by_rank:
        assert len(faults) == count and not any(faults.values()), f"{faults}\n{output}"
