"""Code that knows nothing of Octile gets a quantized weight's values, or an error that says why."""

import copy
import dataclasses
import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import ClassVar

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save
from support.calls import assert_same_results
from support.tensors import assert_same_bits, relative_error
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import octile
from octile.formats import FORMATS, Quantized
from octile.nn import Experts, Linear, QuantizedWeight, convert
from octile.nn.linear.layer import STORED_NAMES
from octile_gen.catalog.formats import FP8

N, K = 160, 256
every_format = pytest.mark.parametrize("format", FORMATS)


def linear(format="block", seed=0, device="cpu"):
    torch.manual_seed(seed)
    layer = nn.Linear(K, N).to(device)
    layer.weight.data *= 1 + seed  # so that the scales differ too
    return convert(layer, format=format)


def experts(format="block", seed=0, device="cpu"):
    torch.manual_seed(seed)
    gate_up, down = torch.randn(3, 256, K, device=device), torch.randn(3, K, 128, device=device)
    return Experts.from_weights(gate_up / 16, down / 12, format=format)


def call(layer, device="cpu"):
    x = torch.linspace(-40, 40, 6 * K, device=device).sin().view(6, K)
    if isinstance(layer, Experts):
        return layer(x, torch.arange(12, device=device).view(6, 2) % 3, x[:, :2])
    return layer(x)


READS = {
    "float": lambda w: w.float(),
    "double": lambda w: w.data.double(),
    "transpose": lambda w: torch.ones(3, K) @ w.T,
    "linear": lambda w: nn.functional.linear(torch.ones(3, K), w),
    "embedding": lambda w: nn.functional.embedding(torch.tensor([5, 1]), w),
    "slice": lambda w: w[130:, 3::5].clone(),
    "chunks": lambda w: torch.cat(w.view(4, -1, K).permute(2, 0, 1).chunk(2, 1)).sum(0),
    "reshape": lambda w: w.T.reshape(-1) + 0,
    "cast to its type": lambda w: torch.full((3,), 0.3).to(w.dtype),
    "new tensor": lambda w: w.new_zeros(2, K).add_(1) * w.new_ones(K),
    "copy to change": lambda w: w.clone().mul_(2) - w,
    "numpy": lambda w: torch.from_numpy(w.detach().cpu().numpy()),
    "dlpack": lambda w: torch.from_dlpack(w),
    "list": lambda w: torch.tensor(w[3].tolist()),
}


@every_format
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_reads_give_the_values(format, mode):
    layer = linear(format)
    values = layer.dequantize()
    assert relative_error(values, octile.dequantize(layer.quantized_weight(), torch.float32)) == 0
    for weight in (layer.weight, next(layer.parameters())):
        for name, read in READS.items():
            with mode():
                assert torch.equal(read(weight), read(values)), name
    assert layer.weight.quantized()


class Reads(nn.Module):
    def __init__(self):
        super().__init__()
        self.p = nn.Linear(K, N)

    def forward(self, x):
        return self.p(x.to(self.p.weight.dtype)) + x @ self.p.weight.float().T + self.p.weight[:, 0]


@pytest.mark.parametrize("format", ["block", "mxfp4"])
def test_a_models_own_code_reads_the_values_also_when_compiled(format):
    torch.manual_seed(0)
    model, x = Reads(), torch.randn(5, K)
    twin = copy.deepcopy(model)
    twin.p.weight.data = convert(model, format=format).p.dequantize()
    assert relative_error(model(x), twin(x).detach()) < 0.03
    assert_same_bits(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))


