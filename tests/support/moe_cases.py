"""An expert layer as a value, which builds its tensors and checks its result in float64."""

import dataclasses
import math
from unittest import mock

import torch
from torch.nn import functional

import octile
from octile import Activation, Options
from octile._native import launch
from support.formats import (
    cast_by_rows,
    describe_operand,
    exact_values,
    expert,
    is_mx,
    narrowed_values,
)
from support.four_bit import (
    KINDS,
    LAYER_ERROR,
    must_be_uncast,
    packed_between_guards,
    random_weight,
)
from support.gemm_cases import Settable
from support.operands import Buffers
from support.tensors import GUARD_BYTES, Guarded, bits, describe_errors, runs

ACTIVATIONS = {
    "silu": Activation(),
    "limited": Activation(limit=2.5),
    "gpt_oss": Activation(alpha=1.702, limit=7.0, up_offset=1.0),
    "gelu": Activation("gelu"),
    "gelu_tanh": Activation("gelu_tanh", limit=4.0, up_offset=-0.5),
    "situ": Activation("situ", soft_limits=(2.0, 3.0)),
    "situ_gate_only": Activation("situ", limit=5.0, soft_limits=(4.0, None)),
}
UNGATED = {
    "relu2": Activation("relu2", gated=False),
    "limited_relu2": Activation("relu2", limit=0.75, gated=False),
    "silu": Activation(gated=False),
    "gelu": Activation("gelu", gated=False),
}
# "wild" has repeats and ids out of range, and under "one" every choice is the last expert.
ROUTINGS = ("even", "skewed", "wild", "one", "none")
FLOATS = ("bfloat16", "float16", "float32")
PRE_CAST = ("float8_e4m3fn", "float8_e5m2")
ERROR_RATIO = 1.05  # of the step-by-step layer's error
MOST_ERROR = 0.08  # of the step-by-step layer itself: two casts of 2.6% each, and the gate's slope
MOST_ERROR_BY_ROWS = MOST_ERROR * math.sqrt(2)  # the weights are rounded to e4m3 too
# With fewer activations than this, the ratio of two errors is noise of several percent.
ENOUGH_SAMPLES = 8192
_GATE_DEVIATION = 3  # so that the activations' limits matter


@dataclasses.dataclass(frozen=True, repr=False)
class MoeCase(Settable):
    """With `all_experts`, an expert_map scatters the `experts` among that many."""

    tokens: int
    experts: int
    hidden: int
    inner: int
    top_k: int
    routing: str = "even"
    x_dtype: str = "bfloat16"  # an FP8 type is a pre-cast input
    ids_dtype: str = "int64"
    weights_dtype: str = "float32"
    block_rows: tuple = (128, 128)
    formats: tuple = (None, None)  # of FORMAT_BLOCKS or KINDS, in place of those blocks
    x_mean: float = 0
    x_format: str | None = None  # of a pre-cast input
    scale_dtype: str = "float32"  # of the weights, unless they are MX
    packed: bool = False
    activation: Activation | None = None
    biases: tuple = (None, None)  # their types
    all_experts: int | None = None
    weights_on_input: bool = False
    out: str = "packed"  # or "padded", "unaligned", "x", or "new" for no `out`
    out_dtype: str = "bfloat16"  # unless `out` is "x" or "new"
    scales: str = "fast"
    sliced: bool = False
    loose: bool = False  # as in Case
    options: Options = dataclasses.field(default_factory=Options)
    seed: int = 0

    def plan(self):
        names = [KINDS[name].format if name in KINDS else name or "block" for name in self.formats]
        is_rounded = self.x_dtype == "float32" and self.rounding("cpu") == "none"
        return octile.explain_moe(
            *(self.tokens, self.experts, self.hidden, self.inner, self.top_k),
            activation=self.activation,
            options=self.options,
            x_dtype="bfloat16" if is_rounded else self.x_dtype,
            out_dtype=None if self.out in ("x", "new") else self.out_dtype,
            block_rows=self.block_rows,
            weight_format=tuple(name.removesuffix("_32x32") for name in names),
            gate_up_bias=bool(self.biases[0]),
            down_bias=bool(self.biases[1]),
            all_experts=self.all_experts,
            weights_on_input=self.weights_on_input,
        )

    def rounding(self, device):
        """How the layer casts to FP8: in 1x128 "blocks", by "rows" of both operands, or "none"."""
        if not all(name in KINDS for name in self.formats) or self.x_dtype in PRE_CAST:
            return "blocks"
        cast_input, only_mx = self.options.cast_input, set(self.formats) == {"mxfp4"}
        if only_mx and cast_input is not False:
            if self.x_dtype == "float32" or (cast_input if device == "cpu" else not self.packed):
                return "blocks"
            if device != "cpu":
                plan, known = self.plan(), {each.name: each for each in octile.kernels()}
                used = [known[name].manifest for name in (plan.kernel, plan.down_kernel) if name]
                if not all(each.get("takes_uncast") for each in used):
                    return "blocks"
                return "rows" if any(each.get("a_dtype") == "e4m3" for each in used) else "none"
        return "none" if device == "cpu" or must_be_uncast(self.formats, self.options) else "rows"

    def check(self, device, guard=GUARD_BYTES):
        """Runs the case and returns its checked output."""
        layer = MoeTensors(self, device, guard)
        layer.run()
        layer.check()
        return layer.out


