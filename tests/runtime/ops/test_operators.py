"""How calls become operators. What the operators compute is in gpu/test_operators.py."""

import os
import subprocess
import sys

import pytest
import torch
from support.tensors import assert_same_bits

import octile
from octile.ops.gemm import api as gemms


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)


def operands(k=256):
    return octile.quantize(torch.randn(5, 256)), octile.quantize(torch.randn(48, k), (128, 128))


def test_options_reach_the_kernel_call(monkeypatch):
    seen, run = [], gemms.run
    monkeypatch.setattr(gemms, "run", lambda *call: seen.append(call[-1]) or run(*call))
    kernel = octile.explain(5, 48, 256, options=octile.Options(splits=2)).kernel
    everything = octile.Options(kernel, "split_k", 2, "along_n", 4, 64, False, True, True)
    given = [everything, octile.Options(sm_limit=8), octile.Options(sm_limit=16), octile.Options()]
    gemm = compiled(octile.gemm)
    for options in given:
        gemm(*operands(), options=options)
    assert seen == given


def test_a_compiled_call_is_checked_like_an_eager_one():
    with pytest.raises(octile.ArgumentError, match="same K"):
        compiled(octile.gemm)(*operands(k=128))


def test_eager_calls_skip_the_operators():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        octile.gemm(*operands())
        torch.ops.octile.scale_dim(torch.ones(4, 32), 32, 0)
    assert {e.name for e in profile.events() if "octile" in e.name} == {"octile::scale_dim"}


def test_traced_calls_record_no_gradient_either():
    round_trip = compiled(lambda x: octile.dequantize(octile.quantize(x)))
    with pytest.warns(UserWarning, match="x needs a gradient"):
        assert not round_trip(torch.randn(5, 256, requires_grad=True)).requires_grad


def test_a_converted_model_exports_for_any_token_count():
    model = octile.nn.convert(torch.nn.Sequential(torch.nn.Linear(256, 48), torch.nn.ReLU()))
    shapes = ({0: torch.export.Dim("tokens")},)
    exported = torch.export.export(model, (torch.randn(5, 256),), dynamic_shapes=shapes).module()
    x = torch.randn(131, 256)
    assert_same_bits(exported(x), model(x))


def test_first_use_may_be_inside_a_compiled_function():
    script = """
import torch, octile
f = lambda x: octile.gemm(octile.quantize(x), octile.quantize(x, (128, 128)), out_dtype=x.dtype)
print(round(torch.compile(f, backend="eager", fullgraph=True)(torch.ones(4, 128))[0, 0].item()))
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.strip() == "128"


def test_activations_reach_the_kernel_call_wherever_they_are_made():
    def cast(x, activation=None):
        activation = activation or octile.Activation("situ", soft_limits=[0.1, 3])
        return octile.silu_mul_quantize(x, activation=activation)

    x, traced = torch.randn(5, 256), compiled(cast)
    for activation in (None, octile.Activation(limit=0.3), octile.Activation(limit=0.7)):
        assert_same_bits(traced(x, activation).scale, cast(x, activation).scale)


@pytest.mark.parametrize("cast_input", [None, True])
def test_inductor_passes_on_the_options_that_end_an_operator(cast_input):
    x, ids = torch.randn(5, 128).bfloat16(), torch.zeros(5, 1, dtype=torch.int32)
    values = torch.randn(256, 128), torch.randn(128, 128)
    weights = [octile.quantize(each, (1, 32), dtype=torch.float4_e2m1fn_x2) for each in values]
    experts = [tuple(tensor[None] for tensor in weight) for weight in weights]
    options = cast_input and octile.Options(cast_input=True)

    def calls(x, scores):
        return (
            octile.quantized_linear(x, weights[0], options=options),
            octile.fused_mlp(x, *weights, options=options),
            octile.fused_moe(x, *experts, ids, scores, options=options),
        )

    torch.compiler.reset()
    given = x, torch.rand(5, 1)
    for pair in zip(torch.compile(calls, fullgraph=True)(*given), calls(*given), strict=True):
        assert_same_bits(*pair)
