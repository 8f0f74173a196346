"""What every format must do. A format gets these tests by being in FORMATS."""

import pytest
import torch
from support.tensors import assert_same_bits, bits, relative_error

import octile
from octile.formats import FORMATS, PAIR_FORMATS, from_stored, read_weight
from octile.formats.rows import by_row, share_scales
from octile.ops.cast.api import quantize_weight
from octile.ops.pack import pack_weight
from octile_gen.catalog.formats import FORMATS as RECORDS

E, N, K = 2, 160, 384
# Of normal values: three mantissa bits err by about 2.7%, and the coarsest 4-bit cast by 12%.
ROUNDING = {8: 0.03, 4: 0.13}


@pytest.fixture(params=FORMATS)
def kind(request):
    return FORMATS[request.param]


def normal(*shape, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device)


def assert_same_tensors(actual, expected):
    assert type(actual) is type(expected)
    for one, other in zip(actual, expected, strict=True):
        assert torch.equal(bits(one.contiguous()), bits(other.contiguous()))


def test_each_record_has_a_class_and_the_dispatcher_knows_each_name():
    assert {kind.record for kind in FORMATS.values()} == set(RECORDS.values())
    assert set(octile.dispatch.FORMATS) == set(FORMATS)


@pytest.mark.parametrize("shape", [(N, K), (E, N, K)], ids=str)
def test_values_survive_a_round_trip(kind, shape, device):
    values = normal(*shape, device=device)
    weight = quantize_weight(values, kind)
    assert weight.shape == shape and relative_error(weight.values(), values) < ROUNDING[kind.bits]
    assert_same_tensors(weight, kind.quantize(values))
    assert_same_bits(octile.dequantize(weight, torch.float32), weight.values())


@pytest.mark.parametrize("shape", [(N, K), (E, N, K)], ids=str)
def test_zeros_are_laid_out_as_a_cast_is(kind, shape):
    zeros, cast = kind.zeros(shape), kind.quantize(normal(*shape))
    assert [(t.shape, t.dtype) for t in zeros] == [(t.shape, t.dtype) for t in cast]
    assert not zeros.values().any()
    assert read_weight("zeros", kind.zeros(shape, "meta")).shape == shape


def test_a_checkpoints_tensors_give_the_weight_back(kind):
    weight = kind.quantize(normal(N, K))
    assert len(kind.checkpoint_suffixes) == len(kind.dtypes)
    assert_same_tensors(kind.from_bytes(*weight.as_bytes()), weight)
    if kind in PAIR_FORMATS:
        assert_same_tensors(from_stored("weight", *weight.as_bytes()), weight)


def test_packing_keeps_the_values_and_can_be_undone(kind, device):
    values = normal(E, N, K, device=device)
    values[0, 3, :32], values[1, 5, 32:64] = 0, values[1, 5, 32:64] * 2**-20
    weight = kind.quantize(values)
    packed = pack_weight(weight)
    assert relative_error(packed.values(), weight.values(torch.float64)) <= 1e-4
    restored = kind.restore(packed, weight.residue(packed))
    assert_same_tensors(restored, weight)


def test_packing_like_an_earlier_weight_gives_its_layout(kind, device):
    even, uneven = normal(8, 4096, device=device), normal(8, 4096, device=device)
    uneven[:, 1:128], uneven[:, 0] = 0, 2**16  # MXFP8 then keeps a scale for each 1x128
    forms = {type(pack_weight(kind.quantize(each))) for each in (even, uneven)}
    assert len(forms) == (2 if kind.record.packing == "fold" else 1)
    for first, second in ((even, uneven), (uneven, even)):
        like = pack_weight(kind.quantize(first))
        packed = pack_weight(kind.quantize(second), like)
        assert type(packed) is type(like)
        assert [(t.shape, t.dtype) for t in packed] == [(t.shape, t.dtype) for t in like]


def test_rows_can_be_moved(kind):
    weight = kind.quantize(normal(E, N, K))
    rows, order = by_row(pack_weight(weight)), torch.arange(N).roll(1)
    moved = rows.map(lambda tensor: tensor[:, order])
    assert torch.equal(moved.values(), rows.values()[:, order])
    shared = share_scales(by_row(weight), weight.block)
    assert_same_tensors(shared, weight.with_scale_grid())


def test_rows_with_other_scales_share_none():
    weight = FORMATS["per_row"].quantize(normal(N, K))
    assert share_scales(weight, (-1, -1)) is None


@pytest.mark.parametrize("form", [lambda weight: weight, octile.pack], ids=["plain", "packed"])
def test_the_gemms_take_it_or_say_what_does(kind, form, device):
    experts, x = kind.quantize(normal(E, N, K, device=device)), normal(9, K, device=device)
    a, weight = octile.quantize(x), kind.quantize(normal(N, K, device=device))
    if kind.record.needs_packing:
        with pytest.raises(octile.UnsupportedError, match=r"use octile\.quantized_linear"):
            octile.gemm(a, form(weight))
        return
    exact = octile.dequantize(a, torch.float32).double()
    y = octile.gemm(a, form(weight), out_dtype=torch.float32)
    assert relative_error(y, exact @ weight.values(torch.float64).T) < 1e-3
    ends = octile.Offsets(torch.tensor([0, 9], dtype=torch.int32, device=device))
    y = octile.grouped_gemm(a, form(experts), ends, out_dtype=torch.float32)
    assert relative_error(y, exact @ experts.values(torch.float64)[1].T) < 1e-3


def test_the_layers_take_it(kind, device):
    x, linear = normal(9, K, device=device), torch.nn.Linear(K, N, device=device)
    layer = octile.nn.Linear.from_linear(linear, format=kind.name)
    with torch.no_grad():
        assert relative_error(layer(x), linear(x)) < 1.5 * ROUNDING[kind.bits]
    gate_up, down = normal(E, 2 * N, K, device=device), normal(E, K, N, device=device)
    experts = octile.nn.Experts.from_weights(gate_up / K**0.5, down, format=kind.name)
    weights, ids = normal(9, E, device=device).softmax(-1).topk(1)
    quantized = [octile.pack(kind.quantize(each)) for each in (gate_up / K**0.5, down)]
    expected = octile.reference.fused_moe(x, *quantized, ids, weights)
    assert relative_error(octile.fused_moe(x, *quantized, ids, weights), expected) < 0.01
    assert relative_error(experts(x, ids, weights), expected) < 0.01
