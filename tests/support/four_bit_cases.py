"""Linears and expert layers on 4-bit weights: for each instance of the library, and seeded."""

import dataclasses
import functools
import random

import octile
from octile import Options
from support.four_bit import KINDS, kinds_of
from support.gemm_fuzz import random_size
from support.linear_cases import LinearCase
from support.moe_cases import ACTIVATIONS, FLOATS, PRE_CAST, MoeCase
from support.moe_instances import random_moe_case
from support.operands import OUT_LAYOUTS

X_DTYPES = ("bfloat16", "float16")
# Around each width of a tile of tokens, and several tiles with a ragged last one.
ROWS = (1, 2, 7, 8, 9, 16, 17, 32, 40, 64, 72, 100, 128, 150, 192, 256, 261, 700)
TOKENS = (1, 2, 3, 8, 16, 37, 130, 600)


@functools.cache
def four_bit_instances():
    return [kernel for kernel in octile.kernels() if kernel.manifest.get("takes_uncast")]


def extreme_instances():
    """The smallest and the largest of each family, format and type of operands."""
    groups = {}
    for kernel in four_bit_instances():
        traits = (kernel.manifest.get(trait) for trait in ("family", "format", "a_dtype"))
        groups.setdefault(tuple(traits), []).append(kernel)
    return [kernel for group in groups.values() for kernel in dict.fromkeys([group[0], group[-1]])]


def casts(kernel):
    return kernel.manifest.get("a_dtype") == "e4m3"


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
    """As a linear and as a layer's GEMMs, as far as the instance can be those.

    It meets each situation once. The kinds of its format and the sizes take turns, which start
    elsewhere for each instance.
    """
    kinds, turn = kinds_of(kernel.manifest["format"]), four_bit_instances().index(kernel)
    first = Options(kernel=kernel.name, cast_input=casts(kernel))
    both = dataclasses.replace(
        first, down_kernel=kernel.name if "tile" in kernel.manifest else None
    )
    cases = []
    for make, options, counts in ((linear_cases, first, ROWS), (layer_cases, both, TOKENS)):
        for index in range(len(make(kinds[0], 1, options))):
            kind = kinds[(turn + index) % len(kinds)]
            sized = [make(kind, count, options)[index] for count in counts]
            if sized := [case for case in sized if is_accepted(case)]:
                cases.append(sized[-1 if index == 1 else (turn + 5 * index) % len(sized)])
    # Few SMs give each CTA many tiles, and parts of K give it few columns.
    busy = [case.using(sm_limit=3) for case in cases[1::8]]
    split = [cases[1].using(splits=2), cases[2 + turn % 5].using(splits=3 + turn % 6)]
    return cases + [case for case in busy + split if is_accepted(case)]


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
    splits = draw.choice([None, None, 2, 3, 8])
    forced = case.using(kernel=kernel.name, splits=splits, cast_input=casts(kernel))
    return forced if is_accepted(forced) else case
