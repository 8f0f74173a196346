"""Cases that force one GEMM instance of the library."""

import functools

import pytest

import octile
from octile import Options
from octile.scaled import ceil_div
from support.gemm_cases import Case
from support.gpu import why_no_gpu

A_DTYPES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
LONG_K = 9 * 128 + 48  # past an unrolled loop of 8 blocks, with a tail


@functools.cache
def gemm_instances(formats=("fp8",)):
    """Those that run any `gemm` on a b of these formats: not gemv's, nor the layer's own."""
    return [
        kernel
        for kernel in octile.kernels()
        if kernel.family in ("tuned", "collective")
        and kernel.manifest.get("epilogue", "plain") == "plain"
        and kernel.manifest.get("loader", "tma") == "tma"
        and kernel.manifest.get("format", "fp8") in formats
    ]


def mx_instances():
    return gemm_instances(("mxfp8", "mxfp4"))


def formats_for(kernel):
    """A case's `formats`."""
    name = kernel.manifest.get("format", "fp8")
    return None, None if name == "fp8" else name


def each_instance(kernels):
    """Without a GPU one placeholder remains, so that the test is skipped with the reason."""
    params = [pytest.param(kernel, id=kernel.name) for kernel in kernels]
    return pytest.mark.parametrize("kernel", params or ([None] if why_no_gpu() else []))


def granularities(kernel):
    """An MX format takes the place of b's rows, so one value of those stands for both."""
    listed = [tuple(granularity) for granularity in kernel.manifest["granularities"]]
    return sorted({(rows, 128) for rows, _ in listed}) if formats_for(kernel)[1] else listed


def cluster_tile(kernel):
    """The rows and columns that one cluster computes at a time, and its CTAs."""
    (tile_m, tile_n), (cluster_m, cluster_n) = kernel.manifest["tile"], kernel.manifest["cluster"]
    return tile_m * cluster_m, tile_n * cluster_n, cluster_m * cluster_n


def dense_case(kernel, granularity, schedule, splits=2):
    """Ragged edges, and so few SMs that each CTA takes many tiles, the last wave a partial one."""
    rows, columns, ctas = cluster_tile(kernel)
    m, n = max(4 * rows, 128) + 5, max(4 * columns, 384) + 24
    tiles = ceil_div(m, rows) * ceil_div(n, columns)
    splits = splits if schedule == "split_k" else None
    # Stream-K splits only the last wave, and only if that leaves clusters idle to help.
    clusters = 3 if splits else next(c for c in range(7, 20) if 0 < tiles % c <= c * 2 // 3)
    sm_limit = clusters * ctas * (splits or 1)
    return Case(
        m=m,
        n=n,
        k=LONG_K,
        granularity=granularity,
        formats=formats_for(kernel),
        a_dtype=A_DTYPES[kernel.manifest["a_dtype"]],
        options=Options(kernel=kernel.name, schedule=schedule, splits=splits, sm_limit=sm_limit),
    )


def short_k_cases(kernel):
    """K fits a tuned instance's stages, and each CTA's tiles share one operand, which it keeps."""
    if kernel.family != "tuned":
        return []
    case = dense_case(kernel, granularities(kernel)[0], "data_parallel")
    rows, columns, ctas = cluster_tile(kernel)
    case = case.but(m=3 * rows - 5, n=5 * columns + 24, k=128 + 48).using(sm_limit=3 * ctas)
    in_runs = [case.using(raster=raster, swizzle=1) for raster in ("along_m", "along_n")]
    in_turn = case.using(raster="along_n", swizzle=3)
    return [
        *in_runs,
        in_turn,
        in_turn.but(k=128, batch=2, out_dtype="float32").using(constant_b=True),
        in_runs[0].but(k=3 * 128, batch=2, shared_b=True, scales=("row_major", "strided")),
        in_runs[0].but(k=4 * 128, m=rows - 5, batch=3).using(sm_limit=2 * ctas),
    ]


def grouped_cases(kernel):
    """One case for each layout and alignment that a tuned instance serves."""
    rows, columns, ctas = cluster_tile(kernel)
    base = Case(
        m=0,
        n=max(2 * columns, 256) + 24,
        k=3 * 128 + 48,
        sizes=(2 * rows + 3, 0, 1, rows, 37, 0, rows + 17, 150),
        formats=formats_for(kernel),
        a_dtype=A_DTYPES[kernel.manifest["a_dtype"]],
        options=Options(kernel=kernel.name, sm_limit=3 * ctas),
    )
    cases = []
    if kernel.family == "tuned" and (1, 128) in granularities(kernel):
        cases += [base.but(layout="offsets", alignment=alignment) for alignment in (1, 64)]
        cases += [base.but(layout="indices", alignment=alignment) for alignment in (16, 128)]
        cases += [base.but(layout="indices", alignment=128, gap=3), base.but(layout="masked")]
        ragged = base.but(layout="k_grouped", m=rows + 70, formats=(None, "per_row"))
        cases += [] if base.formats[1] else [ragged]
    if kernel.family == "tuned" and (1, 1) in granularities(kernel) and not base.formats[1]:
        by_row = base.but(granularity=(1, 1))
        cases += [by_row.but(layout="offsets"), by_row.but(layout="masked")]
        cases += [by_row.but(layout="indices", alignment=16)]
        cases += [base.but(layout="k_grouped", m=2 * rows + 5, sizes=(0, 128, 1152, 0, 256, 0))]
        cases += [cases[-1].but(sizes=(3, 0, 70, 500, 67, 130))]
    if "split_k" in kernel.manifest["schedules"]:
        by_layout = {case.layout: case for case in cases if case.layout != "k_grouped"}
        for splits, case in enumerate(by_layout.values(), 2):
            split = case.but(k=LONG_K).using(schedule="split_k", splits=splits)
            cases.append(split.using(sm_limit=None if splits == 2 else 3 * splits * ctas))
    return cases
