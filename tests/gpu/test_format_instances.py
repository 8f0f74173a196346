"""Every instance that unpacks MX weights, and every other on per-row scales, forced."""

import pytest
import torch
from support.format_instances import (
    collective_cases,
    direct_mxfp4_cases,
    mx_cases,
    mx_layer_case,
    per_row_cases,
    per_row_layer_cases,
)
from support.gemm_cases import Case, GemmTensors, check_all
from support.gemm_instances import dense_case, each_instance, gemm_instances, mx_instances
from support.gpu import why_no_gpu
from support.moe_instances import layer_instances
from support.tensors import assert_same_bits, bits

from octile import Options


def listed(instances):
    return [] if why_no_gpu() else instances()  # listing them could build the library


@each_instance(listed(mx_instances))
def test_mx_instances(kernel):
    check_all([*mx_cases(kernel), mx_layer_case(kernel)], "cuda")


@each_instance(listed(gemm_instances))
def test_per_row_scales(kernel):
    check_all((per_row_cases if kernel.family == "tuned" else collective_cases)(kernel), "cuda")


@each_instance(listed(layer_instances))
def test_per_row_scales_in_instances_that_fuse_or_gather(kernel):
    check_all(per_row_layer_cases(kernel), "cuda")


def test_per_row_scales_in_the_direct_layer():
    check_all(per_row_layer_cases(), "cuda")


def test_mxfp4_in_the_direct_layer():
    check_all(direct_mxfp4_cases(), "cuda")


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4"])
def test_a_forced_fp8_instance_gets_mx_operands_folded(name):
    kernels = {
        (kernel.family, kernel.manifest.get("form")): kernel
        for kernel in gemm_instances()
        if [1, 1] in kernel.manifest["granularities"]
    }
    cases = [dense_case(kernel, (1, 1), "data_parallel") for kernel in kernels.values()]
    check_all([case.but(formats=("mxfp8", name)) for case in cases], "cuda")


@pytest.mark.parametrize(
    ("name", "packed"), [("mxfp8", False), ("mxfp4", False), ("mxfp4", True), ("per_row", False)]
)
def test_stages_that_arrive_just_in_time(name, packed):
    """Weights that outsize L2 show races. Instances also agree bit for bit while K is whole."""
    problem = GemmTensors(Case(48, 12288, 8192, formats=(None, name), packed=packed), "cuda")
    first = problem.run(Options(batch_invariant=True)).clone()
    problem.check()
    kernels = gemm_instances(("fp8" if name == "per_row" else name,))
    kernels = [each.name for each in kernels if each.family == "tuned" and "e4m3" in each.name]
    for kernel in kernels[:: 4 if name == "per_row" else 1]:
        options = Options(kernel=kernel, schedule="data_parallel")
        assert_same_bits(problem.run(options), first, kernel)
        runs = torch.stack([(bits(problem.run(options)) != bits(first)).any() for _ in range(100)])
        assert not runs.any(), f"{kernel} changed in {int(runs.sum())} of 100 runs"
