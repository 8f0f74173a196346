"""Every instance for packed 4-bit weights, forced."""

import pytest
from support.four_bit import kinds_of
from support.four_bit_cases import extreme_instances, four_bit_instances, instance_cases
from support.gemm_cases import check_all
from support.gemm_instances import each_instance
from support.gpu import why_no_gpu
from support.linear_cases import LinearCase
from support.shared_card import TENSORS
from support.tensors import bits


def listed(instances):
    return [] if why_no_gpu() else instances()  # listing them could build the library


@each_instance(listed(four_bit_instances))
def test_instances(kernel):
    check_all(instance_cases(kernel), "cuda")


@each_instance(listed(extreme_instances))
def test_stages_that_arrive_just_in_time(kernel):
    """Weights that outsize L2 show races."""
    first = instance_cases(kernel)[0]
    kind, is_linear = kinds_of(kernel.manifest["format"])[-1], isinstance(first, LinearCase)
    if is_linear:
        case = first.but(m=13 if kernel.family == "streaming" else 200, n=16384, k=8192, kind=kind)
    else:
        case = first.but(
            tokens=4, experts=48, hidden=2048, inner=1024, top_k=8, formats=(kind, kind)
        )
    problem = TENSORS[type(case)](case, "cuda")
    expected = bits(problem.run()).clone()
    problem.check()
    changed = sum((bits(problem.call()) != expected).any() for _ in range(100))
    assert not changed, f"{case} changed in {int(changed)} of 100 runs"


@pytest.mark.parametrize("device", ["cpu"])
def test_the_library_takes_each_instances_cases(device):
    """Cases that it refuses are left out, which must not leave an instance untested."""
    for kernel in four_bit_instances():
        cases = instance_cases(kernel)
        linears = sum(isinstance(case, LinearCase) for case in cases)
        runs_linears = "tile" in kernel.manifest
        runs_layers = kernel.family == "mixed" or not runs_linears
        assert linears >= 8 * runs_linears and len(cases) - linears >= 7 * runs_layers, kernel
    check_all(instance_cases(four_bit_instances()[0])[::5], device)
