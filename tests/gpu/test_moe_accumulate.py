"""`fused_moe` adds into `out`."""

import pytest
import torch
from support.calls import also_emulated, not_emulated
from support.four_bit_cases import layer
from support.moe_cases import MoeCase, MoeTensors
from support.tensors import assert_same_bits

import octile

device = also_emulated
FP8 = MoeCase(3, 5, 272, 192, 2, routing="wild", biases=(None, "float32"), out="new")
INT4 = layer(3, 5, 256, 192, 2, "int4_64_zeros", out="new")
LAYERS = {
    "direct": FP8.using(kernel="direct_moe"),
    "sorted": FP8.but(tokens=70),
    "no experts chosen": FP8.but(top_k=0),
    "streaming": INT4.using(kernel="streaming_moe_n16_w4_n16_w12_int4"),
    "mixed": INT4.using(batch_invariant=True),
}


def layer_into(case, device):
    problem = MoeTensors(case, device)
    tensors, settings = problem.arguments()

    def call(out, **more):
        return octile.fused_moe(
            problem.x, *tensors, **settings, out=out, options=case.options, **more
        )

    return call, torch.randn(problem.x.shape, device=device)


@pytest.mark.parametrize("name", LAYERS)
def test_the_sum_is_added_in_float32(device, name):
    call, held = layer_into(LAYERS[name], device)
    alone = call(torch.empty_like(held))
    assert bool(alone.any()) == (name != "no experts chosen")
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        start = held.to(dtype)
        for out in (start.clone(), start.clone(), start.repeat(1, 2)[:, 1:-1][:, : held.shape[1]]):
            expected = (alone + out).to(dtype)
            assert_same_bits(call(out, accumulate=True), expected)


@not_emulated
def test_it_compiles(device):
    call, held = layer_into(FP8.using(batch_invariant=True), device)
    torch.compiler.reset()
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    assert_same_bits(compiled(held.clone(), accumulate=True), call(held, accumulate=True))


def test_faults_are_named(device):
    call, held = layer_into(FP8, device)
    for out, settings, message in (
        (None, {"accumulate": True}, "out is None"),
        (held, {"accumulate": "yes"}, "accumulate"),
    ):
        with pytest.raises(octile.OctileError, match=message):
            call(out, **settings)
