"""What a router refuses in Python and in C, and how the library plans it without a GPU."""

import ctypes

import pytest
import torch

import octile
from octile._native import abi
from octile.ops.router.launch import ask_plan

X, ROUTER, WEIGHT = torch.ones(3, 16), torch.ones(8, 16), torch.ones(16)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X.int()}, "x is torch.int32"),
        ({"router": ROUTER.T}, r"must be \[..., H\] and \[E, H\]"),
        ({"router": ROUTER.to("meta")}, "router is on meta"),
        ({"router": ROUTER[:1].expand(20000, 16)}, "at most 16384"),
        ({"top_k": 0}, "top_k is 0"),
        ({"top_k": 2.0}, "top_k must be an int"),
        ({"top_k": 9}, "the router has only 8 experts"),
        ({"scoring": "tanh"}, "scoring is 'tanh'"),
        ({"bias": WEIGHT}, r"bias has shape \(16,\)"),
        ({"selection_bias": [0] * 8}, "selection_bias must be a torch.Tensor"),
        ({"is_padding": torch.zeros(3)}, "is_padding is torch.float32"),
        ({"groups": 2}, "pass both or neither"),
        ({"groups": 3, "top_groups": 1}, "must divide the router's 8 experts"),
        ({"groups": 2, "top_groups": 3}, "top_groups is 3"),
        ({"groups": 8, "top_groups": 1}, "the top_groups hold only 1"),
        ({"scale": 0}, "scale is 0"),
        ({"renormalize": "no"}, "renormalize must be True or False"),
        ({"weight": None}, "weight must be a torch.Tensor"),
        ({"eps": -1}, "eps is -1"),
        ({"residual": X.bfloat16()}, "residual is torch.bfloat16"),
        ({"residual": X}, "residual overlaps x"),
        ({"residual": torch.ones(16).expand(3, 16)}, "share memory"),
        ({"residual": torch.ones(3, 16, requires_grad=True)}, "residual requires grad"),
    ],
)
def test_python(changes, message):
    given = {"x": X, "weight": WEIGHT, "router": ROUTER, "top_k": 2} | changes
    with pytest.raises((octile.ArgumentError, octile.ArgumentTypeError), match=message):
        octile.rms_norm_select_experts(**given)
    assert (X == 1).all()


def c_args(tokens=4, experts=128, hidden=2048, **changes):
    """Its addresses lie far apart, and nothing follows them."""
    args = abi.SelectExpertsArgs(tokens, 8, experts, hidden, workspace_bytes=2**32)
    pointers = [
        "x",
        "router",
        "expert_ids",
        "weights",
        "norm_weight",
        "residual",
        "normed",
        "workspace",
    ]
    fields = {name: (i + 1) << 40 for i, name in enumerate(pointers)}
    fields |= {f"{name}_row_stride": hidden for name in ("x", "router", "residual", "normed")}
    for name, value in (fields | changes).items():
        setattr(args, name, value)
    return args


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"size": 8}, "size is 8"),
        ({"tokens": -1}, "tokens is -1"),
        ({"hidden": 12}, "multiple of 8"),
        ({"top_k": 129}, "top_k is 129"),
        ({"groups": 5, "top_groups": 1}, "groups is 5"),
        ({"groups": 32, "top_groups": 1}, "hold only 4"),
        ({"scoring": 3}, "octile_scoring"),
        ({"router_dtype": 3}, "router_dtype is 3"),
        ({"x": 8}, "x is not aligned"),
        ({"router_row_stride": 2044}, "router_row_stride is 2044"),
        ({"weights": None}, "weights is NULL"),
        ({"norm_weight": None}, "norm_weight is NULL"),
        ({"normed": 1 << 40}, "normed overlaps x"),
        ({"workspace_bytes": 64}, "workspace holds 64 bytes"),
        ({"kernel": b"gemv"}, "no instance of the router family"),
        ({"kernel": b"router_few_float16"}, "built for other types"),
    ],
)
def test_c(changes, message):
    with pytest.raises(octile.OctileError, match=message):
        abi.check(abi.library().octile_select_experts(ctypes.byref(c_args(**changes))))


def test_plans():
    def kernel(**changes):
        return ask_plan(c_args(**changes))["kernel"]

    assert kernel(tokens=16, experts=384, hidden=7168) == "router_few_bfloat16_norm"
    assert kernel(router_dtype=2) == "router_few_bfloat16_float32_norm"
    assert kernel(norm_weight_dtype=2) == "router_few_bfloat16"
    assert kernel(tokens=4096) == kernel(batch_invariant=1) == "router_tiled_bfloat16"
    assert kernel(tokens=0) == ""


@pytest.mark.parametrize("x_dtype", range(3))
def test_the_bound_serves_fewer_tokens(x_dtype):
    counts, needed = [1, 16, 17, 64, 500, 2048, 2049, 5000, 9000, 40000], 0
    for tokens in counts:
        args, bound = c_args(tokens, 250, 7168, x_dtype=x_dtype), ctypes.c_int64()
        needed = max(needed, ask_plan(args)["workspace_bytes"])
        ask = abi.library().octile_select_experts_workspace_bound
        abi.check(ask(ctypes.byref(args), ctypes.byref(bound)))
        assert 0 < needed <= bound.value