WRITES = {
    "in place": lambda w: w.mul_(0.5),
    "through data": lambda w: w.data.sub_(1),
    "to a part": lambda w: w[3:, 5].zero_(),
    "by index": lambda w: w.__setitem__((torch.tensor([1, 7]),), 2.0),
    "to a transpose": lambda w: w.T.copy_(torch.ones(K, N).tril()),
    "as out": lambda w: torch.add(torch.ones(N, K), 1, out=w),
    "in a list": lambda w: torch._foreach_mul_([w], 3),
    "new data": lambda w: setattr(w, "data", w.data * 2),
    "init": lambda w: nn.init.eye_(w),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_reaches_the_layer_and_its_state(write):
    layer, twin = linear("mxfp4"), nn.Linear(K, N).requires_grad_(False)
    twin.weight.data, twin.bias = layer.dequantize(), layer.bias
    for each in (layer, twin):
        WRITES[write](each.weight)
    assert_same_bits(call(layer), call(twin))
    assert_same_results(dict(layer.state_dict()), dict(twin.state_dict()))


def test_a_write_that_changes_nothing_leaves_it_quantized():
    layer = linear("mxfp8")
    before = copy.deepcopy(layer.state_dict())
    layer.weight.copy_(layer.dequantize()).add_(torch.zeros(N, K))
    layer.weight.data = layer.weight.data.clone()
    assert_same_results(layer.state_dict(), before)


def test_a_weight_that_is_unfrozen_trains():
    layer = linear().requires_grad_()
    before = layer.dequantize()
    call(layer).sum().backward()
    torch.optim.SGD(layer.parameters(), 0.5).step()
    assert layer.weight.grad.any()
    torch.testing.assert_close(layer.dequantize(), before - 0.5 * layer.weight.grad)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda m: m.weight.view(torch.uint8), "reinterpret a quantized weight"),
        (lambda m: m.weight.copy_(m.state_dict()["weight"]), "load the whole state"),
        (lambda m: m.weight.copy_(plain_state(m)["weight"]), "without its scales"),
        (lambda m: QuantizedWeight(m.state_dict()["weight"].float()), "without its scales"),
        (lambda m: torch.func.functional_call(m, m.state_dict(), torch.ones(K)), "load_state"),
        (lambda m: setattr(m.weight, "data", m.state_dict()["weight"]), "without its scales"),
        (lambda m: setattr(m, "weight_scale_inv", torch.ones(2, 2)), "part of a quantized weight"),
        (lambda m: save(dict(m.named_parameters())), "state_dict"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(octile.OctileError, match=message):
        misuse(linear())


def through_a_file(thing, **settings):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **settings)


@every_format
@pytest.mark.parametrize("make", [linear, experts])
def test_copies_stay_quantized_and_apart(make, format):
    layer, other = make(format), make(format, seed=1)
    state, y = copy.deepcopy(layer.state_dict()), call(layer)
    assert all(type(each) is torch.Tensor for each in through_a_file(layer.state_dict()).values())
    from_parameters = make(format, seed=2)
    from_parameters.load_state_dict(through_a_file(dict(layer.named_parameters())))
    copies = [copy.deepcopy(layer), through_a_file(layer, weights_only=False), from_parameters]
    if make is linear and format == "mxfp4":  # `pickle` itself can't load PyTorch's FP8
        copies.append(pickle.loads(pickle.dumps(layer)))
    layer.load_state_dict(other.state_dict())
    for each in copies:
        assert_same_results(each.state_dict(), state)
        assert_same_bits(call(each), y)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("make", [linear, experts])
@pytest.mark.parametrize("format", [*FORMATS, "bfloat16 scales"])
def test_a_write_to_the_state_reaches_the_layer(make, format, tmp_path):
    layers = [make(format if format in FORMATS else "block", seed) for seed in (0, 1, 2)]
    for layer in layers if format not in FORMATS else ():
        state = layer.state_dict()
        layer.load_state_dict({n: t.bfloat16() if "scale" in n else t for n, t in state.items()})
    saved, loaded, copied = layers
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
    dcp.load(loaded.state_dict(), checkpoint_id=tmp_path)
    with torch.inference_mode():
        for name, tensor in copied.state_dict().items():
            parts = saved.state_dict()[name].view(-1).tensor_split([1])
            tensor.view(-1)[:1], tensor.data.view(-1)[1:] = parts
    for layer in (loaded, copied):
        assert_same_results(layer.state_dict(), saved.state_dict())
        assert_same_bits(call(layer), call(saved))


def staged_by_its_writer(state, folder):
    dcp.async_save(state, storage_writer=dcp.FileSystemWriter(folder)).result()


