"""A GEMM problem as a value, which builds its tensors and checks its result in float64."""

import dataclasses
import math

import torch

import octile
from octile import Options
from octile.scaled import round_up
from support.formats import (
    blame_columns,
    describe_operand,
    exact_values,
    folding_bound,
)
from support.gpu import context_is_lost
from support.operands import Buffers
from support.tensors import GUARD_BYTES, POISON, bits, describe_errors

OUT_DTYPES = ("bfloat16", "float16", "float32")
ROW_GROUPED = ("offsets", "indices", "masked")
L2_LIMITS = {torch.bfloat16: 2.5e-3, torch.float16: 1e-3, torch.float32: 1e-3}
# Tensor cores keep about 14 bits while they add the 128 products of one block.
ELEMENT_LIMIT = 2.0**-7


class Settable:
    """For a frozen dataclass with `options`. It prints as the call that makes it."""

    def __repr__(self):
        return _changed_fields(self)

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def using(self, **options):
        return self.but(options=dataclasses.replace(self.options, **options))


@dataclasses.dataclass(frozen=True, repr=False)
class Case(Settable):
    """`sizes` are the groups' rows, or columns if K-grouped; `m` or `k` grows to hold them."""

    m: int
    n: int
    k: int
    layout: str = "dense"
    sizes: tuple = ()
    alignment: int = 1
    gap: int | None = None  # indices: this much padding precedes each group, whatever the alignment
    expected_m: int | None = None
    batch: int | None = None
    shared_b: bool = False
    granularity: tuple = (1, 128)  # row groups take only b's, and K groups neither
    formats: tuple = (None, None)  # of FORMAT_BLOCKS, in place of the granularity's blocks
    scale_dtypes: tuple = ("float32", "float32")  # MX has its own
    packed: bool = False
    a_dtype: str = "float8_e4m3fn"
    out_dtype: str = "bfloat16"
    bias: str | None = None
    accumulate: bool = False
    scales: tuple = ("fast", "fast")
    sliced: bool = False
    out: str = "packed"
    extreme: bool = False  # every FP8 value, scales over 2^40, and some zeros and NaN
    spread: int = 0  # each operand's rows differ in size by up to 2^spread
    loose: bool = False  # some MX blocks are zeros or tiny, under scales far above the others
    options: Options = dataclasses.field(default_factory=Options)
    seed: int = 0

    def spans(self):
        """Each group's first and end row, or column."""
        spans, end = [], 0
        for size in self.sizes:
            start = 0 if self.layout == "masked" else round_up(end, self.alignment)
            start = start if self.gap is None else end + self.gap
            end = start + size
            spans.append((start, end))
        return spans

    def routing(self, m):
        if self.layout != "indices":
            return [end for _, end in self.spans()]
        indices = [-1] * m
        for group, (start, end) in enumerate(self.spans()):
            indices[start:end] = [group] * (end - start)
        return indices

    def check(self, device, guard=GUARD_BYTES):
        """Runs the case and returns its checked output."""
        problem = GemmTensors(self, device, guard)
        problem.run()
        problem.check()
        return problem.out


def _changed_fields(value):
    shown = []
    for field in dataclasses.fields(value):
        given = getattr(value, field.name)
        if given != (Options() if field.name == "options" else field.default):
            text = _changed_fields(given) if dataclasses.is_dataclass(given) else repr(given)
            shown.append(f"{field.name}={text}")
    return f"{type(value).__name__}({', '.join(shown)})"


def check_all(cases, device):
    """Checks every case, and reports the failures together."""
    failures = []
    for case in cases:
        try:
            case.check(device)
        except (AssertionError, RuntimeError, octile.OctileError) as error:
            failures.append(f"{case}: {error}")
            if device != "cpu" and context_is_lost():
                break
    if failures:
        raise AssertionError("\n".join([f"{len(failures)} of {len(cases)} failed", *failures[:4]]))


