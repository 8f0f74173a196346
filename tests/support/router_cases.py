"""A router call as a value, which builds its tensors and checks its result in float64."""

import dataclasses
import math
import random
from unittest import mock

import torch

import octile
from octile._native import launch
from support.gemm_cases import Settable
from support.tensors import GUARD_BYTES, Guarded, assert_same_bits

FLOATS = ("bfloat16", "float16", "float32")
SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
LOGIT_ERROR = 3e-5  # of sums in float32, for logits of about 1


@dataclasses.dataclass(frozen=True, repr=False)
class RouterCase(Settable):
    tokens: int
    experts: int
    hidden: int
    top_k: int
    x_dtype: str = "bfloat16"
    router_dtype: str = "bfloat16"
    bias: str | None = None  # these three are types
    selection_bias: str | None = None
    norm: str | None = None
    residual: bool = False
    scoring: str = "softmax"
    groups: int | None = None
    top_groups: int | None = None
    renormalize: bool = True
    scale: float = 1.0
    padding: bool = False
    batch_invariant: bool = False
    kernel: str | None = None
    gap: int = 0  # elements between rows
    seed: int = 0

    def check(self, device, guard=GUARD_BYTES):
        problem = RouterTensors(self, device, guard)
        problem.check(problem.run())


QWEN = RouterCase(1, 128, 2048, 8)
DEEPSEEK = RouterCase(
    *(1, 256, 7168, 8),
    selection_bias="float32",
    scoring="sigmoid",
    groups=8,
    top_groups=4,
    scale=2.5,
)
GPT_OSS = RouterCase(1, 32, 2880, 4, bias="bfloat16")


def scores_of(scoring, logits):
    """The manual's formulas, written apart from the reference's."""
    if scoring == "softmax":
        return (logits - logits.logsumexp(-1, keepdim=True)).exp()
    return 1 / (1 + (-logits).exp()) if scoring == "sigmoid" else logits.exp().log1p().sqrt()


