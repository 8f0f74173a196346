"""Every gemv instance in the library, forced, against float64."""

import pytest
from support.gemm_cases import check_all
from support.gemm_instances import each_instance
from support.gemv_cases import (
    format_cases,
    gemv_instances,
    layout_cases,
    random_gemv_case,
    size_cases,
)
from support.gpu import why_no_gpu

KERNELS = [] if why_no_gpu() else gemv_instances()  # listing them could build the library


@pytest.mark.parametrize("cases", [size_cases, layout_cases, format_cases])
@each_instance(KERNELS)
def test_forced(kernel, cases):
    check_all(cases(kernel), "cuda")


def test_random_problems():
    check_all([random_gemv_case(seed, KERNELS) for seed in range(60)], "cuda")