def sent_to_a_process(state):
    """As `async_save` does with `AsyncCheckpointerType.PROCESS`."""
    return pickle.loads(ForkingPickler.dumps(copy.deepcopy(state)))


SAVES = {
    "save": lambda state, folder: dcp.save(state, checkpoint_id=folder),
    "async_save": lambda state, folder: dcp.async_save(state, checkpoint_id=folder).result(),
    "staged by its writer": staged_by_its_writer,
    "sent": lambda state, folder: dcp.save(sent_to_a_process(state), checkpoint_id=folder),
    "copied": lambda state, folder: dcp.save(
        {name: each.detach().cpu().clone() for name, each in state.items()}, checkpoint_id=folder
    ),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("format", ["block", "mxfp8"])
@pytest.mark.parametrize("how", SAVES)
def test_a_distributed_checkpoint_never_gives_data_without_its_scales(format, how, tmp_path):
    state, plain, other = linear(format).state_dict(), nn.Linear(K, N), linear(format, seed=1)
    SAVES[how](state, tmp_path)
    before = plain.weight.clone()
    with pytest.raises(dcp.CheckpointException, match=r"call octile\.nn\.convert first"):
        dcp.load(plain.state_dict(), checkpoint_id=tmp_path)
    assert torch.equal(plain.weight, before)
    dcp.load(other.state_dict(), checkpoint_id=tmp_path)
    dcp_to_torch_save(tmp_path, tmp_path / "whole.pt")
    for each in (torch.load(tmp_path / "whole.pt"), dict(other.state_dict())):
        assert_same_results(each, dict(state))


def test_an_unconverted_layer_takes_no_data_even_if_it_skips_the_scales():
    with pytest.raises(RuntimeError, match=r"call octile\.nn\.convert first"):
        nn.Linear(K, N).load_state_dict(linear().state_dict(), strict=False)


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an existing")
@pytest.mark.parametrize("staged", [False, True])
def test_a_distributed_checkpoint_in_safetensors_is_refused_if_it_could_be_misread(
    staged, tmp_path
):
    def write(layer):
        writer = dcp.HuggingFaceStorageWriter(str(tmp_path))
        saving = (dcp.async_save if staged else dcp.save)(layer.state_dict(), storage_writer=writer)
        return saving.result() if staged else saving

    write(saved := linear("mxfp4"))
    asymmetric = Linear.from_weight(octile.Int4.quantize(torch.randn(N, K), symmetric=False))
    for layer in (linear(), experts("per_row"), asymmetric):
        with pytest.raises(dcp.CheckpointException, match="from safetensors files without"):
            write(layer)
    loaded = linear("mxfp4", seed=1)
    dcp.load(loaded.state_dict(), storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path)))
    assert_same_bits(call(loaded), call(saved))


def plain_state(layer):
    return through_a_file(layer.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_of_plain_tensors_loads_as_releases_wrote_it(tmp_path):
    saved, loaded = linear(), linear(seed=1)
    dcp.save(plain_state(saved), checkpoint_id=tmp_path)
    dcp.load(loaded.state_dict(), checkpoint_id=tmp_path)
    assert_same_bits(call(loaded), call(saved))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "other",
    [{"weight": torch.ones(N, K)}, {"weight_scale_inv": torch.full((2, 2), 120).byte()}],
    ids=["values", "E8M0 as bytes"],
)
def test_a_distributed_checkpoint_is_not_converted_to_the_layers_types(other, tmp_path):
    dcp.save(plain_state(layer := linear()) | other, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="would change its values"):
        dcp.load(layer.state_dict(), checkpoint_id=tmp_path)


def with_a_huge_block(state):
    """Its first 32 columns are 2^17 times the rest, which one scale a row doesn't hold exactly."""
    state = copy.deepcopy(state)
    for name in state:
        if "scale" in name:
            state[name][..., 0] += 17
    return state


def addresses(layer):
    weights = (
        layer.quantized_weights() if isinstance(layer, Experts) else [layer.quantized_weight()]
    )
    return [(tensor.data_ptr(), tensor.shape) for weight in weights for tensor in weight]


