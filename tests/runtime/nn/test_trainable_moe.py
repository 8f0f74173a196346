"""`trainable_moe` against autograd on a float64 layer."""

import pytest
import torch
from support.calls import also_emulated, assert_same_results
from support.tensors import assert_same_bits
from support.trained_experts import (
    ACTIVATIONS,
    UNGATED,
    assert_near,
    biased,
    float64_layer,
    layer_of,
    step,
    with_biases,
)

import octile

device = also_emulated
pytestmark = pytest.mark.filterwarnings("error:.*needs a gradient")


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_training_gives_all_four_gradients(device, activation):
    layer = layer_of(device)
    actual = step(octile.trainable_moe, layer, activation=activation)
    assert_near(actual, step(float64_layer, layer, activation=activation))
    assert [each.dtype for each in actual] == [torch.bfloat16] * 4 + [torch.float32]
    assert not actual[2][-1].any() and not actual[3][-1].any()
    assert not actual[4][(layer[3] < 0) | (layer[3] > 4)].any()
    assert_same_results(step(octile.trainable_moe, layer, activation=activation), actual)


@pytest.mark.parametrize(
    "sizes",
    [
        {"inner": 80},
        {"inner": 192, "hidden": 256, "dtype": torch.float32},
        {"tokens": 400, "experts": 3, "inner": 256, "dtype": torch.float16},
        {"tokens": 9, "experts": 40, "top_k": 6},
    ],
    ids=str,
)
def test_training_takes_any_size(device, sizes):
    layer = layer_of(device, **sizes)
    assert_near(step(octile.trainable_moe, layer), step(float64_layer, layer))


# With many tokens and an I that is a multiple of 64, the first GEMM gathers and activates.
@pytest.mark.parametrize("tokens, inner", [(70, 128), (300, 80), (300, 64), (400, 320)])
def test_biases_get_gradients(device, tokens, inner):
    def exact(*layer):
        return float64_layer(*layer[:5], ACTIVATIONS[1], layer[5:])

    layer, learned = biased(layer_of(device, tokens, inner=inner)), (0, 1, 2, 4, 5, 6)
    actual = step(with_biases, layer, learned)
    assert_near(actual, expected := step(exact, layer, learned))
    assert_near(actual[-1:], expected[-1:], 0.005)
    assert not actual[-1][-1].any() and not actual[-2][-1].any()
    for index in (5, 6):
        assert_same_bits(step(with_biases, layer, [index])[1], actual[index])


@pytest.mark.parametrize("inner", [128, 208])
def test_experts_without_a_gate_train_and_pass_gradients_on(device, inner):
    x, gate_up, down, ids, weights = layer_of(device, 300, inner=inner)
    layer = x, gate_up[:, :inner], down, ids, weights
    actual = step(octile.trainable_moe, layer, activation=UNGATED)
    assert_near(actual, expected := step(float64_layer, layer, activation=UNGATED))
    torch.compiler.reset()
    compiled = torch.compile(octile.trainable_moe, backend="aot_eager", fullgraph=True)
    assert_same_results(step(compiled, layer, activation=UNGATED), actual)
    frozen = octile.nn.Experts.from_weights(*layer[1:3], activation=UNGATED)
    assert_near(step(frozen, (x, ids, weights), (0, 2)), [expected[i] for i in (0, 1, 4)])


@pytest.mark.parametrize("inner", [80, 208])
def test_experts_without_a_gate_have_biases_too(device, inner):
    def ours(*layer):
        biases = {"gate_up_bias": layer[5], "down_bias": layer[6]}
        return octile.trainable_moe(*layer[:5], activation=UNGATED, **biases)

    def exact(*layer):
        return float64_layer(*layer[:5], UNGATED, layer[5:])

    x, gate_up, *rest = layer_of(device, 300, inner=inner)
    layer, learned = biased((x, gate_up[:, :inner], *rest)), (0, 1, 2, 4, 5, 6)
    assert_near(step(ours, layer, learned), step(exact, layer, learned))


