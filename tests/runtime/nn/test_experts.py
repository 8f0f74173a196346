"""`trainable_moe` and `octile.nn.Experts` against autograd on a float64 layer."""

import copy

import pytest
import torch
from support.calls import also_emulated, assert_same_results
from support.tensors import assert_same_bits, relative_error

import octile
from octile import Activation
from octile.nn.experts import _casts
from octile.nn.experts._sorted import activated_product, sort_choices
from octile.ops.cast.activation_reference import activate, activation_slopes

device = also_emulated
# Each operand's rounding errs by 2.7%, and a gradient passes up to seven of them.
FP8_ERROR = 0.085
FORMATS = ("block", "per_row", "per_tensor", "mxfp8", "mxfp4", "int4", "nvfp4")
ACTIVATIONS = [
    Activation(),
    Activation(alpha=1.702, limit=2.5, up_offset=1.0),
    Activation("gelu"),
    Activation("gelu_tanh"),
    Activation("situ", soft_limits=(2.0, 3.0)),
    Activation("situ", soft_limits=(2.0, None)),
]
UNGATED = Activation("relu2", gated=False)
pytestmark = pytest.mark.filterwarnings("error:.*needs a gradient")


def layer_of(device, tokens=70, experts=5, hidden=144, inner=128, top_k=3, dtype=torch.bfloat16):
    """The last expert is idle, and some choices are repeated or out of range."""
    torch.manual_seed(tokens)
    sizes = torch.arange(1, experts + 1)[:, None, None] / experts
    tensors = (
        torch.randn(tokens, hidden),
        torch.randn(experts, 2 * inner, hidden) * sizes / hidden**0.5,
        torch.randn(experts, hidden, inner) * sizes / inner**0.5,
    )
    ids = torch.randint(-1, experts - 1, (tokens, top_k), device="cpu")
    ids[::9, 0] = experts
    weights = torch.rand(tokens, top_k).to(device)
    return *(each.to(device, dtype) for each in tensors), ids.to(device), weights


def float64_layer(x, gate_up, down, ids, weights, activation=None, biases=(None, None)):
    x, gate_up, down, weights = (each.double() for each in (x, gate_up, down, weights))
    inner = torch.einsum("th,eih->tei", x, gate_up) + (0 if biases[0] is None else biases[0])
    inner = activate(activation or Activation(), *inner.split(down.shape[2], -1))
    y = torch.einsum("tei,ehi->teh", inner, down) + (0 if biases[1] is None else biases[1])
    chosen = ids[..., None] == torch.arange(len(down), device=ids.device)
    return torch.einsum("teh,te->th", y, (chosen * weights[..., None]).sum(1))


def step(function, tensors, learned=(0, 1, 2, 4), **settings):
    tensors = [t.detach().requires_grad_(i in learned) for i, t in enumerate(tensors)]
    y = function(*tensors, **settings)
    torch.manual_seed(1)
    dy = torch.randn(y.shape).bfloat16().to(y.device, y.dtype)
    return [y.detach(), *torch.autograd.grad(y, [tensors[i] for i in learned], dy)]


