"""gpt-oss interleaves the gate's rows with up's, and its bias must keep that order."""

import copy
import functools

import accelerate
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.tensors import assert_same_bits, relative_error
from support.tiny_models import dequantized_twin, tensors_in, tiny_model

import octile

BIAS = "gate_up_proj_bias"


@functools.cache
def model():
    plain = tiny_model("gpt_oss", num_hidden_layers=1)
    getattr(plain.model.layers[0].mlp.experts, BIAS).data *= 25
    return octile.nn.convert(plain, ["self_attn"], format="mxfp4")


def experts(merged=False, blank=False):
    layer = copy.deepcopy(model().model.layers[0].mlp.experts)
    layer.gate_up_proj.mul_(1.5 if merged else 1)
    getattr(layer, BIAS).mul_(not blank)
    return layer


def call(layer):
    x = torch.linspace(-40, 40, 4 * 256).sin().view(4, 256).bfloat16()
    return layer(x, torch.arange(4)[:, None], torch.ones_like(x[:, :1])).detach()


def test_the_parameters_mean_what_those_of_the_models_own_class_do():
    twin = dequantized_twin(model()).model.layers[0].mlp.experts
    twin.load_state_dict(dict(experts().named_parameters()))
    assert relative_error(call(experts()), call(twin)) < 0.02


def plain_state(layer):
    """The bias and the rest, as files give them."""
    state = copy.deepcopy(layer.state_dict())
    return {BIAS: state.pop(BIAS)}, state


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("how", ["state", "parameters"])
def test_a_whole_state_loads(merged, how):
    source, layer = experts(merged), experts(blank=True)
    state = source.state_dict() if how == "state" else dict(source.named_parameters())
    for _ in range(2):
        layer.load_state_dict(state)
        assert_same_bits(call(layer), call(source))


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("in_order", [list, sorted])
def test_two_shards_load_wherever_they_part(in_order, step):
    state = in_order(copy.deepcopy(experts().state_dict()).items())
    for end in range(1, len(state)):
        layer = experts(blank=True)
        for shard in (state[:end], state[end:])[::step]:
            layer.load_state_dict(dict(shard), strict=False)
        assert_same_bits(call(layer), call(experts()))


@pytest.mark.parametrize("kind", [torch.clone, torch.nn.Parameter])
@pytest.mark.parametrize("merged", [False, True])
def test_a_fine_tuned_bias_loads_alone_from_either_order(merged, kind):
    """Earlier releases' parameters had the gate's rows first too."""
    source, layer = experts(merged), experts()
    getattr(source, BIAS).add_(0.1 * getattr(source, BIAS).flip(0))
    bias, rest = plain_state(source)
    for part in rest, {BIAS: kind(bias[BIAS].as_subclass(torch.Tensor))}:
        layer.load_state_dict(part, strict=False)
    assert_same_bits(getattr(layer, BIAS), getattr(source, BIAS))


@pytest.mark.parametrize("after_its_weight", [False, True])
@pytest.mark.parametrize("remedy", ["its weight", "a parameter", "the state's own tensor"])
def test_a_lone_bias_of_unknown_order_is_refused(remedy, after_its_weight):
    source, layer = experts(), experts(blank=True)
    bias, rest = plain_state(source)
    layer.load_state_dict(rest if after_its_weight else {}, strict=False)
    for either_order in bias, {BIAS: getattr(source, BIAS).detach()}:
        with pytest.raises(RuntimeError, match=f"{BIAS} comes without gate_up_proj"):
            layer.load_state_dict(either_order, strict=False)
    assert not getattr(layer, BIAS).any()
    own = getattr(source, BIAS) if remedy == "a parameter" else source.state_dict()[BIAS]
    layer.load_state_dict(rest | bias if remedy == "its weight" else {BIAS: own}, strict=False)
    assert_same_bits(call(layer), call(source))


def test_a_merged_states_bias_is_not_taken_for_sorted_beside_down():
    state = copy.deepcopy(experts(merged=True).state_dict())
    del state["gate_up_proj"]
    with pytest.raises(RuntimeError, match=f"{BIAS} comes without gate_up_proj"):
        experts(blank=True).load_state_dict(state, strict=False)


def test_a_functional_call_takes_the_states_bias():
    layer = experts()
    with_state = functools.partial(
        torch.func.functional_call, layer, {BIAS: layer.state_dict()[BIAS]}
    )
    assert_same_bits(call(lambda *inputs: with_state(inputs)), call(layer))


def test_a_saved_folder_loads_over_the_model_as_when_training_resumes(tmp_path):
    (resumed := copy.deepcopy(model())).save_pretrained(tmp_path)
    getattr(resumed.model.layers[0].mlp.experts, BIAS).zero_()
    resumed.load_state_dict(tensors_in(tmp_path), strict=False)
    assert_same_bits(call(resumed.model.layers[0].mlp.experts), call(experts()))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_and_offloading_keep_the_order(tmp_path):
    dcp.save(experts().state_dict(), checkpoint_id=tmp_path / "dcp")
    dcp.load((layer := experts(blank=True)).state_dict(), checkpoint_id=tmp_path / "dcp")
    cpu = torch.device("cpu")
    for each in (
        layer,
        accelerate.cpu_offload(experts(), cpu),
        accelerate.disk_offload(experts(), tmp_path / "disk", cpu),
    ):
        assert_same_bits(call(each), call(experts()))


def test_an_earlier_releases_pickle_has_the_bias_in_octiles_order():
    old = experts()
    getattr(old, BIAS).copy_(old.state_dict()[BIAS])
    old._arrangement = old.arrangement
    assert_same_bits(call(copy.deepcopy(old)), call(experts()))
