"""Every operator passes `torch.library.opcheck`, and traces to the bits of the eager call."""

import pytest
import torch
from support.calls import CALLS as SMALL_CALLS
from support.calls import inputs as small_inputs
from support.tensors import assert_same_bits, bits
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import octile
from octile import deep_gemm
from octile.nn.experts._product import Frozen, Settings, frozen_experts

K, N, GROUPS = 384, 272, 3
E5M2 = torch.float8_e5m2
SITU = octile.Activation("situ", limit=9.0, up_offset=1, soft_limits=(4.0, None))
GPT_OSS = octile.Activation(alpha=1.702, limit=7.0, up_offset=1.0)
# These operators exist only if an earlier test of this process has loaded the plugin.
OF_THE_VLLM_PLUGIN = {"octile::norm_linear", "octile::norm_mlp", "octile::norm_experts"}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def inputs(rows, device):
    torch.manual_seed(rows)
    x = torch.randn(rows, K, dtype=torch.bfloat16, device=device)
    return x, torch.randn(GROUPS, N, K, dtype=torch.bfloat16, device=device)


def operands(x, w):
    return octile.quantize(x), octile.quantize(w, (128, 128))


def zeros_like(q):
    return tuple(torch.zeros(t.shape, dtype=t.dtype, device=t.device) for t in q)


def all_in_one_group(x):
    return torch.full((GROUPS,), x.shape[0], dtype=torch.int32, device=x.device)


def some_counts(x):
    return torch.arange(GROUPS, dtype=torch.int32, device=x.device)


def gemm_with_everything(x, w):
    options = octile.Options(schedule="data_parallel", swizzle=2, pdl=False, batch_invariant=True)
    a, b = operands(x, w[0])
    return octile.gemm(a, b, bias=w[1, :, 0].float(), out_dtype=torch.float16, options=options)


def gemm_into_a_slice(x, w):
    out = x.new_ones(x.shape[0], N + 16, dtype=torch.float32)
    octile.gemm(*operands(x, w[0]), out=out[:, 8:-8], accumulate=True)
    return out


