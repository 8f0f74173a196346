"""A weight's tensors may come in any order and any split, and GPTQ's version is never guessed."""

import functools
import random

import pytest
import torch
from support.calls import assert_same_results
from support.published import FOUR_BIT_CONFIGS, publish
from support.tensors import assert_same_bits

import octile
from octile.nn import Experts, Linear, convert

N, K = 32, 256
VERSIONS = {"gptq": 1, "gptq_v2": 2, "gptqmodel": "gptqmodel"}
OWN = ("block", "per_row", "mxfp4", "own_int4", "own_zero_points")
LAYOUTS = (*FOUR_BIT_CONFIGS, *OWN)


def normal(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * (1 + seed)


@functools.cache
def checkpoint(layout, seed):
    values = normal(N, K, seed=seed)
    if layout in FOUR_BIT_CONFIGS:
        values, state = publish(values, layout)
        return values, {name: t for name, t in state.items() if name != "input_scale"}
    if layout.startswith("own"):
        weight = octile.Int4.quantize(values, 32, symmetric=layout == "own_int4")
    else:
        weight = octile.formats.FORMATS[layout].quantize(values)
    layer = Linear.from_weight(weight)
    return layer.dequantize(), dict(layer.state_dict())


def load_in_turn(layer, state, calls, **keywords):
    for names in calls:
        layer.load_state_dict({name: state[name] for name in names}, strict=False, **keywords)


def some_split(state, generator):
    names = generator.sample(sorted(state), len(state))
    ends = [end for end in range(1, len(names)) if generator.random() < 0.7]
    return [names[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]


@pytest.mark.parametrize("seed", range(6))
def test_checkpoints_load_one_after_another_in_any_order_and_split(seed):
    generator, history = random.Random(seed), []
    layer = [
        lambda: Linear(K, N, False),
        lambda: Linear(K, N, False, "meta", format="int4"),
        lambda: convert(torch.nn.Linear(K, N, False), format="int4"),
    ][seed % 3]()
    layouts = LAYOUTS if seed < 3 else [each for each in LAYOUTS if "int4" in each or "own" in each]
    for step in range(80):
        layout = generator.choice(layouts)
        values, state = checkpoint(layout, step % 3)
        history.append((layout, calls := some_split(state, generator)))
        layer.gptq_version = VERSIONS.get(layout)
        load_in_turn(layer, state, calls, assign=seed % 3 == 1)
        assert torch.equal(layer.dequantize(), values), history[-2:]


@pytest.mark.parametrize("layout", sorted({*FOUR_BIT_CONFIGS} - {"gptq_v2", "gptqmodel"}))
@pytest.mark.parametrize("order", [1, -1])
def test_a_state_that_came_one_by_one_is_given_back(layout, order):
    layer = convert(torch.nn.Linear(K, N, False), format="int4", gptq_version=1)
    for seed in (0, 1):
        _, state = checkpoint(layout, seed)
        load_in_turn(layer, state, [[name] for name in state][::order])
        assert_same_results(dict(layer.state_dict()), {name: state[name] for name in state})


def test_experts_keep_zero_points_that_come_ahead_of_their_codes():
    def experts(seed, symmetric):
        shapes = (2, 2 * K, N), (2, N, K)
        weights = (
            octile.Int4.quantize(normal(*s, seed=seed), 32, symmetric=symmetric) for s in shapes
        )
        return Experts.from_weights(*weights)

    layer, state = Experts(2, N, K), experts(1, False).state_dict()
    layer.load_state_dict(experts(0, True).state_dict())
    zeros = [name for name in state if "zero_point" in name]
    load_in_turn(layer, state, [zeros, state.keys() - zeros])
    assert_same_results(layer.state_dict(), state)


def test_lone_zero_points_that_may_belong_to_either_weight_stop_the_layer():
    layer, (values, state) = Linear(K, N, False), checkpoint("own_int4", 1)
    layer.load_state_dict(checkpoint("own_int4", 0)[1])
    load_in_turn(layer, checkpoint("own_zero_points", 2)[1], [["weight_zero_point"]])
    layer.load_state_dict(state)
    with pytest.raises(octile.ArgumentError, match="zero points came alone"):
        layer(torch.ones(K))
    layer.load_state_dict(state)
    assert_same_bits(layer.dequantize(), values)


def test_a_part_waits_as_a_copy_also_in_a_new_or_merged_layer():
    merged, (values, state) = convert(torch.nn.Linear(K, N, False)), checkpoint("block", 0)
    merged.weight.add_(1)
    for layer in (Linear(K, N, False), merged):
        layer.load_state_dict({"weight": (buffer := state["weight"].clone())}, strict=False)
        buffer.view(torch.uint8).zero_()
        with pytest.raises(octile.ArgumentError, match="loaded weight but not"):
            layer(torch.ones(K))
        load_in_turn(layer, state, [["weight_scale_inv"]])
        assert_same_bits(layer.dequantize(), values)


def test_a_reordering_is_refused_when_it_comes_alone():
    layer, (_, state) = Linear(K, N, False), checkpoint("gptq_symmetric", 0)
    load_in_turn(layer, state, [["qweight", "scales", "qzeros"]])
    with pytest.raises(RuntimeError, match="g_idx reorders"):
        layer.load_state_dict({"g_idx": state["g_idx"].flip(0)}, strict=False)


@pytest.mark.parametrize("layout", VERSIONS)
def test_asymmetric_gptq_needs_its_version(layout):
    layer, (values, state) = Linear(K, N, False), checkpoint(layout, 0)
    with pytest.raises(RuntimeError, match="gptq_version=2"):
        layer.load_state_dict(state)
    convert(layer, gptq_version=VERSIONS[layout]).load_state_dict(state)
    again = Linear(K, N, False)
    again.load_state_dict(layer.state_dict())
    for each in (layer, again):
        assert torch.equal(each.dequantize(), values)
    with pytest.raises(octile.ArgumentError, match="gptq_version"):
        layer.gptq_version = 3


@pytest.mark.parametrize("offset", [0, 0x11111111])
def test_symmetric_gptq_shows_its_version(offset):
    layer, (values, state) = Linear(K, N, False), checkpoint("gptq_symmetric", 0)
    layer.load_state_dict(state | {"qzeros": state["qzeros"] + offset})
    assert_same_bits(layer.dequantize(), values)


def test_an_input_scale_that_comes_before_a_meta_layers_weight_is_kept():
    state, layer = publish(normal(N, K, seed=0), "modelopt_nvfp4")[1], Linear(K, N, False, "meta")
    load_in_turn(layer, state, [["input_scale"], state.keys() - {"input_scale"}], assign=True)
    assert_same_bits(layer.state_dict()["input_scale"], state["input_scale"])