class GemmTensors(Buffers):
    """A case's tensors. Padding, gaps between rows and the output all start as NaN."""

    def __init__(self, case, device, guard=GUARD_BYTES):
        super().__init__(
            device, guard, case.seed, case.sliced, case.extreme, case.spread, case.loose
        )
        self.case = case
        m, n, k, groups = case.m, case.n, case.k, (len(case.sizes),)
        reach = max([end for _, end in case.spans()], default=0)
        if case.layout == "dense":
            self.granularity = case.granularity
            a_batch = out_batch = () if case.batch is None else (case.batch,)
            b_batch = () if case.shared_b else a_batch
        elif case.layout == "k_grouped":
            self.granularity, k = (1, 1), max(k, round_up(reach, 16))
            a_batch, b_batch, out_batch = (), (), groups
        else:
            self.granularity, m, b_batch = (1, case.granularity[1]), max(m, reach), groups
            a_batch = out_batch = groups if case.layout == "masked" else ()
        k = round_up(k, 32) if case.formats[1] == "mxfp4" else k
        self.a = self._either((*a_batch, m, k), case.a_dtype, 0)
        self.b = self._either((*b_batch, n, k), "float8_e4m3fn", 1)
        if case.packed:
            self.b = octile.pack(self.b)
        self.bias = case.bias and (self._normal(n) * 10).to(getattr(torch, case.bias))
        self.guarded = self._output((*out_batch, m, n), case.out_dtype, case.out)
        self.out = self.guarded.tensor
        self.initial = (self._normal(*self.out.shape) * 10).to(self.out.dtype)
        self.routing = torch.tensor(case.routing(m), dtype=torch.int32, device=device)
        self.valid = self._valid_rows()
        self.poison_padding()
        self.reset()

    def _either(self, shape, dtype, which):
        case = self.case
        format = case.scales[which], case.formats[which], case.scale_dtypes[which]
        return self._operand(shape, dtype, self.granularity[which], *format)

    def _parts(self):
        """For each group with work: its place in a, in b and in the output."""
        if self.case.layout == "dense":
            yield (), (), ()
        for group, (start, end) in enumerate(self.case.spans()):
            span = slice(start, end)
            if self.case.layout == "k_grouped":
                yield (slice(None), span), (slice(None), span), group
            elif end > start:
                rows = (group, span) if self.case.layout == "masked" else span
                yield rows, group, rows

    def _valid_rows(self):
        valid = torch.zeros(self.out.shape[:-1], dtype=torch.bool)
        for *_, rows in self._parts():
            valid[rows] = True
        return valid.to(self.device)[..., None]

    def poison_padding(self, byte=POISON, scale=math.nan):
        if self.case.layout in ROW_GROUPED:
            bits(self.a.data).masked_fill_(~self.valid, byte)
            if self.case.formats[0] != "per_tensor":
                poison = torch.tensor(scale).to(self.a.scale.dtype)
                bits(self.a.scale).masked_fill_(~self.valid, int(bits(poison)))

    def reroute(self, sizes):
        """New groups, and new rows for them, in the same memory."""
        self.case = self.case.but(sizes=sizes)
        self.routing.copy_(torch.tensor(self.case.routing(self.out.shape[-2])))
        self.refill()

    def refill(self):
        """New values for `a`, in the same memory."""
        fresh = self._either(self.a.data.shape, self.case.a_dtype, 0)
        for old, new in zip(self.a, fresh, strict=True):
            bits(old).copy_(bits(new))
        self.valid = self._valid_rows()
        self.poison_padding()
        self.reset()

    def reset(self):
        if self.case.accumulate:
            self.out.copy_(self.initial)
        else:
            bits(self.out).fill_(-1)

    def run(self, options=None):
        case, a, b = self.case, self.a, self.b
        common = {"out": self.out, "options": options or case.options}
        if case.layout == "dense":
            return octile.gemm(a, b, bias=self.bias, accumulate=case.accumulate, **common)
        if case.layout == "k_grouped":
            return octile.k_grouped_gemm(a, b, self.routing, accumulate=case.accumulate, **common)
        return octile.grouped_gemm(a, b, self.groups(), expected_m=case.expected_m, **common)

    def groups(self):
        if self.case.layout == "masked":
            return octile.Masked(self.routing)
        layout = octile.Offsets if self.case.layout == "offsets" else octile.Indices
        return layout(self.routing, self.case.alignment)

    def result(self):
        """A copy of the output with its padding rows zeroed, to compare bits."""
        return self.out.masked_fill(~self.valid, 0)

    def expected(self):
        """The float64 result, and the size of the terms that each element sums."""
        all_a, all_b = exact_values(self.a), exact_values(self.b)
        expected, size = self.out.new_zeros(2, *self.out.shape, dtype=torch.float64)
        for in_a, in_b, in_out in self._parts():
            a, b = all_a[in_a], all_b[in_b]
            expected[in_out] = a @ b.mT
            if self.case.extreme:
                # A value that folding rounds away may meet a very large one.
                a = a.abs() + folding_bound(self.a, in_a) / ELEMENT_LIMIT
                b = b.abs() + folding_bound(self.b, in_b) / ELEMENT_LIMIT
                size[in_out] = a @ b.mT
            else:
                size[in_out] = (a.square_() @ b.square_().mT).sqrt_()
        if self.bias is not None:
            expected += self.bias
        if self.case.accumulate:
            expected += self.initial
        return expected, size

    def check(self):
        expected, size = self.expected()
        error = (self.result() - expected).abs()
        rounded = expected.abs() + torch.finfo(self.out.dtype).tiny
        if self.case.accumulate:
            rounded += self.initial.abs()
        close = error <= ELEMENT_LIMIT * size + torch.finfo(self.out.dtype).eps * rounded
        wrong = ~(close | (expected.isnan() & self.out.isnan()))
        stray = ~self.valid & (bits(self.out) != -1) & (self.case.layout != "indices")
        weight = 1 / size.clamp_min(1e-300) if self.case.spread else 1  # every row counts alike
        l2 = (error * weight).norm() / (expected * weight).norm()
        summary = [wrong.sum(), stray.sum(), self.valid.sum(), l2]
        any_wrong, any_stray, rows, l2 = torch.stack([value.double() for value in summary]).tolist()
        if any_wrong:
            raise AssertionError(self._describe(wrong, expected))
        if any_stray:
            raise AssertionError(
                "wrote padding rows: " + describe_errors(stray, self.out, expected)
            )
        # The L2 limits are averages over normal data, which a few elements may exceed.
        if not self.case.extreme and rows * self.case.n >= 1024 and l2 > L2_LIMITS[self.out.dtype]:
            raise AssertionError(f"the relative L2 error is {l2:.2e}")
        self.guarded.assert_intact()

    def _describe(self, wrong, expected):
        lines = [describe_errors(wrong, self.out, expected)]
        lines += [describe_operand("a", self.a), describe_operand("b", self.b)]
        text = "\n".join(lines)
        if self.case.layout == "dense" and wrong.dim() == 2 and not self.case.accumulate:
            product = self.out.double() - (0 if self.bias is None else self.bias)
            text += blame_columns(exact_values(self.a), exact_values(self.b), product, wrong)
        return text