def offsets(x, w):
    groups = octile.Offsets(all_in_one_group(x))
    return octile.grouped_gemm(*operands(x, w), groups, expected_m=x.shape[0] // GROUPS)


def indices(x, w):
    m_indices = x.new_ones(x.shape[0], dtype=torch.int32)
    return octile.grouped_gemm(*operands(x, w), octile.Indices(m_indices, 64))


def masked_out(x, w):
    out = x.new_zeros(GROUPS, x.shape[0], N)
    a, b = operands(x.expand(GROUPS, *x.shape), w)
    return octile.grouped_gemm(a, b, octile.Masked(some_counts(x)), out=out)


def k_grouped(x, w):
    return octile.k_grouped_gemm(octile.quantize(x), octile.quantize(w[0]), some_counts(x) * 128)


def silu_masked_out(x, w):
    x = x.expand(GROUPS, *x.shape)
    out = zeros_like(octile.quantize(x[..., : K // 2]))
    return octile.silu_mul_quantize(x, counts=some_counts(x), out=out)


def norm_with_residual(x, w, out):
    residual = x + 1
    # A literal eps: Dynamo takes a default for a symbol at first, and would count two frames.
    return octile.rms_norm_quantize(x, w[0, 0], 1e-6, residual=residual, out=out), residual


def through_deep_gemm(x, w):
    d = x.new_empty(x.shape[0], N)
    a, b = deep_gemm.per_token_cast_to_fp8(x, False), deep_gemm.per_block_cast_to_fp8(w[0], True)
    deep_gemm.fp8_gemm_nt(a, b, d, recipe=(1, 128, 128))
    return d


def experts_and_choices(x, w):
    gate_up, down = (octile.quantize(t, (128, 128)) for t in (w[:, :256], w[:, :128].mT))
    ids = torch.arange(2 * x.shape[0], device=x.device).view(-1, 2) % (GROUPS + 1)
    return gate_up, down, ids, x[:, :2]


def moe_with_everything(x, w):
    return octile.fused_moe(
        octile.quantize(x),
        *experts_and_choices(x, w),
        activation=SITU,
        gate_up_bias=w[:, :256, 0],
        down_bias=w[:, 0],
        expert_map=some_counts(x).flip(0),
        weights_on_input=True,
        options=octile.Options(batch_invariant=True, down_splits=1),
    )


def moe_in_place(x, w):
    y = x + 1
    octile.fused_moe(y, *experts_and_choices(x, w), activation=GPT_OSS, out=y)
    return y


def route_and_combine(x, w):
    routing = octile.route(experts_and_choices(x, w)[2], GROUPS)
    return routing.combine(x[routing.tokens], x[:, :2])


CALLS = {
    "moe": lambda x, w: octile.fused_moe(x, *experts_and_choices(x, w)),
    "moe_with_everything": moe_with_everything,
    "moe_in_place": moe_in_place,
    "route_and_combine": route_and_combine,
    "gemm": lambda x, w: octile.gemm(*operands(x, w[0])),
    "batched": lambda x, w: octile.gemm(*operands(x.expand(GROUPS, *x.shape), w)),
    "gemm_with_everything": gemm_with_everything,
    "gemm_into_a_slice": gemm_into_a_slice,
    "offsets": offsets,
    "indices": indices,
    "masked_out": masked_out,
    "k_grouped": k_grouped,
    "mx_columns": lambda x, w: octile.quantize(x, (32, 1), dtype=E5M2, scaling="floor"),
    "quantize_out": lambda x, w: octile.quantize(x, out=zeros_like(octile.quantize(x))),
    "quantize_both": lambda x, w: octile.quantize_both(x, scaling="pow2"),
    "quantize_both_out": lambda x, w: octile.quantize_both(
        x, out=[zeros_like(q) for q in octile.quantize_both(x)]
    ),
    "silu": lambda x, w: octile.silu_mul_quantize(x),
    "gpt_oss": lambda x, w: octile.silu_mul_quantize(x, activation=GPT_OSS),
    "silu_masked_out": silu_masked_out,
    "norm": lambda x, w: octile.rms_norm_quantize(x, w[0, 0], 1e-5, scaling="pow2"),
    "norm_with_residual": lambda x, w: norm_with_residual(x, w, None),
    "norm_out": lambda x, w: norm_with_residual(x, w, zeros_like(octile.quantize(x))),
    "dequantize": lambda x, w: octile.dequantize(octile.quantize(x, (128, 1)), torch.float32),
    "scale_dims": lambda x, w: (octile.scale_dim0(x, 64), octile.scale_dim1(x)),
    "through_deep_gemm": through_deep_gemm,
}


def assert_same_results(actual, expected):
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_gives_the_eager_bits_at_every_m(name, device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(CALLS[name], backend=counter, fullgraph=True, dynamic=True)
    for rows in (5, 4, 7, 8, 32):
        x, w = inputs(rows, device)
        assert_same_results(compiled(x, w), CALLS[name](x, w))
    assert counter.frame_count == 1


def test_known_faults_inductor_keeps_the_eager_bits_without_recompiling(device):
    def cast_then_gemm(x, w):
        return CALLS["gemm"](x, w)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(cast_then_gemm, backend=counter, fullgraph=True, dynamic=True)
    for rows in (4, 5, 7, 8, 129, 1000):
        x, w = inputs(rows, device)
        assert_same_bits(compiled(x, w), cast_then_gemm(x, w))
    assert counter.frame_count == 1


def test_inductor_writes_into_the_callers_tensors(device):
    def step(x, b, a, out):
        octile.gemm(octile.quantize(x, out=a), b, out=out, accumulate=True)

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for rows in (5, 8):
        x, w = inputs(rows, device)
        a, b = operands(x, w[0])
        blank, out = octile.quantize(torch.zeros_like(x)), x.new_ones(rows, N)
        compiled(x, b, blank, out)
        assert_same_results(blank, a)
        assert_same_bits(out, octile.gemm(a, b, out=x.new_ones(rows, N), accumulate=True))


def test_inductor_runs_the_expert_layer_in_place(device):
    x, w = inputs(37, device)
    rest = experts_and_choices(x.clone(), w)
    expected = octile.fused_moe(x, *rest)
    torch.compile(lambda x: octile.fused_moe(x, *rest, out=x), fullgraph=True)(x)
    assert_same_bits(x, expected)


def recorded_calls(function, *arguments):
    """Each Octile operator that `function` traces to, with its real arguments."""
    calls = []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "octile":
                calls.append((target, args))
            return super().call_function(target, args, kwargs)

    graph = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*arguments)
    Recorder(graph).run(*arguments)
    return calls


def layers(x, w):
    frozen = octile.nn.Linear(K, N, device=x.device)
    weight = w[0].detach().requires_grad_()
    return torch.autograd.grad(octile.linear(x, weight), weight, frozen(x))


def expert_layers(x, w):
    x, (gate_up, down, *routing) = x.detach().requires_grad_(), experts_and_choices(x, w)
    return torch.autograd.grad(
        frozen_experts(
            x,
            *routing,
            Frozen([*gate_up], "BlockFp8", [*down], "BlockFp8", None, None),
            Settings(None, None),
        ),
        x,
        x,
    )


def one_call_of_each_operator(device):
    x, w = inputs(37, device)
    functions = [
        expert_layers,
        *CALLS.values(),
        layers,
        lambda x, w: octile.pack(octile.quantize(w, (1, 32))),
        lambda x, w: (*octile.pack(octile.Int4(w[..., :16].int(), w[..., :1].detach())),),
        lambda x, w: SMALL_CALLS["mlp"](*small_inputs(device)),
        lambda x, w: SMALL_CALLS["select"](*small_inputs(device)),
        lambda x, w: SMALL_CALLS["add_norm_select"](*small_inputs(device))[0],
        lambda x, w: octile.rms_norm_select_experts(x, w[0, 0], w[1], 3),
    ]
    calls = dict(call for f in functions for call in recorded_calls(f, x, w))
    # Only export records the linears. The gradients of `combine` are checked too.
    ops, learned = torch.ops.octile, [t.detach().clone().requires_grad_() for t in (x, w[0])]
    calls[ops.linear.default] = (*learned, None, x.dtype)
    y, rows, weights = calls[ops.combine.default]
    calls[ops.combine.default] = y.requires_grad_(), rows, weights.clone().requires_grad_()
    frozen = calls[ops.frozen_linear.default]
    calls[ops.differentiable_frozen_linear.default] = (learned[0], *frozen[1:])
    calls[ops.widen_weight.default] = (*frozen[1:3], x.dtype)  # backward, for other formats
    x, ids, weights, *held = calls[ops.frozen_experts.default]
    calls[ops.differentiable_frozen_experts.default] = (learned[0], ids, weights, *held)
    wide = [octile.dequantize(held[i]).requires_grad_() for i in (0, 2)]
    calls[ops.trainable_moe.default] = (learned[0], *wide, ids, weights, None, x.dtype)
    # Room for just the choices, since the kernels leave the tiles after them unwritten.
    rows, *rest = torch.arange(128, device=device), True, True
    calls[ops.gather_cast.default] = (x, rows % len(x), 1, *rest)
    inner = [torch.randn(128, n).to(x) for n in (256, 128)]
    calls[ops.activation_backward.default] = (*inner, rows, inner[1][0].float(), None, *rest)
    a = octile.quantize(torch.randn(128, K).to(x))
    ends = torch.full((len(held[0][0]),), 128, dtype=torch.int32, device=device)
    calls[ops.frozen_product.default] = (*a, *held[:2], ends)
    many, ids = torch.randn(128, K).to(x), rows.new_zeros(128, 1)
    calls[ops.activated_product.default] = (many, ids, rows, ends, *held[0], None, None)
    calls[ops.cast_weight.default] = (wide[0].detach(), True)
    calls[ops.gathered_product.default] = (many, rows, 1, ends, *held[0])
    calls[ops.grouped_product.default] = (*a, *held[0], ends, ids[:, 0].int(), None, x.dtype)
    calls[ops.grouped_linear.default] = (learned[0], wide[0], ends // 8, None, x.dtype)
    return calls


def test_every_operator_passes_opcheck(device, monkeypatch):
    # opcheck looks for hidden writes with allclose, which PyTorch lacks for FP8.
    monkeypatch.setattr(torch, "allclose", lambda a, b, **_: torch.equal(bits(a), bits(b)))
    calls = one_call_of_each_operator(device)
    defined = {name for name in torch._C._dispatch_get_all_op_names() if "octile::" in name}
    assert {operator.name() for operator in calls} == defined - OF_THE_VLLM_PLUGIN
    failures = {}
    for operator, arguments in calls.items():
        verdicts = torch.library.opcheck(operator, arguments, raise_exception=False)
        failures |= {(operator, test): v for test, v in verdicts.items() if v != "SUCCESS"}
    assert not failures
