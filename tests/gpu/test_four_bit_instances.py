"""Every instance for packed 4-bit weights, forced."""

import pytest
import torch
from support.four_bit import CAST_LINEAR_ERROR, LINEAR_ERROR, kinds_of
from support.four_bit_cases import extreme_instances, four_bit_instances, instance_cases
from support.gemm_cases import check_all
from support.gemm_instances import each_instance
from support.gpu import why_no_gpu
from support.linear_cases import LinearCase
from support.shared_card import TENSORS
from support.tensors import bits, relative_error

import octile
from octile.formats import FORMATS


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


@each_instance(listed(extreme_instances))
def test_long_sums_of_one_sign(kernel):
    """Tensor cores cut e4m3 products off towards zero, which would lose a fifth of these sums."""
    if "tile" not in kernel.manifest:
        pytest.skip("it runs only whole layers")
    torch.manual_seed(0)
    x = torch.rand(16, 16384, device="cuda", dtype=torch.bfloat16)
    weight = FORMATS[kernel.manifest["format"]].quantize(torch.rand(256, 16384, device="cuda"))
    casts = kernel.manifest["a_dtype"] == "e4m3"
    options = octile.Options(kernel=kernel.name, splits=1, cast_input=casts)
    y = octile.quantized_linear(x, octile.pack(weight), options=options)
    error = relative_error(y, x.double() @ weight.values(torch.float64).T)
    assert error < (CAST_LINEAR_ERROR if casts else LINEAR_ERROR)