@pytest.mark.parametrize("make", [linear, experts])
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_a_reload_keeps_the_addresses_whatever_the_values(make, format):
    layer, fresh = make(format), make("block")
    before, state = addresses(layer), with_a_huge_block(make(format, seed=1).state_dict())
    for each in (layer, fresh):
        each.load_state_dict(state)
    assert addresses(layer) == before
    assert_same_results(layer.state_dict(), state)
    assert relative_error(call(layer), call(fresh)) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("make", [linear, experts])
def test_a_captured_graph_follows_a_reload_or_the_change_is_refused(make):
    layer, fresh = make("mxfp8", device="cuda"), make("block", device="cuda")
    call(layer, "cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = call(layer, "cuda")
    with pytest.raises(RuntimeError, match="a CUDA graph has captured"):
        layer.load_state_dict(fresh.state_dict())
    with pytest.raises(octile.UnsupportedError, match="a CUDA graph has captured"):
        next(layer.parameters()).mul_(2)
    state = with_a_huge_block(make("mxfp8", 1, "cuda").state_dict())
    for each in (layer, fresh):
        each.load_state_dict(state)
    graph.replay()
    assert_same_bits(y, call(layer, "cuda"))
    assert relative_error(y, call(fresh, "cuda")) < 0.02


@dataclasses.dataclass(eq=False, repr=False)
class WithOffsets(Quantized):
    """FP8 in 1x128 blocks, plus a value for each row. Only the reference knows it."""

    offset: torch.Tensor

    name, record, blocks = "with_offsets", FP8, ((1, 128),)
    dtypes: ClassVar = {"offset": (torch.float32,)}
    checkpoint_suffixes = ("", "_scale", "_offset")

    def values(self, dtype=torch.float32):
        return super().values(dtype) + self.offset


def test_a_format_may_have_a_third_tensor(monkeypatch):
    monkeypatch.setitem(FORMATS, WithOffsets.name, WithOffsets)
    monkeypatch.setitem(Linear._stored_names, "weight", (*STORED_NAMES, ("weight_offset",)))
    weight, layer = WithOffsets(*octile.quantize(torch.randn(N, K)), torch.randn(N, 1)), linear()
    state = dict(zip(["weight", "weight_scale", "weight_offset"], weight, strict=True))
    layer.load_state_dict(state := state | {"bias": torch.zeros(N)})
    assert_same_results(dict(copy.deepcopy(layer).state_dict()), state)
    assert torch.equal(layer.weight, weight.values())
    for run in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        x = torch.randn(5, K, requires_grad=True)
        run(x).sum().backward()
        assert relative_error(run(x).detach(), x.detach() @ weight.values().T) < 0.04
        assert relative_error(x.grad[0], weight.values().sum(0)) < 1e-5


def test_half_of_another_format_is_not_multiplied():
    layer, state = linear(), linear("mxfp4").state_dict()
    layer.load_state_dict({"weight_packed": state["weight_packed"]}, strict=False)
    for use in (call, Linear.state_dict):
        with pytest.raises(octile.ArgumentError, match="loaded weight_packed but not"):
            use(layer)


@pytest.mark.parametrize("format", ["block", "mxfp8", "mxfp4"])
@pytest.mark.parametrize("make", [linear, experts])
def test_accelerate_offloads_a_layer(make, format, tmp_path, device):
    accelerate = pytest.importorskip("accelerate")
    expected, place = call(make(format).to(device), device), torch.device(device)
    for layer in (
        accelerate.cpu_offload(make(format), place),
        accelerate.disk_offload(make(format), tmp_path, place),
    ):
        for _ in range(2):
            assert all(each.is_meta for each in layer.parameters())
            assert relative_error(call(layer, device), expected) < 0.01


def test_a_dispatched_model_converts_and_keeps_its_hooks():
    hooks = pytest.importorskip("accelerate.hooks")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(K, N))
    hooks.add_hook_to_module(model[0], hook := hooks.AlignDevicesHook("cpu"))
    assert type(convert(model)[0]) is Linear and model[0]._hf_hook is hook
    assert_same_bits(call(model), call(linear()))