def test_the_ranks_of_an_expert_map_add_up_to_the_layer(device):
    layer, learned = biased(layer_of(device)), (0, 1, 2, 4, 5, 6)
    parts = []
    for own in (slice(2), slice(2, 5)):
        expert_map = torch.full((5,), -1, dtype=torch.int32, device=device)
        expert_map[own] = torch.arange(len(expert_map[own]))

        def rank(*layer, own=own, expert_map=expert_map):
            local = [t[own] if i in (1, 2, 5, 6) else t for i, t in enumerate(layer)]
            return with_biases(*local, expert_map=expert_map)

        parts.append(step(rank, layer, learned))
    assert_near([*map(torch.add, *parts)], step(with_biases, layer, learned), 0.01)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"gate_up_bias": torch.ones(5, 128)}, "gate_up_bias has shape"),
        ({"down_bias": torch.ones(5, 144, device="meta")}, "down_bias is on meta"),
        ({"expert_map": torch.arange(5)}, "expert_map is torch.int64"),
    ],
)
def test_training_names_a_bad_keyword(settings, message):
    with pytest.raises(octile.OctileError, match=message):
        octile.trainable_moe(*layer_of("cpu"), **settings)


@pytest.mark.parametrize("learned", [(0,), (1,), (2,), (4,), (1, 2)], ids=str)
def test_a_gradient_does_not_depend_on_which_others_are_asked_for(device, learned):
    layer = layer_of(device)
    whole = dict(zip((0, 1, 2, 4), step(octile.trainable_moe, layer)[1:], strict=True))
    assert_same_results(step(octile.trainable_moe, layer, learned)[1:], [whole[i] for i in learned])


@pytest.mark.parametrize("tokens", [0, 5])
def test_nothing_to_do_gives_zeros(device, tokens):
    x, gate_up, down, ids, weights = layer_of(device, tokens)
    layer = x * torch.nan, gate_up, down, ids * 0 - 1, weights * torch.nan
    results = step(octile.trainable_moe, layer)
    assert [each.shape for each in results] == [t.shape for t in (x, x, gate_up, down, weights)]
    assert not any(each.any() for each in results)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_training_follows_autocast_and_runs_backward_twice(device):
    x, gate_up, down, ids, weights = layer_of(device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        y = octile.trainable_moe(
            x.view(7, 10, -1),
            gate_up.requires_grad_(),
            down,
            ids.view(7, 10, 3),
            weights.view(7, 10, 3),
        )
    assert (y.dtype, y.shape) == (torch.bfloat16, (7, 10, 144))
    first, second = (torch.autograd.grad(y.sum(), gate_up, retain_graph=True) for _ in range(2))
    assert first[0].dtype == torch.float32 and first[0].any()
    assert_same_results(first, second)


@pytest.mark.parametrize(
    "index, change, message",
    [
        (0, lambda x: x[:, :128], "must end in the experts' H"),
        (1, lambda w: w[0], "three dimensions"),
        (1, lambda w: octile.quantize(w, (128, 128)), "gate_up must be a torch.Tensor"),
        (2, lambda w: w[..., :64], r"must be \[E, 2 \* I, H\]"),
        (3, lambda ids: ids.float(), "expert_ids is torch.float32"),
        (4, lambda weights: weights[:, :2], "that of expert_ids"),
        (2, lambda w: w.to("meta"), "down is on meta"),
    ],
)
def test_training_names_a_bad_argument(index, change, message):
    layer = list(layer_of("cpu"))
    layer[index] = change(layer[index])
    with pytest.raises(octile.OctileError, match=message):
        octile.trainable_moe(*layer)


@pytest.mark.gpu
def test_training_under_inductor_at_a_models_size():
    layer = layer_of("cuda", tokens=1500, experts=16, hidden=1024, inner=384, top_k=4)
    actual = step(torch.compile(octile.trainable_moe, fullgraph=True), layer)
    assert_near(actual, step(octile.trainable_moe, layer), 1e-5)
    assert_near(actual, step(float64_layer, layer))
