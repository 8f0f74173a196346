"""Cases that force one gemv instance."""

import functools
import random

import octile
from octile import Options
from octile.scaled import round_up
from support.formats import SCALE_DTYPES
from support.gemm_cases import Case
from support.gemm_fuzz import GRANULARITIES, random_case, random_size
from support.gemm_instances import formats_for
from support.operands import SCALE_LAYOUTS


@functools.cache
def gemv_instances():
    return [kernel for kernel in octile.kernels() if kernel.family == "gemv"]


def ragged_case(kernel):
    """Each warp takes several batches, and K ends inside a block of the last."""
    tokens, rows = kernel.manifest["tile"]
    options = Options(kernel=kernel.name)
    return Case(
        tokens - 1, 9 * rows + 5, 70 * 128 + 96, formats=formats_for(kernel), options=options
    )


def size_cases(kernel):
    case, tokens = ragged_case(kernel), kernel.manifest["tile"][0]
    least_k = 32 if case.formats[1] else 16
    cases = [case, case.but(m=tokens, n=4096, k=2048), case.but(m=1, n=1, k=least_k)]
    cases += [case.but(m=m, k=128 * m + least_k) for m in range(1, tokens + 1)]
    cases += [case.using(constant_b=True), case.using(pdl=False), case.but(batch=1)]
    return [each.but(packed=packed) for each in cases for packed in (False, True)]


def layout_cases(kernel):
    case = ragged_case(kernel).but(k=1024)
    odd = case.but(out="unaligned", sliced=True, accumulate=True)
    return [
        odd.but(out_dtype="float16", bias="float32"),
        odd.but(out_dtype="float32", bias="bfloat16", packed=True),
        case.but(out="padded", bias="float16"),
        *(case.but(scales=(layout, layout)) for layout in SCALE_LAYOUTS),
        *(case.but(granularity=granularity) for granularity in GRANULARITIES),
    ]


def format_cases(kernel):
    case = ragged_case(kernel).but(k=1024 + 32, out_dtype="float32")
    own = case.formats[1]
    cases = [case.but(scale_dtypes=(name, name)) for name in SCALE_DTYPES[1:]]
    cases += [case.but(formats=(name, own or name)) for name in ("per_row", "per_tensor", "mxfp8")]
    hard = [case.but(extreme=True), case.but(spread=40), case.but(loose=True)]
    return cases + [each.but(packed=packed) for each in hard for packed in (False, True)]


def random_gemv_case(seed, kernels):
    """A valid dense problem of a few rows, which forces one of `kernels`."""
    draw, case = random.Random(f"gemv {seed}"), random_case(seed, layout="dense")
    kernel = draw.choice(kernels)
    b_format = formats_for(kernel)[1] or draw.choice([None, None, "per_row", "per_tensor"])
    return case.but(
        m=draw.randint(1, kernel.manifest["tile"][0]),
        k=round_up(16 * random_size(draw, 700) + 1, 32 if b_format == "mxfp4" else 16),
        batch=None,
        shared_b=False,
        a_dtype="float8_e4m3fn",
        formats=(draw.choice([None, None, "per_row", "mxfp8"]), b_format),
        scale_dtypes=tuple(draw.choice(["float32", draw.choice(SCALE_DTYPES)]) for _ in "ab"),
        packed=draw.random() < 0.5,
        loose=draw.random() < 0.5,
    ).using(
        kernel=kernel.name, sm_limit=None, batch_invariant=False, constant_b=draw.random() < 0.5
    )