def assert_near(actual, expected, limit=FP8_ERROR):
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(error < limit for error in errors), errors


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_the_slopes_are_autograds(activation):
    gate, up = (3 * torch.randn(2, 500, dtype=torch.float64)).requires_grad_().unbind()
    value = activate(activation, gate, up)
    expected = value, *torch.autograd.grad(value.sum(), (gate, up))
    torch.testing.assert_close(activation_slopes(activation, gate, up), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("columns", [16, 256, 400])
def test_the_gathering_cast_has_the_bits_of_the_steps(device, dtype, columns):
    x, _, _, ids, _ = layer_of(device, 300, hidden=columns, dtype=dtype)
    x[0, 3], x[1] = torch.inf, 0
    ends, _, choices = sort_choices(ids, 5)
    used = -(-int(ends[-1]) // 128) * 128
    rows = x[choices // 3].masked_fill(choices[:, None] < 0, 0)[:used].cpu()
    plain, transposed = _casts.gather_cast(x, choices, 3, True, True)
    for actual, matrix in (
        ((plain.data[:used], plain.scale[:used]), rows),
        ((transposed.data[:, :used], transposed.scale[:, : used // 128]), rows.T.contiguous()),
    ):
        expected = octile.reference.quantize(matrix)
        for ours, theirs in zip(actual, expected, strict=True):
            torch.testing.assert_close(
                ours.float().cpu(), theirs.float(), rtol=0, atol=0, equal_nan=True
            )


@pytest.mark.gpu
def test_the_gathering_cast_takes_many_tokens_in_bands_of_columns():
    x, _, _, ids, _ = layer_of("cuda", 30_000, hidden=336)
    ends, _, choices = sort_choices(ids, 5)
    used = -(-int(ends[-1]) // 128) * 128
    rows = x[choices // 3].masked_fill(choices[:, None] < 0, 0)[:used]
    plain, transposed = _casts.gather_cast(x, choices, 3, True, True)
    assert_same_results([each[:used] for each in plain], [*octile.quantize(rows)])
    actual = transposed.data[:, :used], transposed.scale[:, : used // 128]
    assert_same_results(actual, (*octile.quantize(rows.T.contiguous()),))


@pytest.mark.parametrize(
    "activation, inner",
    [
        *((each, 256) for each in ACTIVATIONS),
        *((each, n) for each in (ACTIVATIONS[1], UNGATED) for n in (16, 128, 208, 320)),
    ],
    ids=str,
)
def test_every_element_of_the_activations_backward_pass(device, activation, inner):
    *_, ids, weights = layer_of(device, 300)
    ends, rows, choices = sort_choices(ids, 5)
    used, padding = -(-int(ends[-1]) // 128) * 128, choices[:, None] < 0
    gate_up, gradient = (
        (2 * torch.randn(len(choices), n))
        .to(device, torch.bfloat16)
        .masked_fill(padding, torch.nan)
        for n in (activation.parts * inner, inner)
    )
    dweights, (*casts, sums) = _casts.activation_backward(
        gate_up, gradient, choices, weights, activation, True, True, ends
    )
    gate_up = gate_up.double().masked_fill(padding, 0).requires_grad_()
    learned = weights.double().flatten().requires_grad_()
    weighted = activate(activation, *gate_up.split(inner, 1)) * learned[choices, None] * ~padding
    derived, expected = torch.autograd.grad(weighted, (gate_up, learned), gradient.nan_to_num())
    kept = rows.flatten() >= 0
    torch.testing.assert_close(dweights[kept].double(), expected[kept], rtol=1e-4, atol=1e-3)
    groups = derived.tensor_split((-(-ends // 128) * 128).tolist())[:-1]
    assert relative_error(sums, torch.stack([each.sum(0) for each in groups])) < 0.005
    for (data, scale), values in zip(casts, (derived, derived.T, weighted.detach().T), strict=True):
        scale = scale.repeat_interleave(128, 1)[:, : data.shape[1]]
        part = (slice(used),) if values is derived else (slice(None), slice(used))
        error = (data.double() * scale - values).abs()[part]
        # Half a step of e4m3, after one of bfloat16; below the normal numbers, half the last one.
        assert (error <= (values.abs() * 0.067 + scale * 2.0**-10 + 1e-5)[part]).all()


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


def biased(layer):
    return *layer, *(torch.randn(w.shape[:2]).to(w) / 4 for w in layer[1:3])


def with_biases(*layer, **settings):
    biases = {"gate_up_bias": layer[5], "down_bias": layer[6]}
    return octile.trainable_moe(*layer[:5], activation=ACTIVATIONS[1], **biases, **settings)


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


@pytest.mark.parametrize("hidden, inner", [(16, 64), (144, 192), (1040, 256)])
@pytest.mark.parametrize("activation", ACTIVATIONS[:2], ids=str)
def test_the_fused_first_product_has_the_bits_of_the_steps(device, hidden, inner, activation):
    x, gate_up, _, ids, _ = layer_of(device, 700, hidden=hidden, inner=inner)
    ends, _, choices = sort_choices(ids, 5)
    weight, real = octile.quantize(gate_up, (128, 128)), choices >= 0
    product, cast = activated_product(x, ids, choices, ends, weight, None, activation)
    rows, options = octile.quantize(x[choices // 3]), octile.Options(batch_invariant=True)
    expected = octile.grouped_gemm(rows, weight, octile.Offsets(ends, 128), options=options)
    assert_same_bits(product[real], expected[real])
    expected = octile.silu_mul_quantize(expected, activation=activation)
    assert_near([octile.dequantize(cast)[real]], [octile.dequantize(expected)[real]], 0.002)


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


def frozen_layer(device, format, biased=True, **sizes):
    x, gate_up, down, ids, weights = layer_of(device, **{"hidden": 160} | sizes)
    biases = [torch.randn(w.shape[:2]).to(w) / 4 if biased else None for w in (gate_up, down)]
    settings = {"gate_up_bias": biases[0], "down_bias": biases[1], "activation": ACTIVATIONS[1]}
    layer = octile.nn.Experts.from_weights(gate_up, down, format=format, **settings)
    return layer, (x, ids, weights)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("inner", [128, 96])
def test_frozen_experts_pass_gradients_on(device, format, inner):
    layer, inputs = frozen_layer(device, format, inner=inner)
    weights = [octile.dequantize(each, torch.float32) for each in layer.quantized_weights()]
    biases = layer.gate_up_proj_bias, layer.down_proj_bias

    def exact(x, ids, routing_weights):
        return float64_layer(x, *weights, ids, routing_weights, layer.activation, biases)

    actual = step(layer, inputs, (0, 2))
    assert_near(actual, step(exact, inputs, (0, 2)))
    assert_same_bits(actual[0], layer(*inputs))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("assign", [False, True])
def test_frozen_experts_give_back_what_they_loaded(device, format, assign):
    layer, inputs = frozen_layer(device, format, hidden=1024)
    state = copy.deepcopy(layer.state_dict())
    assert all(tensor.dim() <= 3 for tensor in state.values())
    other = octile.nn.Experts(
        5,
        1024,
        128,
        True,
        "meta" if assign else device,
        torch.bfloat16,
        activation=layer.activation,
    )
    other.load_state_dict(state, assign=assign)
    assert other.state_dict().keys() == state.keys()
    assert_same_results([other.state_dict()[name] for name in state], [*state.values()])
    assert_same_bits(other(*inputs), layer(*inputs))
    assert_same_bits(copy.deepcopy(other).to(torch.bfloat16)(*inputs), layer(*inputs))
    assert other.half().down_proj_scale_inv.dtype == layer.down_proj_scale_inv.dtype


@pytest.mark.parametrize(
    "change, message",
    [
        ({"down_proj": torch.zeros(5, 160, 128)}, "down_proj is torch.float32"),
        ({"down_proj_scale_inv": torch.ones(5, 3, 3)}, "fits no format"),
        ({"down_proj_bias": torch.ones(4, 160)}, "down_proj_bias is"),
        ({"gate_up_proj": torch.zeros(5, 256, 160, dtype=torch.uint8)}, "this layer needs"),
    ],
)
def test_an_unfit_state_changes_nothing(change, message):
    layer, other = frozen_layer("cpu", "block")[0], frozen_layer("cpu", "per_row", tokens=3)[0]
    before = copy.deepcopy(layer.state_dict())
    state = other.state_dict() | change
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)
    assert_same_results([*layer.state_dict().values()], [*before.values()])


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


class Trained(torch.nn.Module):
    def forward(self, *layer):
        return with_biases(*layer)


def both_kinds(device, kind, tokens=70):
    if kind == "trainable":
        return Trained(), biased(layer_of(device, 2 * tokens)), (0, 1, 2, 4, 5, 6)
    return *frozen_layer(device, kind, tokens=tokens), (0, 2)


@pytest.mark.parametrize("kind", ["trainable", "block", "mxfp4"])
def test_compiled_and_exported_experts_give_eagers_gradients(device, kind):
    layer, inputs, learned = both_kinds(device, kind)
    expected = step(layer, inputs, learned)
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_results(step(compiled, inputs, learned), expected)
    others = both_kinds(device, kind, 33)[1]
    assert_same_results(step(compiled, others, learned), step(layer, others, learned))
    exported = torch.export.export(layer, tuple(inputs)).module()
    assert_same_results(step(exported, inputs, learned), expected)


@pytest.mark.parametrize("kind", ["trainable", "block"])
def test_torch_func_is_refused_by_name(kind):
    layer, (x, *rest), _ = both_kinds("cpu", kind)
    with pytest.raises(octile.UnsupportedError, match=r"torch\.func"):
        torch.func.grad(lambda x: layer(x, *rest).float().sum())(x)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["trainable", "block", "mxfp4"])
def test_both_passes_are_captured_so_nothing_synchronizes(kind):
    layer, inputs, learned = both_kinds("cuda", kind)
    inputs = [t.requires_grad_(i in learned) for i, t in enumerate(inputs)]

    def both_passes():
        y = layer(*inputs)
        return y.detach(), *torch.autograd.grad(y, [inputs[i] for i in learned], y.detach())

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        both_passes()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = both_passes()
    ids = next(each for each in inputs if not each.is_floating_point())
    ids.copy_(ids.flip(0))
    graph.replay()
    assert_same_results(results, both_passes())


@pytest.mark.gpu
def test_training_under_inductor_at_a_models_size():
    layer = layer_of("cuda", tokens=1500, experts=16, hidden=1024, inner=384, top_k=4)
    actual = step(torch.compile(octile.trainable_moe, fullgraph=True), layer)
    assert_near(actual, step(octile.trainable_moe, layer), 1e-5)
    assert_near(actual, step(float64_layer, layer))
