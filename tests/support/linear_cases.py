"""A 4-bit linear as a value, which builds its tensors and checks its result in float64."""

import dataclasses
import functools
import math
from unittest import mock

import torch

import octile
from octile import Options
from octile._native import abi, launch
from octile.formats import read_weight
from octile.ops.gemm import linear
from support.formats import blame_columns, exact_values
from support.four_bit import (
    CAST_LINEAR_ERROR,
    KINDS,
    LINEAR_ERROR,
    make_extreme,
    must_be_uncast,
    packed_between_guards,
    random_weight,
)
from support.gemm_cases import Settable
from support.operands import Buffers
from support.tensors import GUARD_BYTES, Guarded, bits, describe_errors

FEW_ROWS = 64  # which MXFP4 multiplies uncast by default
# Of the root of the sum of an element's squared terms. Rounding both a weight and its scale to
# bfloat16 errs by 0.24% of that, and rounding both operands to e4m3 by 3.7%.
ELEMENT_LIMIT, CAST_ELEMENT_LIMIT = 2.0**-6, 2.0**-2
ENOUGH_SAMPLES = 512


@dataclasses.dataclass(frozen=True, repr=False)
class LinearCase(Settable):
    """`k` grows to a multiple of the kind's group."""

    m: int
    n: int
    k: int
    kind: str
    x_dtype: str = "bfloat16"
    x: str = "packed"  # or "padded", "unaligned" or "columns"
    x_mean: float = 0
    bias: str | None = None
    out: str = "new"  # one of OUT_LAYOUTS makes the GPU call C itself, which takes an output
    out_dtype: str = "bfloat16"  # unless `out` is "new"
    extreme: bool = False  # rows and tokens of very different sizes, and zeros under huge scales
    nan: bool = False  # in one token, and in one row's scales
    options: Options = dataclasses.field(default_factory=Options)
    seed: int = 0

    def may_cast(self):
        if self.kind == "mxfp4" and self.options.cast_input is None:
            if self.x_dtype == "float32":
                return True
            if self.m <= FEW_ROWS:
                return False
        return not must_be_uncast([self.kind], self.options)

    def plan(self):
        """`explain` would not know the scales' type, which decides how many splits fit."""
        weight = _unwritten(self.kind, self.n, KINDS[self.kind].k_near(self.k))
        x = torch.empty(self.m, weight.shape[1], dtype=getattr(torch, self.x_dtype))
        return linear._plan(linear.linear_args(x, weight, None, x.dtype, self.options))

    def check(self, device, guard=GUARD_BYTES):
        """Runs the case and returns its checked output."""
        problem = LinearTensors(self, device, guard)
        problem.run()
        problem.check()
        return problem.out


@functools.lru_cache(maxsize=256)
def _unwritten(kind, n, k):
    row = random_weight(kind, (1, k))
    weight = row.map(lambda tensor: tensor.expand(n, -1) if tensor.dim() else tensor)
    return weight.packed_class().allocate_for(weight)


