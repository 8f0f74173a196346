"""Linears whose 4-bit weight is widened to FP8 in the workspace."""

import pytest
import torch
from support.four_bit import CAST_LINEAR_ERROR, KINDS, random_weight
from support.tensors import relative_error

import octile
from octile import Options
from octile.formats import read_weight

WIDENED = Options(kernel="tuned_128x128_block_e4m3_c1x1_r1", cast_input=True)


def check(kind, m, n, k, options, device):
    weight = random_weight(kind, (n, k), device)
    x, bias = torch.randn(m, k, device=device).bfloat16(), torch.randn(n, device=device)
    y = octile.quantized_linear(x, octile.pack(weight), bias, options=options)
    expected = x.float() @ read_weight("weight", weight).values().T + bias
    for columns in (slice(None), slice(-8, None)):
        assert relative_error(y[:, columns], expected[:, columns]) < CAST_LINEAR_ERROR


@pytest.mark.parametrize("kind", KINDS)
def test_any_size(device, kind):
    for n, k in ((8, 256), (200, 208), (520, 2064)):
        check(kind, 37, n, KINDS[kind].k_near(k, 16), WIDENED, device)


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4_row", "int4_64_zeros"])
@pytest.mark.parametrize("options", [WIDENED, Options(cast_input=True)])
def test_a_weight_of_several_slabs(kind, options):
    check(kind, 8192, 20_008, 4096, options, "cuda")
