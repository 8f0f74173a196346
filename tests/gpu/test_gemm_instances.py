"""Every GEMM instance in the library, forced, against float64."""

import pytest
import torch
from support.gemm_cases import Case, GemmTensors, check_all
from support.gemm_fuzz import GRANULARITIES
from support.gemm_instances import (
    dense_case,
    each_instance,
    gemm_instances,
    granularities,
    grouped_cases,
    short_k_cases,
)
from support.gpu import why_no_gpu
from support.tensors import assert_same_bits, bits

from octile import Options

KERNELS = [] if why_no_gpu() else gemm_instances()  # listing them could build the library
TUNED = [kernel for kernel in KERNELS if kernel.family == "tuned"]


def tuned_e4m3(granularity):
    return [
        kernel
        for kernel in TUNED
        if granularity in granularities(kernel) and kernel.manifest["a_dtype"] == "e4m3"
    ]


def scheduled_cases(kernel):
    return [
        dense_case(kernel, granularity, schedule)
        for granularity in granularities(kernel)
        for schedule in kernel.manifest["schedules"]
    ]


@each_instance(KERNELS)
def test_every_schedule_and_granularity(kernel):
    check_all(scheduled_cases(kernel), "cuda")


@each_instance(KERNELS)
def test_batches_and_accumulation_on_all_sms(kernel):
    cases = [
        case.but(batch=3, accumulate=True, sliced=True, out="padded").using(sm_limit=None)
        for case in scheduled_cases(kernel)[: len(kernel.manifest["schedules"])]
    ]
    check_all(cases, "cuda")


@each_instance(TUNED)
def test_any_output_and_scale_layout(kernel):
    cases = []
    for schedule in kernel.manifest["schedules"]:
        case = dense_case(kernel, granularities(kernel)[-1], schedule, splits=3)
        odd = case.but(n=case.n - 3, out="unaligned", scales=("strided", "strided"))
        cases += [
            case.but(out_dtype="float32", bias="bfloat16", scales=("row_major", "column_major")),
            odd.but(out_dtype="float16", bias="float32", accumulate=True),
            odd.but(out_dtype="float16", bias="float32"),
            odd.but(n=case.n, batch=2),
        ]
    check_all(cases, "cuda")


@each_instance(KERNELS)
def test_one_row(kernel):
    """Its scales fit either block size, whichever the instance was built for."""
    cases = [dense_case(kernel, each, "data_parallel") for each in granularities(kernel)]
    check_all([case.but(m=1) for case in cases], "cuda")


@each_instance(TUNED)
def test_problems_smaller_than_a_tile(kernel):
    case = dense_case(kernel, granularities(kernel)[0], "data_parallel")
    cases = [case.but(m=1, n=1, k=16), case.but(m=3, n=8, k=128), case.but(k=0, bias="float16")]
    check_all(cases, "cuda")


@each_instance(TUNED)
def test_an_operand_kept_from_tile_to_tile(kernel):
    check_all(short_k_cases(kernel), "cuda")


@each_instance([kernel for kernel in TUNED if "split_k" in kernel.manifest["schedules"]])
def test_other_split_counts(kernel):
    cases = [dense_case(kernel, granularities(kernel)[0], "split_k", splits) for splits in (1, 8)]
    check_all(cases, "cuda")


@each_instance([kernel for kernel in TUNED if grouped_cases(kernel)])
def test_every_grouped_layout(kernel):
    cases = grouped_cases(kernel)
    odd = cases[0].but(n=cases[0].n - 3, out="unaligned", scales=("row_major", "strided"))
    check_all([*cases, odd, cases[-1].but(out_dtype="float32", out="padded")], "cuda")


@pytest.mark.parametrize("granularity", GRANULARITIES, ids=str)
def test_tuned_instances_agree_bit_for_bit_when_k_is_not_split(granularity):
    kernels = tuned_e4m3(granularity)
    case = dense_case(kernels[0], granularity, "data_parallel").but(m=300, out_dtype="float32")
    problem = GemmTensors(case, "cuda")
    first = problem.run().clone()
    for kernel in kernels[1:]:
        problem.reset()
        problem.run(Options(kernel=kernel.name, schedule="data_parallel"))
        assert_same_bits(problem.out, first, f"{kernel.name} against {kernels[0].name}")


@pytest.mark.parametrize("rows", [16, 128, 384])
@pytest.mark.parametrize("granularity", [(1, 128), (1, 1)], ids=str)
def test_stages_that_arrive_just_in_time(rows, granularity):
    """Weights that outsize L2 keep the math warps at the loaders' heels, where races show."""
    problem = GemmTensors(Case(rows, 12288, 8192, granularity=granularity), "cuda")
    first = bits(problem.run(Options(schedule="data_parallel"))).clone()
    problem.check()
    changed = {}
    for kernel in tuned_e4m3(granularity):
        options = Options(kernel=kernel.name, schedule="data_parallel")
        runs = torch.stack([(bits(problem.run(options)) != first).any() for _ in range(400)])
        changed[kernel.name] = int(runs.sum())
    assert changed and not {name: count for name, count in changed.items() if count}
