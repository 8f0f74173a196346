"""Bad arguments of the expert layer are named, before anything is written."""

import math
import pickle

import pytest
import torch
from support.emulated_library import emulate
from support.operands import ones

import octile
from octile import Activation, Options


def experts(*shape):
    return ones(*shape, block_rows=128, device="cpu")


X, IDS, WEIGHTS = torch.ones(6, 64), torch.zeros(6, 2, dtype=torch.int64), torch.ones(6, 2)
GATE_UP, DOWN = experts(3, 64, 64), experts(3, 64, 32)
GOOD = {"x": X, "gate_up": GATE_UP, "down": DOWN, "expert_ids": IDS, "weights": WEIGHTS}
WIDE = torch.ones(7, 64)
FAULTS = [
    (TypeError, "x must be a torch.Tensor, not NoneType", {"x": None}),
    (TypeError, "x is torch.float64", {"x": X.double()}),
    (
        TypeError,
        "x is torch.float8_e4m3fn, so pass it with its scales",
        {"x": X.to(DOWN.data.dtype)},
    ),
    (TypeError, "x has layout torch.sparse_coo", {"x": X.to_sparse()}),
    (TypeError, "x's data is torch.float32", {"x": (X, X)}),
    (TypeError, "x must be a pair", {"x": (X,)}),
    (ValueError, "x's scale .* 1x128", {"x": (experts(6, 64).data, torch.ones(6, 2))}),
    (ValueError, "x has shape .* H = 64", {"x": X[:, :32]}),
    (ValueError, r"x has shape \(\)", {"x": X[0, 0]}),
    (TypeError, "gate_up must be a pair", {"gate_up": GATE_UP.data}),
    (TypeError, "gate_up must be a pair", {"gate_up": experts(2, 64, 64).data}),
    (
        TypeError,
        "down's data is torch.float8_e5m2",
        {"down": (DOWN.data.view(torch.float8_e5m2), DOWN.scale)},
    ),
    (ValueError, "gate_up has shape .* three dimensions", {"gate_up": experts(64, 64)}),
    (ValueError, "down's scale .* 128x128 .* 1x128", {"down": (DOWN.data, torch.ones(3, 2, 1))}),
    (ValueError, r"\[E, 2 \* I, H\] and \[E, H, I\]", {"down": experts(3, 32, 64)}),
    (ValueError, r"\[E, 2 \* I, H\] and \[E, H, I\]", {"gate_up": experts(4, 64, 64)}),
    (ValueError, "I = 24", {"gate_up": experts(3, 48, 64), "down": experts(3, 64, 24)}),
    (ValueError, "gate_up's data .* contiguous along K", {"gate_up": GATE_UP.T}),
    (TypeError, "expert_ids is torch.float32", {"expert_ids": WEIGHTS, "weights": IDS}),
    (TypeError, "expert_ids must be a torch.Tensor, not list", {"expert_ids": IDS.tolist()}),
    (ValueError, "expert_ids has shape .* same tokens", {"expert_ids": IDS[:5]}),
    (ValueError, "expert_ids has shape .* same tokens", {"expert_ids": IDS[:, 0]}),
    (ValueError, "expert_ids is on meta but x is on cpu", {"expert_ids": IDS.to("meta")}),
    (TypeError, "weights is torch.int64", {"weights": IDS}),
    (ValueError, r"weights has shape \(6, 1\)", {"weights": WEIGHTS[:, :1]}),
    (TypeError, "activation must be an octile.Activation", {"activation": "gelu"}),
    (ValueError, r"gate_up_bias has shape \(64,\).*\(3, 64\)", {"gate_up_bias": X[0]}),
    (TypeError, "down_bias is torch.float64", {"down_bias": X[:3].double()}),
    (ValueError, "down_bias is on meta", {"down_bias": X[:3].to("meta")}),
    (TypeError, "expert_map is torch.int64", {"expert_map": IDS[0]}),
    (ValueError, "expert_map has shape .* a vector", {"expert_map": IDS.int()}),
    (ValueError, r"expert_map has shape \(0,\)", {"expert_map": IDS.int()[0, :0]}),
    (TypeError, "weights_on_input must be True or False", {"weights_on_input": "yes"}),
    (TypeError, "options must be octile.Options", {"options": {}}),
    (TypeError, "out is torch.int64", {"out": X.long()}),
    (ValueError, r"out has shape \(7, 64\)", {"out": WIDE}),
    (ValueError, "out is on meta", {"out": X.to("meta")}),
    (ValueError, "out has strides", {"out": torch.ones(64, 6).T}),
    (ValueError, "rows overlap", {"out": torch.ones(64).expand(6, 64)}),
    (ValueError, "out requires grad", {"out": X.clone().requires_grad_()}),
    (ValueError, "out overlaps x", {"x": WIDE[:6], "out": WIDE[1:]}),
    (ValueError, "out overlaps weights", {"weights": WIDE[0, :12].view(6, 2), "out": WIDE[:6]}),
]


@pytest.mark.parametrize(("error", "message", "changes"), FAULTS)
def test_faults_are_named_even_after_a_good_call(error, message, changes, monkeypatch):
    def refuse(call):
        out = torch.full_like(X, 7)
        with pytest.raises(error, match=message) as raised:
            call(**{"out": out, **GOOD, **changes})
        assert isinstance(raised.value, octile.OctileError) and out.eq(7).all()

    refuse(octile.reference.fused_moe)
    refuse(octile.fused_moe)
    launches = emulate(monkeypatch)
    for _ in range(2):
        octile.fused_moe(**GOOD, out=torch.empty_like(X))
    refuse(octile.fused_moe)
    assert len(launches) == 2 and WIDE.eq(1).all()


def test_too_many_experts_are_refused():
    many = [[t[:1].expand(16385, -1, -1) for t in weight] for weight in (GATE_UP, DOWN)]
    with pytest.raises(octile.UnsupportedError, match="at most 16384"):
        octile.fused_moe(X, *many, IDS, WEIGHTS)


@pytest.mark.parametrize("field", ["kernel", "down_kernel"])
def test_a_forced_instance_is_checked_on_the_cpu_too(field):
    with pytest.raises(octile.OctileError, match="no_such"):
        octile.fused_moe(**GOOD, options=Options(**{field: "no_such"}))


@pytest.mark.parametrize(
    ("message", "settings"),
    [
        ("kind is 'relu'", {"kind": "relu"}),
        ("alpha is 0", {"alpha": 0}),
        ("alpha must be a number, not Tensor", {"alpha": torch.tensor(1.0)}),
        ("gelu activation has no alpha", {"kind": "gelu", "alpha": 2}),
        ("limit is 0.0.*pass None", {"limit": 0.0}),
        ("limit is nan", {"limit": math.nan}),
        ("up_offset is inf", {"up_offset": math.inf}),
        ("situ needs a pair", {"kind": "situ"}),
        (r"soft_limits\[0\] must be a number", {"kind": "situ", "soft_limits": (None, 1)}),
        (r"soft_limits\[1\] is -1", {"kind": "situ", "soft_limits": (1, -1)}),
        ("silu activation has no soft_limits", {"soft_limits": (1, 1)}),
    ],
)
def test_a_bad_activation_is_named(message, settings):
    with pytest.raises(octile.OctileError, match=message):
        Activation(**settings)


def test_an_activation_is_a_frozen_value():
    situ = Activation("situ", soft_limits=[4, None])  # a list, as a JSON configuration gives it
    assert {situ} == {Activation("situ", soft_limits=(4.0, None)), pickle.loads(pickle.dumps(situ))}
    with pytest.raises(AttributeError):
        situ.limit = 1
