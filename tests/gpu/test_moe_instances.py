"""Every instance and plan of the expert layer, forced."""

import pytest
from support.gemm_cases import check_all
from support.gemm_instances import each_instance, granularities
from support.gpu import why_no_gpu
from support.moe_cases import ACTIVATIONS, MoeCase, MoeTensors
from support.moe_instances import (
    DIRECT,
    direct_cases,
    forced_case,
    is_gated,
    layer_instance_cases,
    layer_instances,
    plain_instances,
)
from support.tensors import assert_same_bits, bits

from octile import Options, kernels

OF_THE_LAYER = [] if why_no_gpu() else layer_instances()  # listing them could build the library


@each_instance(OF_THE_LAYER)
def test_instances_that_fuse_or_gather(kernel):
    check_all(layer_instance_cases(kernel), "cuda")


@pytest.mark.parametrize("index", range(len(direct_cases())))
def test_the_direct_instances(index):
    names = [each.name for each in kernels() if each.family == "direct"]
    case = direct_cases()[index]
    check_all([case.but(options=Options(kernel=name)) for name in names or [DIRECT]], "cuda")


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation_in_every_kind_of_plan(name):
    case = MoeCase(32, 4, 272, 320, 2, activation=ACTIVATIONS[name], biases=("bfloat16", None))
    unfused = next(k for k in plain_instances() if "block_e4m3" in k.name)
    names = [DIRECT, unfused.name, *[k.name for k in layer_instances() if is_gated(k)]]
    assert not failures(case, [Options(kernel=name) for name in names])


def failures(case, plans, same_bits=False):
    """What goes wrong as one layer runs under each of the options."""
    layer, found, first, expectations = MoeTensors(case, "cuda"), {}, None, None
    for options in plans:
        layer.case = case.but(options=options)
        layer.run()
        expectations = expectations or layer.expectations()
        try:
            if first is None or not same_bits:
                layer.check(expectations)
                first = layer.out.clone()
            assert_same_bits(layer.out, first, f"against {plans[0]}")
            layer.workspace.assert_intact()
        except AssertionError as error:
            found[repr(layer.case)] = str(error)
    assert len(plans) > 1
    return "\n".join(f"{case}: {error}" for case, error in list(found.items())[:4])


@pytest.mark.parametrize("block_rows", [128, 1])
@pytest.mark.parametrize("a_dtype", ["e4m3", "e5m2"])
def test_tuned_plans_agree_bit_for_bit_when_k_is_not_split(a_dtype, block_rows):
    def fitting(kernels, dtype):
        return [
            kernel.name
            for kernel in kernels
            if kernel.manifest["a_dtype"] == dtype and (1, block_rows) in granularities(kernel)
        ]

    whole = {"batch_invariant": True}
    plans = [Options(**whole)]
    plans += [
        Options(name, **whole) for name in fitting(plain_instances() + layer_instances(), a_dtype)
    ]
    plans += [Options(down_kernel=name, **whole) for name in fitting(plain_instances(), "e4m3")]
    case = MoeCase(
        *(420, 12, 3 * 128 + 16, 320, 3),
        routing="skewed",
        x_dtype="bfloat16" if a_dtype == "e4m3" else "float8_e5m2",
        block_rows=(block_rows, block_rows),
        activation=ACTIVATIONS["gpt_oss"],
        biases=("bfloat16", "bfloat16"),
    )
    assert not failures(case, plans, same_bits=True)


@pytest.mark.parametrize("splits", [2, 3, 8])
def test_split_k_in_either_gemm(splits):
    names = [
        kernel.name
        for kernel in plain_instances()
        if "split_k" in kernel.manifest["schedules"]
        and kernel.manifest["a_dtype"] == "e4m3"
        and (1, 128) in granularities(kernel)
    ]
    plans = [Options(name, splits=splits, down_kernel=name, down_splits=splits) for name in names]
    plans += [Options(splits=splits), Options(down_splits=splits)]
    assert not failures(MoeCase(70, 6, 9 * 128 + 48, 8 * 128 + 16, 2, routing="wild"), plans)


@each_instance(OF_THE_LAYER)
def test_stages_that_arrive_just_in_time(kernel):
    """Weights that outsize L2 keep the math warps at the loaders' heels, where races show."""
    case = forced_case(kernel).but(tokens=600, experts=16, hidden=4096, inner=512, routing="even")
    layer = MoeTensors(case.using(sm_limit=None), "cuda")
    first = bits(layer.run()).clone()
    layer.check()
    assert not sum((bits(layer.call()) != first).any() for _ in range(200))
