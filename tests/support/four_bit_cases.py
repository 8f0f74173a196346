"""Linears and expert layers on 4-bit weights: for each instance of the library, and seeded."""

import functools
import itertools
import random

import octile
from octile import Options
from support.four_bit import FAMILIES, KINDS, kinds_of
from support.gemm_fuzz import random_size
from support.linear_cases import LinearCase
from support.moe_cases import ACTIVATIONS, FLOATS, PRE_CAST, MoeCase
from support.moe_instances import random_moe_case
from support.operands import OUT_LAYOUTS

X_DTYPES = ("bfloat16", "float16")
# Around each width of a tile of tokens, and several tiles with a ragged last one.
ROWS = (1, 2, 7, 8, 9, 16, 17, 32, 40, 64, 72, 100, 128, 150, 192, 256, 261, 700)


@functools.cache
def four_bit_instances():
    return [kernel for kernel in octile.kernels() if kernel.family in FAMILIES]


def layer(tokens, experts, hidden, inner, top_k, kind, down=None, **settings):
    """`hidden` and `inner` grow to multiples of the weights' groups."""
    formats = kind, down or kind
    multiple = 32 if "mxfp4" in formats else 16
    hidden, inner = KINDS[kind].k_near(hidden, multiple), KINDS[formats[1]].k_near(inner, multiple)
    return MoeCase(tokens, experts, hidden, inner, top_k, formats=formats, packed=True, **settings)


def linear_cases(kind, m, options):
    """The plainest comes first."""
    case = LinearCase(m, 328, 9 * 128 + 40, kind, options=options)
    return [
        case.but(n=64, k=128),
        case,
        case.but(x_dtype="float16", bias="float32", n=203, x="padded"),
        case.but(x_mean=8, bias="bfloat16", k=4096, n=136, out="padded"),
        case.but(x_mean=8, x_dtype="float16", out="unaligned", out_dtype="float16", n=77),
        case.but(extreme=True, out="packed", out_dtype="float32"),
        case.but(extreme=True, x_dtype="float16", nan=True),
        case.but(nan=True, bias="float16", k=8, n=5, out="packed"),
    ]


def layer_cases(kind, tokens, options):
    """The plainest comes first."""
    case = functools.partial(layer, tokens, kind=kind, options=options)
    biases = "bfloat16", "float32"
    return [
        case(2, 128, 128, 1),
        case(6, 400, 320, 3, routing="skewed", biases=biases, activation=ACTIVATIONS["gpt_oss"]),
        case(5, 1168, 208, 4, routing="wild", all_experts=9, x_dtype="float16", out="new"),
        case(4, 272, 64, 2, weights_on_input=True, biases=("float16", None), out="unaligned"),
        case(9, 256, 704, 2, routing="one", x_mean=4, out_dtype="float32", ids_dtype="int32"),
        case(3, 16, 16, 2, out="x", sliced=True, weights_dtype="bfloat16"),
        case(3, 128, 128, 2, routing="none"),
    ]


def is_accepted(case):
    """Whether the library takes the case's forced choices. It needs no GPU."""
    try:
        case.plan()
    except octile.UnsupportedError:
        return False
    return True


def instance_cases(kernel):
    """As a linear and as each of a layer's GEMMs, as far as the instance can be those.

    Each kind of its format meets every situation, and the sizes take turns.
    """
    kinds, casts = kinds_of(kernel.manifest["format"]), kernel.manifest["a_dtype"] == "e4m3"
    first = Options(kernel=kernel.name, cast_input=casts)
    second = Options(down_kernel=kernel.name, cast_input=casts)
    cases = []
    for make, options, counts in (
        (linear_cases, first, ROWS),
        (layer_cases, first, (1, 2, 5, 16, 37, 130, 600)),
        (layer_cases, second, (1, 2, 5, 16, 37, 130, 600)),
    ):
        counts = [count for count in counts if is_accepted(make(kinds[0], count, options)[0])]
        if counts:
            cases += [
                make(kind, count, options)[1] for kind, count in zip(itertools.cycle(kinds), counts)
            ]
            turns = itertools.cycle(counts)
            for kind, index in itertools.product(kinds, range(len(make(kinds[0], 1, options)))):
                cases.append(make(kind, next(turns), options)[index])
    # Few SMs give each CTA many tiles, and parts of K give it few columns.
    busy = [case.using(sm_limit=3) for case in cases[1::5]]
    split = [
        case.using(splits=2 + i % 3) for i, case in enumerate(cases[::4]) if case.options.kernel
    ]
    split += [case.using(down_splits=2) for case in cases[::4] if case.options.down_kernel]
    return [case for case in cases + busy + split if is_accepted(case)]


def random_linear_case(seed, kernels=()):
    """A valid linear. Some force one of `kernels`."""
    draw = random.Random(f"linear {seed}")
    case = LinearCase(
        m=draw.choice([draw.randint(1, 16), random_size(draw, 1500) or 1]),
        n=random_size(draw, 3000) or 8,
        k=8 * (random_size(draw, 600) or 1),
        kind=_random_kind(draw),
        x_dtype=draw.choice(X_DTYPES),
        x=draw.choice([*OUT_LAYOUTS, "packed", "columns"]),
        x_mean=draw.choice([0, 0, 0, 5]),
        bias=draw.choice([None, None, *FLOATS]),
        out=draw.choice([*OUT_LAYOUTS, "new"]),
        out_dtype=draw.choice(FLOATS),
        extreme=draw.random() < 0.2,
        nan=draw.random() < 0.1,
        options=Options(
            sm_limit=draw.choice([None, None, None, 2, 7, 50]),
            pdl=draw.choice([None, True, False]),
            batch_invariant=draw.random() < 0.1,
            cast_input=draw.choice([None, False, True]),
        ),
        seed=seed,
    )
    return _perhaps_forced(case, case.kind, draw, kernels)


def random_layer_case(seed, kernels=()):
    """A valid layer. Some force one of `kernels`."""
    draw, case = random.Random(f"4-bit layer {seed}"), random_moe_case(seed)
    kind = _random_kind(draw)
    down = draw.choice([kind, draw.choice(kinds_of(KINDS[kind].format)), _random_kind(draw)])
    sized = layer(0, 0, case.hidden, case.inner, 0, kind, down)
    case = case.but(
        tokens=draw.choice([case.tokens, draw.randint(1, 8)]),
        hidden=sized.hidden,
        inner=sized.inner,
        formats=sized.formats,
        packed=True,
        x_dtype=draw.choice(X_DTYPES) if case.x_dtype in PRE_CAST else case.x_dtype,
        loose=draw.random() < 0.3,
    ).using(cast_input=draw.choice([None, False, True]))
    return _perhaps_forced(case, kind, draw, kernels)


def _random_kind(draw):
    return draw.choice(kinds_of(draw.choice(["mxfp4", "nvfp4", "int4", "int4"])))


def _perhaps_forced(case, kind, draw, kernels):
    fitting = [kernel for kernel in kernels if kernel.manifest["format"] == KINDS[kind].format]
    if not fitting or draw.random() < 0.5:
        return case
    kernel = draw.choice(fitting)
    splits, casts = draw.choice([None, None, 2, 3, 8]), kernel.manifest["a_dtype"] == "e4m3"
    forced = case.using(kernel=kernel.name, splits=splits, cast_input=casts)
    return forced if is_accepted(forced) else case
