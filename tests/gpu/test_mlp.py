"""`fused_mlp`, whose first GEMM activates where that is faster."""

import pytest
import torch
from support.calls import also_emulated, not_emulated
from support.formats import expert
from support.four_bit_cases import layer
from support.gpu import capture
from support.moe_cases import ACTIVATIONS, UNGATED, MoeCase, MoeTensors, activate
from support.tensors import assert_same_bits, relative_error
from torch.fx.experimental.proxy_tensor import make_fx

import octile
from octile import Options
from octile.ops.mlp import activated, launch

device = also_emulated
FP8 = MoeCase(0, 1, 160, 192, 1, out="new")
LAYERS = {
    "block": FP8,
    "block, cast already": FP8.but(x_dtype="float8_e4m3fn", sliced=True),
    "per row and mxfp8": FP8.but(formats=("per_row", "mxfp8"), x_dtype="float32"),
    "per row": FP8.but(formats=("per_row", "per_row")),
    "per tensor": FP8.but(formats=("per_tensor", "per_tensor"), x_dtype="float16"),
    "mxfp4 and block": FP8.but(formats=("mxfp4", None)),
    "mxfp4": layer(0, 1, 160, 192, 1, "mxfp4", out="new").using(cast_input=False),
    "nvfp4": layer(0, 1, 144, 192, 1, "nvfp4", out="new", x_dtype="float16"),
    "int4": layer(0, 1, 192, 192, 1, "int4_64_zeros", out="new", x_dtype="float32"),
    "int4, cast": layer(0, 1, 160, 192, 1, "int4_32", out="new").using(cast_input=True),
}


class MlpTensors(MoeTensors):
    """One expert, which every token takes with weight 1."""

    def __init__(self, case, device):
        super().__init__(case, device)
        self.weights.fill_(1)
        self.dense = expert(self.gate_up, 0), expert(self.down, 0)
        biases = [None if bias is None else bias[0] for bias in self.biases]
        self.settings = dict(zip(("gate_up_bias", "down_bias"), biases, strict=True))
        self.settings |= {"activation": case.activation, "options": case.options}

    def call(self, options=None):
        self.out = octile.fused_mlp(self.x, *self.dense, **self.settings)
        return self.out


@pytest.mark.parametrize("name", LAYERS)
def test_it_is_the_expert_layer_with_one_expert(device, name, monkeypatch):
    monkeypatch.setattr(launch, "_fills_card", lambda spec: spec.tokens > 30)
    plain = LAYERS[name]
    full = plain.but(biases=("bfloat16", "float32"), activation=ACTIVATIONS["gpt_oss"])
    for tokens in (0, 1, 13, 37) if device == "cpu" else (0, 1, 7, 13, 37, 130, 1031):
        for case in (plain, full):
            problem = MlpTensors(case.but(tokens=tokens), device)
            first = problem.run()
            problem.check()
            assert_same_bits(problem.call(), first, case)


@pytest.mark.parametrize("name", ["block", "nvfp4"])
def test_leading_dimensions_and_invariance(device, name, monkeypatch):
    monkeypatch.setattr(launch, "_fills_card", lambda spec: spec.tokens > 30)
    problem = MlpTensors(LAYERS[name].but(tokens=42).using(batch_invariant=True), device)
    x, whole = problem.x, problem.run()
    for part in (lambda t: t[3], lambda t: t[:12].view(3, 4, -1).transpose(0, 1)):
        actual = octile.fused_mlp(part(x), *problem.dense, **problem.settings)
        assert_same_bits(actual, part(whole))


@not_emulated
@pytest.mark.parametrize("name", ["block, cast already", "int4"])
def test_it_compiles(device, name):
    problem = MlpTensors(LAYERS[name].but(tokens=5, biases=("float32", None)), device)
    torch.compiler.reset()
    compiled = torch.compile(octile.fused_mlp, backend="aot_eager", fullgraph=True)
    assert_same_bits(compiled(problem.x, *problem.dense, **problem.settings), problem.run())


@pytest.mark.parametrize("name", ["block", "nvfp4"])
@pytest.mark.parametrize("tokens", [3, 1024])
def test_a_graph_captures_it(name, tokens, monkeypatch):
    monkeypatch.setattr(launch, "_fills_card", lambda spec: spec.tokens > 30)
    problem = MlpTensors(LAYERS[name].but(tokens=tokens), "cuda")
    graph = capture(problem.call)
    problem.x.normal_()
    graph.replay()
    problem.check()


def test_float16_activations_are_more_exact(device):
    problem = MlpTensors(LAYERS["nvfp4"].but(tokens=21), device)
    exact, _ = problem.exact()
    default, halves = (
        relative_error(octile.fused_mlp(problem.x, *problem.dense, inner_dtype=dtype), exact)
        for dtype in (None, torch.float16)
    )
    assert halves < default / 2 if problem.x.is_cuda else halves == default


@pytest.mark.parametrize("kind", ["int4_64_zeros", "nvfp4", "mxfp4"])
def test_every_4_bit_instance_activates(kind):
    for index, kernel in enumerate(each for each in octile.kernels() if is_linear(each, kind)):
        activation = [*ACTIVATIONS.values(), *UNGATED.values()][index % 11]
        case = layer(13 if kernel.family == "streaming" else 141, 1, 576, 336, 1, kind)
        problem = MlpTensors(case.but(activation=activation, biases=("float32", None)), "cuda")
        x, weight, bias = problem.x, problem.dense[0], problem.settings["gate_up_bias"]
        for splits in (None,) if kernel.family == "streaming" else (1, 2):
            options = Options(kernel=kernel.name, splits=splits, cast_input=True)
            try:
                product = octile.quantized_linear(x, weight, bias, options=options).float()
            except octile.UnsupportedError:  # its shared memory is too small for these settings
                continue
            y = activated.on_4_bits(x, weight, bias, activation, torch.bfloat16, options)
            expected = activate(activation, *product.chunk(activation.parts, 1))
            assert relative_error(y, expected) < 8e-3, options


def is_linear(kernel, kind):
    is_4_bit = kernel.family in ("streaming", "mixed") and "_moe_" not in kernel.name
    return is_4_bit and kernel.name.endswith(kind.partition("_")[0])


def test_faults_are_named(device):
    problem = MlpTensors(FP8.but(tokens=2), device)
    x, (gate_up, down) = problem.x, problem.dense
    problem.run()
    for given, settings, message in (
        ((x, down, gate_up), {}, r"must be \[2 \* I, H\] and \[H, I\]"),
        ((x, problem.gate_up, problem.down), {}, r"must be \[2 \* I, H\] and \[H, I\]"),
        ((x[:, :128], gate_up, down), {}, "must end in H = 160"),
        ((x, gate_up, None), {}, "down must be a pair"),
        ((x, gate_up, down), {"down_bias": x}, r"down_bias has shape \(2, 160\)"),
        ((x, gate_up, down), {"inner_dtype": torch.int8}, "inner_dtype"),
        ((x, gate_up, down), {"activation": "silu"}, "activation must be"),
        ((x, gate_up, down), {"options": Options(kernel="none")}, "none"),
    ):
        with pytest.raises(octile.OctileError, match=message):
            octile.fused_mlp(*given, **settings)
    with pytest.raises(octile.OctileError, match="inner_dtype"):
        make_fx(lambda x: octile.fused_mlp(x, gate_up, down, inner_dtype=5))(x)
