"""A format with an optional third tensor passes through the calls, with no change to them."""

import dataclasses
from typing import ClassVar

import pytest
import torch
from support.tensors import assert_same_bits

import octile
from octile.formats import Quantized
from octile_gen.catalog.formats import FP8


@dataclasses.dataclass(eq=False, repr=False)
class Shifted(Quantized):
    """FP8 in 1x128 blocks, plus a value for each row. Only the reference knows it."""

    shift: torch.Tensor | None = None

    name, record, blocks = "shifted", FP8, ((1, 128),)
    dtypes: ClassVar = {"shift": (torch.float32,)}

    def values(self, dtype=torch.float32):
        values = super().values(dtype)
        return values if self.shift is None else values + self.shift


def shifted(*shape):
    return Shifted(*octile.quantize(torch.randn(shape)), torch.randn(*shape[:-1], 1))


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_the_calls_see_the_third_tensor(wrap):
    a, weight = octile.quantize(torch.randn(5, 256)), shifted(48, 256)
    values = octile.dequantize((weight.data, weight.scale), torch.float32) + weight.shift
    assert_same_bits(wrap(octile.dequantize)(weight, torch.float32), values)
    y = wrap(octile.gemm)(a, weight, out_dtype=torch.float32)
    torch.testing.assert_close(y, octile.dequantize(a, torch.float32) @ values.T, atol=1e-3, rtol=0)

    gate_up, down = octile.quantize(torch.randn(2, 64, 256)), shifted(2, 256, 32)
    routing = torch.tensor([[0], [1], [1], [0], [1]]), torch.ones(5, 1)
    y = wrap(octile.fused_moe)(a, gate_up, down, *routing)
    assert_same_bits(y, octile.reference.fused_moe(a, gate_up, down, *routing))
    assert not torch.equal(y, octile.fused_moe(a, gate_up, (down.data, down.scale), *routing))


def test_an_optional_tensor_may_be_absent():
    pair = octile.quantize(torch.randn(48, 256))
    assert list(Shifted(*pair).tensors()) == ["data", "scale"]
    assert_same_bits(compiled(octile.dequantize)(Shifted(*pair)), octile.dequantize(pair))


def test_the_third_tensor_is_checked():
    weight = shifted(48, 256)
    with pytest.raises(octile.ArgumentTypeError, match=r"q's shift is torch\.float64"):
        octile.dequantize(weight.replace(shift=weight.shift.double()))
    with pytest.raises(octile.ArgumentError, match="its shift is on meta"):
        octile.dequantize(weight.replace(shift=weight.shift.to("meta")))