class LinearTensors(Buffers):
    """A case's tensors, each between guards. The workspace, and any given output, start as NaN."""

    def __init__(self, case, device, guard=GUARD_BYTES):
        super().__init__(device, guard, case.seed, sliced=False)
        self.case, self.workspace, self.guarded, self.out = case, None, None, None
        m, n, k = case.m, case.n, KINDS[case.kind].k_near(case.k)
        self.published = random_weight(case.kind, (n, k), device, case.seed)
        values = self._normal(m, k) + case.x_mean
        if case.extreme:
            spread = 3 if "float16" in (case.x_dtype, case.out_dtype) else 30
            make_extreme(self.published, spread)
            values *= 2 ** ((2 * self._uniform(m, 1) - 1) * spread)
            values[m // 3] = 0
        if case.nan:
            values[m // 2, -1] = math.nan
            bits(self.published.scale)[n // 2, -1] = -1
        self.weight = packed_between_guards(self.published, guard)
        if case.x == "columns":
            self.x = self._output((k, m), case.x_dtype, "packed").tensor.T
        else:
            self.x = self._output((m, k), case.x_dtype, case.x).tensor
        self.x.copy_(values)
        self.bias = case.bias and self._output((1, n), case.bias, "packed").tensor[0]
        if case.bias:
            self.bias.copy_(self._normal(n))
        if case.out != "new" and self.x.is_cuda:
            self.guarded = self._output((m, n), case.out_dtype, case.out)
            self.out = self.guarded.tensor

    def reset(self):
        if self.guarded:
            bits(self.out).fill_(-1)

    def run(self, options=None):
        self.reset()
        with mock.patch.object(launch, "_allocate_workspace", self._poisoned):
            return self._call_c(options) if self.guarded else self.call(options)

    def call(self, options=None):
        """The bare call, with a workspace that holds whatever was there."""
        options = options or self.case.options
        self.out = octile.quantized_linear(self.x, self.weight, self.bias, options=options)
        return self.out

    def _poisoned(self, size, **_):
        self.workspace = Guarded((size,), torch.uint8, self.device, guard=self.guard)
        return self.workspace.tensor

    def _args(self, options):
        weight = read_weight("weight", self.weight)
        self._aligned = linear._addressable(self.x, weight)
        args = linear.linear_args(self._aligned, weight, self.bias, self.out.dtype, options)
        args.stream = launch.current_stream(self.x.get_device())
        return args

    def _call_c(self, options):
        args = self._args(options or self.case.options)
        args.out.data, args.out.row_stride = self.out.data_ptr(), self.out.stride(0)
        if size := linear._plan(args)["workspace_bytes"]:
            args.workspace, args.workspace_bytes = self._poisoned(size).data_ptr(), size
        abi.check(abi.library().octile_linear(bytes(args)))
        return self.out

    def check(self):
        case, x, weight = self.case, self.x.double(), exact_values(self.published)
        if not self.guarded:
            assert (self.out.dtype, self.out.shape) == (self.x.dtype, (case.m, case.n))
        product, size = x @ weight.T, (x.square() @ weight.square().T).sqrt()
        expected = product if self.bias is None else product + self.bias
        # A group's terms share their scale's rounding, and add up if their signs agree.
        spread = size + product.abs() / 4 + (x.abs() @ weight.abs().T / 4 if case.x_mean else 0)
        limit = (CAST_ELEMENT_LIMIT if case.may_cast() else ELEMENT_LIMIT) * spread
        info = torch.finfo(self.out.dtype)
        error = (self.out - expected).abs()
        eps = max(info.eps, 2.0**-20)  # a float32 sum of up to 16 warps' parts rounds each time
        close = error <= limit + eps * (expected.abs() + info.tiny)
        wrong = ~(close | (expected.isnan() & self.out.isnan()))
        if wrong.any():
            actual = self.out.double() - (0 if self.bias is None else self.bias)
            text = describe_errors(wrong, self.out, expected)
            raise AssertionError(text + blame_columns(x, weight, actual, wrong) + self._plan())
        counts = (
            1 / (size + (0 if self.bias is None else self.bias.abs())) if case.extreme else 1
        )  # every row and token alike
        errors, values = ((each * counts).nan_to_num(0, 0, 0) for each in (error, expected))
        if case.n >= 32 and int(values.count_nonzero()) >= ENOUGH_SAMPLES:
            l2 = float(errors.norm() / values.norm())
            most = CAST_LINEAR_ERROR if case.may_cast() else LINEAR_ERROR
            assert l2 <= most, f"L2 error {l2:.2e}{self._plan()}"
        for buffer in (self.guarded, self.workspace):
            if buffer:
                buffer.assert_intact()

    def _plan(self):
        if not self.x.is_cuda or self.x.dtype == torch.float32:
            return ""
        plan = linear._plan(self._args(self.case.options))
        return (
            f"\n  it ran {plan['kernel']} with {plan['splits']} splits, for K = {self.x.shape[1]}"
        )
