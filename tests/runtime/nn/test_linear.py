"""The layers' stored state, and the conversion of models."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.tensors import assert_same_bits, relative_error
from torch import nn

import octile
from octile.nn import Linear, TrainableLinear, convert


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def converted():
    return convert(nn.Linear(576, 200))


def assert_same_state(actual, expected):
    assert list(actual) == list(expected)
    for name, tensor in expected.items():
        assert_same_bits(actual[name], tensor)


def test_the_state_is_what_fp8_checkpoints_hold():
    state = converted().state_dict()
    assert {name: (tuple(t.shape), t.dtype) for name, t in state.items()} == {
        "weight": ((200, 576), torch.float8_e4m3fn),
        "weight_scale_inv": ((2, 5), torch.float32),
        "bias": ((200,), torch.float32),
    }
    assert state._metadata[""]["version"] == 1


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu])
def test_a_published_checkpoints_scale_multiplies(dtype, assign):
    layer = Linear(256, 130, bias=False, device="meta" if assign else "cpu")
    state = {
        "weight": torch.ones(4 + 130 * 256).to(torch.float8_e4m3fn)[4:].view(130, 256),  # unaligned
        "weight_scale_inv": torch.tensor([[1.0, 2.0], [4.0, 8.0]]).to(dtype),
    }
    layer.load_state_dict(state, assign=assign)
    assert layer.quantized_weight().scale.dtype == torch.float32
    assert state["weight_scale_inv"].dtype == dtype
    expected = torch.tensor([3.0] * 128 + [12.0] * 2) * 128
    torch.testing.assert_close(layer(torch.ones(256)), expected)


def test_a_round_trip_through_safetensors_keeps_the_bits(tmp_path):
    saved, loaded = converted(), Linear(576, 200)
    save_file(saved.state_dict(), tmp_path / "layer.safetensors")
    for name, tensor in load_file(tmp_path / "layer.safetensors").items():
        loaded.load_state_dict({name: tensor}, strict=False)  # as if each had its own shard
    assert_same_state(loaded.state_dict(), saved.state_dict())


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("weight", torch.ones(200, 576), "unquantized checkpoint"),
        ("weight_scale_inv", torch.ones(4, 9), "128x128 blocks"),
        ("weight_scale_inv", torch.ones(2, 5, dtype=torch.int32), "torch.int32"),
        ("weight_scale_inv", torch.ones(200, 36).to(torch.float8_e4m3fn), "fits no format"),
        ("weight_scale_inv", torch.ones(200, 18), "1x32 blocks in E8M0"),
        ("weight_scale", torch.ones(2, 5), "both given"),
        ("weight", torch.ones(200, 576, dtype=torch.int8), r"needs .*e4m3.* or .*float4"),
        ("weight", torch.ones(200, 288, dtype=torch.uint8), "MXFP4 data needs"),
        ("bias", torch.ones(3), "needs 200 floats"),
    ],
)
def test_a_wrong_checkpoint_is_refused_and_changes_nothing(name, tensor, message):
    layer = converted()
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({**converted().state_dict(), name: tensor})
    assert_same_state(layer.state_dict(), before)


def test_a_newer_layout_is_refused():
    state = converted().state_dict()
    state._metadata[""]["version"] = 5
    with pytest.raises(RuntimeError, match="layout version 5"):
        converted().load_state_dict(state)


@pytest.mark.parametrize(
    "change", [lambda m: m.to(torch.bfloat16), nn.Module.bfloat16, lambda m: m.type(torch.bfloat16)]
)
def test_changing_the_models_dtype_changes_only_the_bias(change):
    layer = converted()
    expected = {**copy.deepcopy(layer.state_dict()), "bias": layer.bias.bfloat16()}
    change(nn.Sequential(layer))
    assert_same_state(layer.state_dict(), expected)


def test_a_layer_made_in_inference_mode_survives_a_move_to_where_it_is():
    x = torch.randn(4, 576)
    with torch.inference_mode():
        layer = converted()
        expected = layer(x)
    assert_same_bits(layer.to("cpu")(x), expected)


def test_a_model_built_on_the_meta_device_converts_and_loads():
    saved, model = converted(), convert(nn.Linear(576, 200, device="meta"))
    model.to_empty(device="cpu").load_state_dict(saved.state_dict())
    assert_same_state(model.state_dict(), saved.state_dict())
    assert model.to("meta", torch.float16).state_dict()["weight"].dtype == torch.float8_e4m3fn


def test_convert_says_which_layers_it_left_and_why(caplog):
    model = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("plain", "head", "hooked", "tied")})
    model["layers"] = nn.ModuleList(nn.Linear(32, 32) for _ in range(11))
    model["odd"], model["wide"] = nn.Linear(30, 32), nn.Linear(32, 32).double()
    model["attention"], model["embedding"] = nn.MultiheadAttention(32, 2), nn.Embedding(32, 32)
    model["tied"].weight, model["again"] = model["embedding"].weight, model["plain"]
    model["hooked"].register_forward_hook(lambda *_: None)

    assert convert(model, skip=["he*", "layers.1", "typo"]) is model
    assert isinstance(model["plain"], Linear) and model["again"] is model["plain"]
    assert [i for i, layer in enumerate(model["layers"]) if type(layer) is nn.Linear] == [1]
    for line in (
        "converted 11 layers and left 7",
        "matched by skip: head, layers.1\n",
        "hooks would be lost: hooked",
        "tied to another module's: tied",
        "not a multiple of 16: odd",
        "float32 parameter: wide",
        "read by its parent: attention.out_proj",
        "'typo' matches no module",
    ):
        assert line in caplog.text


@pytest.mark.parametrize("trainable", [False, True])
def test_convert_loses_nothing_that_a_layer_holds(caplog, trainable):
    model = nn.Sequential(*[nn.Linear(32, 32) for _ in range(5)])
    model[0].register_buffer("mask", torch.ones(3))
    model[1].gain = nn.Parameter(torch.ones(3))
    model[2].adapter = nn.Linear(16, 16)
    model[3].register_state_dict_pre_hook(lambda *_: None)
    model[4].mark = "kept"
    before = set(model.state_dict())
    convert(model, trainable=trainable)
    assert before <= set(model.state_dict())
    assert [type(layer) is nn.Linear for layer in model] == [True] * 4 + [False]
    assert model[4].mark == "kept" and type(model[2].adapter) is not nn.Linear
    assert "modules would be lost: 0, 1, 2" in caplog.text


def test_convert_names_stacked_experts(caplog):
    convert(nn.ModuleDict({"experts": nn.ParameterList([torch.ones(2, 16, 16)])}))
    assert "stacked experts without transformers' experts interface: experts" in caplog.text


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("trainable", [False, True])
def test_an_exported_model_keeps_its_gradients(trainable, strict):
    model = convert(nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 48)), trainable=trainable)
    x, tokens = torch.randn(20, 128), {0: torch.export.Dim("tokens")}
    program = torch.export.export(model, (x[:8].clone(),), dynamic_shapes=(tokens,), strict=strict)

    def gradients(module):
        # By name, since PyTorch 2.8 exports them in another order.
        parameters = [p for _, p in sorted(module.named_parameters()) if p.requires_grad]
        return torch.autograd.grad(module(x).square().sum(), parameters)

    expected = gradients(model)
    assert len(expected) == (4 if trainable else 2)
    for actual, wanted in zip(gradients(program.module()), expected, strict=True):
        assert_same_bits(actual, wanted)
    with torch.no_grad():
        assert_same_bits(program.run_decompositions({}).module()(x), model(x))


def test_a_trainable_model_keeps_its_parameters_and_can_be_frozen_later():
    model = nn.Sequential(nn.Linear(30, 32), nn.Linear(32, 8, bias=False)).eval()
    before = dict(model.named_parameters())
    convert(model, trainable=True)
    assert all(type(layer) is TrainableLinear and not layer.training for layer in model)
    assert {n: id(p) for n, p in model.named_parameters()} == {n: id(p) for n, p in before.items()}
    assert [type(layer) for layer in convert(model)] == [TrainableLinear, Linear]


@pytest.mark.parametrize("trainable", [False, True])
def test_pytorchs_encoder_calls_the_converted_layers(trainable):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 128, batch_first=True), 2)
    x, padding = torch.randn(2, 9, 64), torch.arange(9) >= torch.tensor([[9], [5]])
    expected = model.eval()(x, src_key_padding_mask=padding).detach()
    with torch.no_grad():
        actual = convert(model, trainable=trainable)(x, src_key_padding_mask=padding)
    assert 1e-3 < relative_error(actual[~padding], expected[~padding]) < 0.03


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Linear(30, 8), "multiple of 16"),
        (lambda: Linear(48, 8, format="mxfp4"), "multiple of 32"),
        (lambda: convert(nn.Linear(32, 8), format="int3"), "use one of 'block', "),
        (lambda: convert(nn.Linear(32, 8), trainable=True, format="mxfp8"), "train first"),
        (lambda: Linear(32, 8)(torch.ones(4, 16)), "32 in_features"),
        (lambda: Linear(32, 8)(torch.ones(4, 32, dtype=torch.int32)), "x is torch.int32"),
        (lambda: octile.linear(torch.ones(4, 32), torch.ones(32)), "weight has shape"),
        (
            lambda: octile.linear(torch.ones(4, 32), torch.ones(8, 32).char()),
            "weight is torch.int8",
        ),
        (lambda: octile.linear(torch.ones(4, 32), torch.ones(8, 32), torch.ones(4)), "bias has"),
        (lambda: octile.linear(torch.ones(4, 32), torch.ones(8, 32), 1.0), "bias must be"),
        (lambda: Linear(32, 8, dtype=torch.int8), "dtype is torch.int8"),
        (lambda: Linear(32, 8, device="meta")(torch.ones(4, 32)), "load the weight first"),
        (lambda: convert(nn.Linear(32, 8), trainable="no"), "trainable must be"),
        (lambda: convert({}), "torch.nn.Module"),
        (lambda: convert(nn.Linear(32, 8), skip=[nn.Linear]), "skip must hold names"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(octile.OctileError, match=message):
        call()