def activate(activation, gate, up=None):
    """The manual's formulas, written apart from the reference's."""
    kind, alpha, limit, up_offset, soft_limits, gated = dataclasses.astuple(
        activation or Activation()
    )
    assert gated == (up is not None)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) if gated else None
    if kind == "silu":
        f = gate / (1 + torch.exp(-alpha * gate))
    elif kind == "relu2":
        f = gate * gate.clamp(min=0)
    elif kind == "gelu":
        f = gate * torch.erfc(-gate / math.sqrt(2)) / 2
    elif kind == "gelu_tanh":
        f = gate * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))
    else:
        a, b = soft_limits
        f = a * torch.tanh(gate / a) / (1 + torch.exp(-gate))
        up = up if b is None else b * torch.tanh(up / b)
    return f * (up + up_offset) if gated else f


class MoeTensors(Buffers):
    """A case's tensors, each between guards. The output and the workspace start as NaN."""

    def __init__(self, case, device, guard=GUARD_BYTES):
        super().__init__(device, guard, case.seed, case.sliced, loose=case.loose)
        self.case, self.workspace = case, None
        experts, hidden, inner = case.experts, case.hidden, case.inner
        inner_rows = (case.activation or Activation()).parts * inner
        self.gate_up = self._experts(inner_rows, hidden, 0, _GATE_DEVIATION)
        self.down = self._experts(hidden, inner, 1, 1 / _GATE_DEVIATION)
        self.biases = [
            dtype and self._held(self._normal(experts, rows), dtype)
            for dtype, rows in zip(case.biases, (inner_rows, hidden), strict=True)
        ]
        self.expert_map = case.all_experts and self._held(self._draw_map(), "int32")
        self.ids = self._held(self.draw_ids(case.routing), case.ids_dtype)
        self.weights = self._held(self._uniform(*self.ids.shape) + 0.5, case.weights_dtype)
        self.x = self._input()
        self.original_x = self.x.clone() if case.out == "x" else self.x
        if case.out in ("x", "new"):
            self.guarded = self._x_buffer if case.out == "x" else None
            self.out = self.x if case.out == "x" else None
        else:
            self.guarded = self._output((case.tokens, hidden), case.out_dtype, case.out)
            self.out = self.guarded.tensor

    def _held(self, values, dtype):
        held = Guarded(values.shape, getattr(torch, dtype), self.device, guard=self.guard)
        return held.tensor.copy_(values)

    def _experts(self, rows, k, which, gain):
        if (name := self.case.formats[which]) in KINDS and name != "mxfp4":
            shape, seed = (self.case.experts, rows, k), 2 * self.case.seed + which
            return packed_between_guards(
                random_weight(name, shape, self.device, seed, gain), self.guard
            )
        case, gain = self.case, gain / 1.3 / math.sqrt(k)  # the values' deviation is 1.3
        format = case.block_rows[which], case.scales, case.formats[which], case.scale_dtype
        operand = self._operand((case.experts, rows, k), "float8_e4m3fn", *format)
        if is_mx(case.formats[which]) or case.scale_dtype == "float8_e8m0fnu":
            bits(operand.scale).copy_(bits(operand.scale).int() + round(math.log2(gain)))
        else:
            operand.scale.mul_(gain)
        if case.packed and case.formats[which] == "mxfp4":
            return packed_between_guards(operand, self.guard)
        return octile.pack(operand) if case.packed else operand

    def _input(self):
        case, shape = self.case, (self.case.tokens, self.case.hidden)
        if case.x_dtype in PRE_CAST:
            return self._operand(shape, case.x_dtype, 1, case.scales, case.x_format)
        self._x_buffer = self._output(shape, case.x_dtype, "padded" if case.sliced else "packed")
        return self._x_buffer.tensor.copy_(
            self._normal(*shape) * (self._uniform(shape[0], 1) + 0.5) + case.x_mean
        )

    def _draw_map(self):
        places = self._uniform(self.case.all_experts).argsort()
        return places.masked_fill(places >= self.case.experts, -1)

    def draw_ids(self, routing):
        shape, count = (
            (self.case.tokens, self.case.top_k),
            self.case.all_experts or self.case.experts,
        )
        if routing in ("one", "none"):
            return torch.full(shape, count - 1 if routing == "one" else -1, device=self.device)
        if routing == "wild":
            ids = (self._uniform(*shape) ** 2 * (count + 2)).long() - 1
            far = 2**32 if self.case.ids_dtype == "int64" else 2**30  # the low 32 bits are valid
            return ids + far * (self._normal(*shape) / 4).round().long()
        scores = self._uniform(shape[0], max(count, shape[1]))
        if routing == "skewed":
            scores = scores.log() * torch.arange(1, scores.shape[1] + 1, device=self.device) ** 2
        return scores.topk(shape[1]).indices % max(count, 1)

    def arguments(self):
        """What `fused_moe` takes after `x`: the positional arguments, and the keywords."""
        return (self.gate_up, self.down, self.ids, self.weights), {
            "activation": self.case.activation,
            "gate_up_bias": self.biases[0],
            "down_bias": self.biases[1],
            "expert_map": self.expert_map,
            "weights_on_input": self.case.weights_on_input,
        }

    def reset(self):
        if self.case.out == "x":
            self.x.copy_(self.original_x)
        elif self.case.out != "new":
            bits(self.out).fill_(-1)

    def run(self, options=None):
        def poisoned(size, dtype, device):
            self.workspace = Guarded((size,), dtype, device, guard=self.guard)
            return self.workspace.tensor

        self.reset()
        with mock.patch.object(launch, "_allocate_workspace", poisoned):
            return self.call(options)

    def call(self, options=None):
        """The bare call, with a workspace that holds whatever was there."""
        tensors, settings = self.arguments()
        out = None if self.case.out == "new" else self.out
        options = options or self.case.options
        self.out = octile.fused_moe(self.x, *tensors, **settings, out=out, options=options)
        return self.out

    def local_ids(self):
        """Each choice's index in the weights, or -1."""
        ids = self.ids.long()
        if self.expert_map is not None:
            ids = functional.pad(self.expert_map.long(), (1, 1), value=-1)[
                ids.clamp(-1, self.case.all_experts) + 1
            ]
        return ids.masked_fill((ids < 0) | (ids >= self.case.experts), -1)

    def exact(self, in_fp8=()):
        """The float64 layer, and the norm of the terms that each token sums.

        The GEMMs whose numbers are `in_fp8` round each row of both operands to e4m3.
        """
        case, x = self.case, self.original_x
        x = x.double() if case.x_dtype in FLOATS else exact_values(x)
        ids, choices = self.local_ids().flatten().sort(stable=True)
        ids, choices = ids[ids >= 0], choices[ids >= 0]
        tokens, weights = choices // case.top_k, self.weights.flatten()[choices].double()[:, None]
        counts = ids.bincount(minlength=case.experts).tolist()

        def product(rows, which):
            weight = (self.gate_up, self.down)[which]
            values = narrowed_values if which in in_fp8 else exact_values
            rows = cast_by_rows(rows) if which in in_fp8 else rows
            parts = [rows.new_zeros(0, weight.data.shape[1])]
            for index, part in enumerate(rows.split(counts) if len(rows) else ()):
                if len(part):
                    parts.append(part @ values(expert(weight, index)).T)
            return torch.cat(parts) + (0 if self.biases[which] is None else self.biases[which][ids])

        inner = product(x[tokens] * weights if case.weights_on_input else x[tokens], 0)
        terms = product(activate(case.activation, *inner.split(case.inner, dim=1)), 1)
        terms = terms if case.weights_on_input else terms * weights
        squares = x.new_zeros(case.tokens).index_add_(0, tokens, terms.square().sum(1))
        exact = torch.zeros_like(x).index_add_(0, tokens, terms)
        # A repeated expert's terms are alike, so they and their errors add up to more.
        return exact, torch.maximum(squares.sqrt(), exact.norm(dim=1))[:, None]

    def step_by_step(self):
        tensors, settings = self.arguments()
        out = self.out.new_empty(self.out.shape)
        settings["options"] = Options(cast_input=self.case.rounding(self.device) == "blocks")
        return octile.reference.fused_moe(self.original_x, *tensors, **settings, out=out).double()

    def expectations(self):
        """They are the same for every plan, so many results may be checked against one set."""
        return *self.exact(), self.step_by_step()

    def check(self, expectations=None):
        case = self.case
        if case.out == "new":
            dtype = getattr(torch, case.x_dtype if case.x_dtype in FLOATS else "bfloat16")
            assert (self.out.dtype, self.out.shape) == (dtype, (case.tokens, case.hidden))
        exact, size, stepwise = expectations or self.expectations()
        ordered = self.local_ids().sort(1).values
        distinct = (ordered >= 0) & (ordered != functional.pad(ordered, (1, 0), value=-1)[:, :-1])
        samples = min(int(distinct.sum()) * case.inner, int(distinct.any(1).sum()) * case.hidden)
        if (rounding := case.rounding(self.device)) == "blocks":
            self._check_like_the_reference(exact, size, stepwise, samples)
        else:
            self._check_against_float64(exact, size, samples, rounding == "rows")
        for buffer in (self.guarded, self.workspace):
            if buffer:
                buffer.assert_intact()

    def _check_like_the_reference(self, exact, size, stepwise, samples):
        # Tensor cores' sums move a few activations by one FP8 step. That moves a token by about
        # 1% of its size, and by more if it has few of them; a wrong term of 16 moves it by 17%.
        narrowest = min(self.case.hidden, self.case.inner)
        self._check_tokens(stepwise, (0.05 + 0.6 / math.sqrt(narrowest)) * size)
        error, baseline = (float((y - exact).norm() / size.norm()) for y in (self.out, stepwise))
        if samples:
            limit = MOST_ERROR + 1 / math.sqrt(samples)
            assert baseline <= limit, f"the step-by-step layer errs by {baseline:.4f}"
        if samples >= ENOUGH_SAMPLES:
            assert error <= ERROR_RATIO * baseline, (
                f"the error is {error:.4f}, and the step-by-step layer's {baseline:.4f}"
            )

    def _check_against_float64(self, exact, size, samples, is_cast):
        """A token with few activations may err by more than the whole layer.

        So may one whose terms cancel. In FP8, that rounding must then explain its result.
        """
        limit = MOST_ERROR_BY_ROWS if is_cast else LAYER_ERROR
        narrowest = min(self.case.hidden, self.case.inner)
        limits, expected = limit * (1.5 + 12 / math.sqrt(narrowest)) * size, exact
        for in_fp8 in ((0, 1), (0,), (1,)) if is_cast else ():
            if (wrong := self._wrong(expected, limits).any(1, keepdim=True)).any():
                expected = torch.where(wrong, self.exact(in_fp8)[0], expected)
        self._check_tokens(expected, limits)
        error = float((self.out - exact).norm() / size.norm())
        assert samples < ENOUGH_SAMPLES // 4 or error <= limit, f"the error is {error:.4f}"

    def _wrong(self, expected, limits):
        difference = self.out.double() - expected
        wrong = ~(difference.norm(dim=1, keepdim=True) <= limits)
        return wrong | ~(difference.abs() <= 5 * limits / math.sqrt(self.case.hidden))

    def _check_tokens(self, expected, limits):
        if (wrong := self._wrong(expected, limits)).any():
            raise AssertionError(self._describe(wrong, expected))

    def _describe(self, wrong, expected):
        ids, tokens = self.local_ids(), wrong.any(1)
        innocent = set(ids[~tokens].unique().tolist())
        suspects = [e for e in ids[tokens].unique().tolist() if e not in innocent]
        first = int(tokens.nonzero()[0])
        lines = [
            describe_errors(wrong, self.out, expected),
            describe_operand("gate_up", self.gate_up),
            describe_operand("down", self.down),
            f"  experts that only wrong tokens use: {runs(suspects) or 'none'}",
            f"  token {first} has experts {ids[first].tolist()} and the norm "
            f"{self.out[first].double().norm():.4g}, expected {expected[first].norm():.4g}",
        ]
        if self.out.is_cuda:
            lines.append(f"  unless the test overrode its options, it ran {self.case.plan()!r}")
        return "\n".join(lines)
