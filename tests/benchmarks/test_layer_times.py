import sys

import pytest

import octile
from benchmarks.contenders import plain_casts
from benchmarks.suites import layers, norm
from octile.nn.linear import _product
from octile_gen.shapes import Shape

TORCHAO = "torchao.prototype.blockwise_fp8_training.linear"


def rows(table):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]


@pytest.fixture
def layers_call_gemm(monkeypatch):
    """The simulated clock counts only public calls, which a frozen layer goes round."""

    def cast_and_multiply(x, weight, scale, bias, dtype):
        a, options = octile.quantize(x), _product.OPTIONS
        return octile.gemm(a, (weight, scale), bias=bias, out_dtype=dtype, options=options)

    monkeypatch.setattr(_product, "_cast_and_multiply", cast_and_multiply)


def test_inference_times_every_layer_and_weighs_them(gpu, layers_call_gemm):
    table = layers.inference([(1024, 512), (512, 1024)], [1, 16], device="cpu")
    for row, tokens in zip(rows(table)[2:4], ["1", "16"], strict=True):
        assert row[0] == tokens and float(row[2]) == pytest.approx(2 * 80, rel=0.01)
    assert table.endswith("2.1 MB in bfloat16, 1.0 MB in FP8.")


def test_training_times_three_products_and_shows_a_missing_peer(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, TORCHAO, None)
    header, _, values = rows(layers.training((128, 128, 256), device="cpu"))
    row = dict(zip(header, values, strict=True))
    assert float(row["Octile, µs"]) == pytest.approx(3 * 100, rel=0.01)
    assert row["torchao"].startswith("missing")


def test_a_wrong_result_is_not_timed(gpu, monkeypatch):
    linear = octile.linear
    monkeypatch.setattr(octile, "linear", lambda x, weight: 1.1 * linear(x, weight))
    with pytest.raises(ArithmeticError, match="Octile has a wrong result"):
        layers.training((128, 128, 256), device="cpu")


def test_the_norm_is_timed_with_its_gemm_once_both_contenders_agree(gpu):
    def slow(x, weight):
        gpu.spend(40)
        return plain_casts.rms_norm(x, weight)

    assert norm.measure(Shape(3, 128, 256), slow, "cpu")["Speedup"] == "1.50x"
    with pytest.raises(ArithmeticError, match="disagree on 3x128x256"):
        norm.measure(Shape(3, 128, 256), lambda x, weight: slow(x, 2 * weight), "cpu")
