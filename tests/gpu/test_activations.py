"""`silu_mul_quantize` under every kind of `Activation`."""

import math

import pytest
import torch
from support.casts import DTYPES, assert_same_cast
from support.moe_cases import ACTIVATIONS, UNGATED, activate
from support.tensors import describe_errors

import octile

KINDS = ACTIVATIONS | {"relu2": octile.Activation("relu2")}
KINDS |= {f"ungated_{name}": each for name, each in UNGATED.items()}
every_activation = pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)


def assert_casts(q, exact):
    """Each scale is its block's, and each element is within half an FP8 step."""
    blocks = torch.nn.functional.pad(exact, (0, -exact.shape[-1] % 128)).unflatten(-1, (-1, 128))
    scale = blocks.abs().amax(-1).clamp_min(1e-12) / 448
    torch.testing.assert_close(q.scale.double(), scale, rtol=1e-4, atol=0)
    actual, step = octile.dequantize(q, torch.float32), scale.repeat_interleave(128, -1) * 2.0**-9
    limit = 1.01 * torch.maximum(exact.abs() / 16, step[..., : exact.shape[-1]] / 2)
    wrong = ~((actual - exact).abs() <= limit)
    assert not wrong.any(), describe_errors(wrong, actual, exact)


@pytest.mark.parametrize("activation", KINDS.values(), ids=KINDS)
def test_against_float64(device, activation):
    torch.manual_seed(0)
    for dtype, width, deviation in zip(DTYPES, (384, 200, 128), (1, 4, 100), strict=True):
        x = (torch.randn(2, 37, activation.parts * width, device=device) * deviation).to(dtype)
        for view in (x, x.mT.contiguous().mT):
            q = octile.silu_mul_quantize(view, activation=activation)
            assert_casts(q, activate(activation, *x.double().chunk(activation.parts, -1)))


@every_activation
def test_nan_passes_through_the_limits(device, activation):
    x = torch.ones(3, 256, device=device)
    x[0, 5] = x[1, 128 + 5] = math.nan
    q = octile.silu_mul_quantize(x, activation=activation)
    assert q.scale.isnan().flatten().tolist() == [True, True, False]


def test_plain_silu_is_the_default_and_calls_are_told_apart(device):
    x = torch.randn(8, 512, device=device) * 5
    default = octile.silu_mul_quantize(x)
    for activation in [*ACTIVATIONS.values()] * 2:
        q = octile.silu_mul_quantize(x, activation=activation)
        if activation == octile.Activation():
            assert_same_cast(q, default)
        else:
            assert not torch.equal(q.scale, default.scale)
