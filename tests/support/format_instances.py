"""Cases that force one instance on formats other than float32 blocks."""

from octile import Options
from octile.scaled import round_up
from support.formats import SCALE_DTYPES
from support.gemm_instances import (
    A_DTYPES,
    dense_case,
    formats_for,
    granularities,
    grouped_cases,
    short_k_cases,
)
from support.moe_cases import ACTIVATIONS, MoeCase
from support.moe_instances import direct_cases, forced_case
from support.operands import SCALE_LAYOUTS


def mx_cases(kernel):
    """For an instance that unpacks MX weights. The plainest case comes first."""
    case = dense_case(kernel, (1, 128), "data_parallel").but(out_dtype="float32")
    cases = [case.but(m=16, n=64, k=128), case.but(m=1, n=1, k=64), case.but(m=3, n=8, k=96)]
    for schedule in kernel.manifest["schedules"]:
        scheduled = dense_case(kernel, (1, 128), schedule, splits=3)
        odd = scheduled.but(n=scheduled.n - 3, out="unaligned", scales=("strided", "strided"))
        cases += [
            scheduled,
            odd.but(out_dtype="float16", bias="float32", accumulate=True),
            scheduled.but(batch=2, sliced=True, packed=kernel.manifest["format"] == "mxfp4"),
        ]
    cases += [case.but(k=1024, scales=("fast", layout)) for layout in SCALE_LAYOUTS]
    cases += [case.but(extreme=True), case.but(spread=40), case.but(granularity=(128, 128))]
    cases += [case.but(loose=True), case.but(loose=True, extreme=True)]
    cases += [case.but(formats=(name, case.formats[1])) for name in ("mxfp8", "per_row")]
    if kernel.manifest["format"] == "mxfp8":
        cases += [case.but(formats=(None, "mxfp8_32x32"), loose=loose) for loose in (False, True)]
    grouped = grouped_cases(kernel)
    cases += [each.but(packed=kernel.manifest["format"] == "mxfp4") for each in grouped[::3]]
    return cases + grouped + short_k_cases(kernel)


def mx_layer_case(kernel):
    name, pre_cast = formats_for(kernel)[1], kernel.manifest["a_dtype"] == "e5m2"
    return MoeCase(
        *(150, 6, 416, 288, 3, "skewed"),
        x_dtype=A_DTYPES["e5m2"] if pre_cast else "bfloat16",
        formats=(name, name),
        biases=("bfloat16", "float32"),
        options=Options(kernel=kernel.name, down_kernel=None if pre_cast else kernel.name),
    )


def per_row_cases(kernel):
    """For a tuned instance. Scales for each row of b are applied once, before the bias."""
    granularity, cases = granularities(kernel)[0], []
    for schedule in kernel.manifest["schedules"]:
        case = dense_case(kernel, granularity, schedule).but(formats=(None, "per_row"))
        cases.append(case.but(bias="float32"))
    odd = case.but(n=case.n - 3, out="unaligned", scales=("strided", "strided"), accumulate=True)
    cases += [odd.but(batch=2, out_dtype="float32", scale_dtypes=SCALE_DTYPES[2:])]
    if granularities(kernel)[-1][1] == 128:  # one scale in all is read as 128x128 blocks
        cases += [cases[0].but(formats=("per_row", "per_tensor"))]
    grouped = [each for each in grouped_cases(kernel) if each.layout != "k_grouped"]
    return cases + [each.but(formats=(None, "per_row")) for each in grouped[::4]]


def collective_cases(kernel):
    """Its scales are first copied as floats, one for each block."""
    cases = []
    for granularity in granularities(kernel):
        case = dense_case(kernel, granularity, kernel.manifest["schedules"][-1])
        names = tuple("per_row" if rows == 1 else "per_tensor" for rows in granularity)
        cases += [case.but(formats=names), case.but(scale_dtypes=SCALE_DTYPES[1::2])]
    return cases


def direct_mxfp4_cases():
    """Packed or as published, in either weight or in both."""
    cases = [
        case.but(hidden=round_up(case.hidden, 32), inner=round_up(case.inner, 32))
        for case in direct_cases()
    ]
    cases = [case.but(formats=("mxfp4", "mxfp4")) for case in cases]
    long = cases[1].but(hidden=2880, inner=1056, activation=ACTIVATIONS["gpt_oss"])
    mixed = [long.but(formats=formats) for formats in (("mxfp4", None), ("per_row", "mxfp4"))]
    cases += [long, long.but(loose=True), *mixed]
    return [case.but(packed=packed) for case in cases for packed in (False, True)]


def per_row_layer_cases(kernel=None):
    """For an instance that serves only the layer, or by default the direct one."""
    case = forced_case(kernel).but(experts=6) if kernel else direct_cases()[0]
    per_row = case.but(formats=("per_row", "per_row"))
    return [
        per_row,
        per_row.but(biases=("bfloat16", "float32"), scales="strided", scale_dtype="bfloat16"),
        case.but(formats=("per_tensor", "per_tensor"), scale_dtype="float16"),
        case.but(scale_dtype="float8_e8m0fnu"),
    ]
