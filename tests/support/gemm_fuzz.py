"""Seeded random GEMM problems of every layout."""

import random

from octile import Options
from octile.scaled import round_up
from support.formats import FORMAT_BLOCKS, SCALE_DTYPES
from support.gemm_cases import OUT_DTYPES, ROW_GROUPED, Case
from support.gemm_instances import A_DTYPES, cluster_tile, formats_for, granularities
from support.operands import OUT_LAYOUTS, SCALE_LAYOUTS

GRANULARITIES = ((1, 1), (1, 128), (128, 1), (128, 128))
GROUPED_GRANULARITY = {"offsets": (1, 128), "indices": (1, 128), "masked": (1, 128)}
GROUPED_GRANULARITY["k_grouped"] = (1, 1)


def random_size(draw, most):
    """As likely small as large, and often next to a multiple of a tile's size."""
    size = int((most + 1) ** draw.random())
    if draw.random() < 0.4:
        size = round_up(size, draw.choice([8, 16, 64, 128])) + draw.choice([-1, 0, 0, 1])
    return 0 if draw.random() < 0.02 else size


def random_sizes(draw, groups, most):
    """Rows per group: even, mostly empty, or nearly all in one group."""
    shape = draw.choice(["even", "sparse", "skewed"])
    sizes = [random_size(draw, most if shape != "skewed" else 3) for _ in range(groups)]
    if shape == "sparse":
        sizes = [size * (draw.random() < 0.3) for size in sizes]
    if shape == "skewed":
        sizes[draw.randrange(groups)] = 4 * most + draw.randrange(16)
    return tuple(sizes)


def random_case(seed, kernels=(), layout=None):
    """A valid problem. Most force one of `kernels`, which may refuse it as unsupported."""
    draw = random.Random(seed)
    layout = layout or draw.choice(["dense"] * 4 + list(GROUPED_GRANULARITY))
    granularity = GROUPED_GRANULARITY.get(layout) or draw.choice(GRANULARITIES)
    if layout in ROW_GROUPED and draw.random() < 0.2:
        granularity = (1, 1)
    extreme = draw.random() < 0.2
    case = Case(
        m=random_size(draw, 1200),
        n=random_size(draw, 1200),
        k=16 * random_size(draw, 160),
        layout=layout,
        granularity=granularity,
        a_dtype=A_DTYPES["e5m2" if draw.random() < 0.2 else "e4m3"],
        out_dtype=draw.choice(["bfloat16", "float32"] if extreme else OUT_DTYPES),
        accumulate=layout in ("dense", "k_grouped") and draw.random() < 0.3,
        scales=tuple(draw.choice(["fast", draw.choice(SCALE_LAYOUTS)]) for _ in "ab"),
        sliced=draw.random() < 0.3,
        out=draw.choice(OUT_LAYOUTS),
        extreme=extreme,
        options=Options(
            raster=draw.choice([None, None, "along_m", "along_n"]),
            swizzle=draw.choice([None, None, 1, 2, 4, 8]),
            sm_limit=draw.choice([None, None, 1, 2, 7, 16, 50]),
            pdl=draw.choice([None, True, False]),
            batch_invariant=draw.random() < 0.1,
        ),
        seed=seed,
    )
    case = _dense(draw, case) if layout == "dense" else _grouped(draw, case)
    fitting = [
        kernel
        for kernel in kernels
        if granularity in granularities(kernel) and (kernel.family == "tuned" or layout == "dense")
    ]
    return _forced(draw, case, draw.choice(fitting)) if fitting and draw.random() < 0.7 else case


def random_format_case(seed, kernels=()):
    """A random problem in other formats. Some force one of `kernels` that suits b's."""
    draw, case = random.Random(f"formats {seed}"), random_case(seed)
    a_formats = [None, None, "per_row", "per_tensor", "mxfp8"]
    a_formats += ["mxfp8_32x32"] * (case.layout == "dense")
    b_formats = [None, "per_row", "mxfp4", *FORMAT_BLOCKS]
    if case.layout == "k_grouped":
        b_formats.remove("mxfp8_32x32")
    case = case.but(
        formats=(draw.choice(a_formats), draw.choice(b_formats)),
        scale_dtypes=(draw.choice(SCALE_DTYPES), draw.choice(SCALE_DTYPES)),
        packed=draw.random() < 0.3,
        loose=draw.random() < 0.5,
    )
    fitting = [
        kernel
        for kernel in kernels
        if kernel.family == "tuned" and formats_for(kernel)[1] in (None, case.formats[1])
    ]
    if not fitting or draw.random() < 0.5:
        return case
    own = [kernel for kernel in fitting if formats_for(kernel)[1]]
    return _forced(draw, case, draw.choice(own or fitting))


def _dense(draw, case):
    batch = draw.choice([None, None, None, 1, 2, 5])
    return case.but(
        batch=batch,
        shared_b=batch is not None and draw.random() < 0.4,
        bias=draw.choice([None, None, None, *OUT_DTYPES]),
    )


def _grouped(draw, case):
    groups = draw.choice([1, 2, 3, 8, 31, 33, 70])
    case = case.but(m=min(case.m, 3000 // groups), n=min(case.n, 6000 // groups))
    if case.layout == "k_grouped":
        sizes = tuple(128 * draw.choice([0, 1, 1, 2, 5]) for _ in range(groups))
        return case.but(sizes=draw.choice([sizes, random_sizes(draw, groups, 400)]))
    alignments = {"offsets": [1, 1, 1, 3, 16, 64, 128], "indices": [16, 32, 64, 128], "masked": [1]}
    return case.but(
        sizes=random_sizes(draw, groups, min(300, 2000 // groups)),
        alignment=draw.choice(alignments[case.layout]),
        expected_m=draw.choice([None, random_size(draw, 5000)]),
        gap=draw.choice([None, 0, random_size(draw, 40)]) if case.layout == "indices" else None,
    )


def _forced(draw, case, kernel):
    schedule = draw.choice(kernel.manifest["schedules"])
    if case.layout == "k_grouped" or (case.layout != "dense" and schedule == "stream_k"):
        schedule = None
    splits = draw.randint(1, min(max(case.k // 128, 1), 8)) if schedule == "split_k" else None
    sm_limit = case.options.sm_limit
    case = case.but(a_dtype=A_DTYPES[kernel.manifest["a_dtype"]]).using(
        kernel=kernel.name,
        schedule=schedule,
        splits=splits,
        sm_limit=sm_limit and max(sm_limit, cluster_tile(kernel)[2] * (splits or 1)),
        batch_invariant=False,
    )
    if kernel.family == "tuned":
        return case
    n, k = round_up(case.n, 8), max(case.k, 16)
    return case.but(n=n, k=k, out_dtype="bfloat16", out="padded", bias=None)