class RouterTensors:
    """A case's tensors, each between guards. The workspace starts as NaN."""

    def __init__(self, case, device, guard=GUARD_BYTES):
        self.case, self.device, self.guard, self.buffers = case, device, guard, []
        self.generator = torch.Generator(device).manual_seed(case.seed)
        rows = case.tokens, case.hidden
        self.x = self._normal(rows, case.x_dtype)
        self.router = self._normal(
            (case.experts, case.hidden), case.router_dtype, case.hidden**-0.5
        )
        self.bias = case.bias and self._normal((case.experts,), case.bias)
        spread = 1 / case.experts if case.scoring == "softmax" else 0.2
        self.selection_bias = case.selection_bias and self._normal(
            (case.experts,), case.selection_bias, spread
        )
        self.weight = case.norm and self._normal((case.hidden,), case.norm, 0.2).add_(1)
        self.residual = self._normal(rows, case.x_dtype, 3) if case.residual else None
        self.sum = self.x + self.residual if case.residual else self.x
        self.is_padding = self._normal((case.tokens,), "float32") > 0.5 if case.padding else None

    def _normal(self, shape, dtype, deviation=1):
        strides = (shape[1] + self.case.gap, 1) if len(shape) == 2 else None
        self.buffers.append(
            Guarded(shape, getattr(torch, dtype), self.device, strides, 0, self.guard)
        )
        values = torch.randn(shape, generator=self.generator, device=self.device)
        return self.buffers[-1].tensor.copy_(values * deviation)

    def call(self):
        """The norm if there is one, the ids and the weights."""
        case = self.case
        names = [
            "scoring",
            "groups",
            "top_groups",
            "renormalize",
            "scale",
            "batch_invariant",
            "kernel",
        ]
        settings = {name: getattr(case, name) for name in names}
        settings.update(
            bias=self.bias, selection_bias=self.selection_bias, is_padding=self.is_padding
        )
        if not case.norm:
            return octile.select_experts(self.x, self.router, case.top_k, **settings)
        return octile.rms_norm_select_experts(
            self.x,
            self.weight,
            self.router,
            case.top_k,
            eps=0.01,
            residual=self.residual,
            **settings,
        )

    def run(self):
        def poisoned(size, dtype, device):
            self.buffers.append(Guarded((size,), dtype, device, guard=self.guard))
            return self.buffers[-1].tensor

        with mock.patch.object(launch, "_allocate_workspace", poisoned):
            return self.call()

    def check(self, results):
        *normed, ids, weights = results
        for buffer in self.buffers:
            buffer.assert_intact()
        assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
        assert ids.shape == weights.shape == (self.case.tokens, self.case.top_k)
        inputs = [self.x.double()]
        if normed:
            if self.case.residual:
                assert_same_bits(self.residual, self.sum)
            x = self.sum.double()
            exact = x / (x.square().mean(-1, keepdim=True) + 0.01).sqrt() * self.weight.double()
            step = torch.finfo(self.x.dtype).eps / 2 + 1e-6
            assert normed[0].dtype == self.x.dtype
            torch.testing.assert_close(normed[0].double(), exact, rtol=step, atol=1e-7)
            inputs = [normed[0].double()] + [exact] * (not self.case.batch_invariant)
        if self.case.padding:
            assert (ids[self.is_padding] == -1).all() and (weights[self.is_padding] == 0).all()
            real = ~self.is_padding
            ids, weights, inputs = ids[real], weights[real], [each[real] for each in inputs]
        faults = [self._fault(each, ids.long(), weights.double()) for each in inputs]
        assert None in faults, faults

    def _fault(self, x, ids, weights):
        """What is wrong with the choice for this input, beyond what float32 leaves open."""
        case = self.case
        if not ((ids >= 0) & (ids < case.experts)).all() or (ids.sort().values.diff() == 0).any():
            return "ids repeat, or are out of range"
        logits = x @ self.router.double().T + (0 if self.bias is None else self.bias)
        scores = scores_of(case.scoring, logits)
        keys = scores + (0 if self.selection_bias is None else self.selection_bias)
        slack = 2 * LOGIT_ERROR * scores.amax(-1, keepdim=True)
        chosen, others = keys.gather(-1, ids), keys.scatter(-1, ids, -math.inf)
        if case.groups:
            grouped = keys.unflatten(-1, (case.groups, -1)).sort(descending=True).values
            group_keys = grouped[..., : 2 if case.selection_bias else 1].sum(-1)
            ranked = torch.nn.functional.pad(group_keys, (0, 1), value=-9).sort(descending=True)[0]
            last_kept, first_left = ranked[:, case.top_groups - 1 :][:, :2].split(1, -1)
            size = case.experts // case.groups
            if (group_keys.gather(-1, ids // size) < last_kept - 2 * slack).any():
                return "an expert lies outside the best groups"
            surely_kept = group_keys > first_left + 2 * slack
            others = others.where(surely_kept.repeat_interleave(size, -1), -math.inf)
        if (chosen.diff() > slack).any() or (others > chosen[:, -1:] + slack).any():
            return "the ids are not the best, in their order"
        expected = scores.gather(-1, ids)
        expected = (
            expected / (expected.sum(-1, keepdim=True) if case.renormalize else 1) * case.scale
        )
        errors = (weights / expected - 1).abs()
        return None if (errors <= LOGIT_ERROR).all() else f"weights err by {errors.max():.2e}"


def random_router_case(seed):
    draw = random.Random(f"router {seed}")
    groups = draw.choice([None, None, 1, 2, 3, 8, 16, 40])
    experts = draw.choice([1, 3, 8, 20, 32, 60, 128, 160, 256, 384, 520, 1000, 1100])
    experts = max(experts // (groups or 1), 1) * (groups or 1)
    top_groups = groups and draw.randint(1, groups)
    eligible = experts // groups * top_groups if groups else experts
    x_dtype, has_norm = draw.choice([*FLOATS, *["bfloat16"] * 4]), draw.random() < 0.5
    norm = draw.choice([*FLOATS, *[x_dtype] * 5]) if has_norm else None
    return RouterCase(
        draw.choice([1, 2, 7, 8, 9, 16, 17, 40, 64, 65, 129, 300, 700, 1500]),
        experts,
        draw.choice([8 * draw.randint(1, 40), 16 * draw.randint(1, 600)]),
        min(draw.choice([1, 2, 4, 6, 8, 10, 22, 32, 33, 100]), eligible),
        x_dtype,
        draw.choice([*FLOATS, *[x_dtype] * 3]),
        *(draw.choice([None, None, *FLOATS]) for _ in range(2)),
        norm,
        has_norm and draw.random() < 0.7,
        draw.choice(SCORINGS),
        groups,
        top_groups,
        renormalize=draw.random() < 0.7,
        scale=draw.choice([1.0, 2.5]),
        padding=draw.random() < 0.2,
        batch_invariant=draw.random() < 0.1,
        gap=draw.choice([0, 0, 8, 3]),
        seed=seed,
    )
