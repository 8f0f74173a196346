"""Cases that force one instance of the library in an expert layer, and seeded random ones."""

import functools
import random

import octile
from octile import Options
from octile.scaled import round_up
from support.formats import FORMAT_BLOCKS, SCALE_DTYPES, is_mx
from support.gemm_fuzz import random_size
from support.gemm_instances import (
    A_DTYPES,
    cluster_tile,
    gemm_instances,
    granularities,
    mx_instances,
)
from support.moe_cases import ACTIVATIONS, FLOATS, PRE_CAST, ROUTINGS, MoeCase
from support.operands import OUT_LAYOUTS, SCALE_LAYOUTS

DIRECT = "direct_moe"
DIRECT_CHOICES = 64  # the most that it takes


@functools.cache
def layer_instances():
    """The tuned instances that serve only the layer: they fuse the activation, or gather rows."""
    others = gemm_instances() + mx_instances()
    return [k for k in octile.kernels() if k.family == "tuned" and k not in others]


def plain_instances():
    return [kernel for kernel in gemm_instances() if kernel.family == "tuned"]


def is_gated(kernel):
    return kernel.manifest["epilogue"] == "gated"


def gathers(kernel):
    return kernel.manifest["loader"] == "gather"


def forced_case(kernel):
    """As the first GEMM: ragged groups from none to several tiles, a tail of K, and few SMs."""
    rows, _, ctas = cluster_tile(kernel)
    pre_cast = kernel.manifest["a_dtype"] == "e5m2"
    return MoeCase(
        *(2 * rows + 37, 24, 3 * 128 + 16, 320 if is_gated(kernel) else 272, 3),
        routing="skewed",
        x_dtype=A_DTYPES["e5m2"] if pre_cast else "bfloat16",
        block_rows=(128, 128) if (1, 128) in granularities(kernel) else (1, 1),
        options=Options(kernel=kernel.name, sm_limit=5 * ctas),
    )


def layer_instance_cases(kernel):
    case = forced_case(kernel)
    on_all_sms = case.using(sm_limit=None)
    cases = [
        case,
        on_all_sms.but(routing="wild", biases=("bfloat16", "float32"), all_experts=40),
        on_all_sms.but(x_dtype=A_DTYPES[kernel.manifest["a_dtype"]], scales="strided", sliced=True),
        on_all_sms.but(tokens=1, hidden=16, inner=64),
        case.but(hidden=9 * 128 + 48, inner=192, routing="one", activation=ACTIVATIONS["gpt_oss"]),
    ]
    if not gathers(kernel):
        cases.append(case.but(weights_on_input=True, biases=("float16", None)))
    if "split_k" in kernel.manifest["schedules"]:
        cases.append(on_all_sms.using(splits=3))
    return cases


def direct_cases():
    case = MoeCase(8, 24, 3 * 128 + 16, 272, 8, options=Options(kernel=DIRECT))
    return [
        case,
        case.but(tokens=1, hidden=2048, inner=768),
        case.but(tokens=1, top_k=1, hidden=16, inner=16),
        case.but(tokens=DIRECT_CHOICES, top_k=1, routing="one", weights_on_input=True, inner=80),
        case.but(tokens=3, routing="wild", all_experts=40, biases=("bfloat16", "float32")),
        case.but(tokens=5, x_dtype="float8_e4m3fn", scales="strided", sliced=True, out="unaligned"),
        case.but(tokens=2, block_rows=(1, 1), x_dtype="float32", out="x", ids_dtype="int32"),
        case.but(routing="none"),
        case.but(x_dtype="float16", routing="wild").using(sm_limit=3),
        # A token's experts have more K blocks than a CTA's warps locate at once: 720, or 480.
        case.but(tokens=1, experts=64, top_k=64, hidden=48, inner=12 * 128 + 16),
        case.but(
            tokens=1, experts=48, top_k=48, hidden=48, inner=15 * 128, biases=("float32",) * 2
        ),
    ]


def random_moe_case(seed, kernels=()):
    """A valid layer. Many force some of `kernels`, which may refuse it as unsupported."""
    draw = random.Random(seed)
    experts = draw.choice([1, 2, 3, 8, 31, 33, 70, 300])
    top_k = draw.choice([1, 2, 3, 4, 6, 8, 16])
    x_dtype = draw.choice([*FLOATS, "bfloat16", *PRE_CAST])
    widest = 8 if experts > 100 else 40
    case = MoeCase(
        tokens=random_size(draw, 3000 // top_k),
        experts=experts,
        hidden=16 * draw.choice([draw.randint(1, widest), 8 * draw.randint(1, widest // 4)]),
        inner=16 * draw.choice([draw.randint(1, widest), 4 * draw.randint(1, widest // 4)]),
        top_k=top_k,
        routing=draw.choices(ROUTINGS, [4, 4, 4, 1, 0.2])[0],
        x_dtype=x_dtype,
        ids_dtype=draw.choice(["int32", "int64"]),
        weights_dtype=draw.choice(FLOATS),
        block_rows=tuple(draw.choice([128, 128, 128, 1]) for _ in range(2)),
        activation=draw.choice([None, None, *ACTIVATIONS.values()]),
        biases=tuple(draw.choice([None, None, None, *FLOATS]) for _ in range(2)),
        all_experts=draw.choice([None, None, experts, 4 * experts]),
        weights_on_input=draw.random() < 0.2,
        out=draw.choice([*OUT_LAYOUTS, "new", "x" if x_dtype in FLOATS else "new"]),
        out_dtype=draw.choice(FLOATS),
        scales=draw.choice(["fast", draw.choice(SCALE_LAYOUTS)]),
        sliced=draw.random() < 0.3,
        options=Options(
            sm_limit=draw.choice([None, None, None, 2, 7, 50]),
            pdl=draw.choice([None, True, False]),
            batch_invariant=draw.random() < 0.1,
        ),
        seed=seed,
    )
    if not kernels or draw.random() < 0.4:
        return case
    first, second = draw.choice(kernels), draw.choice(kernels)
    case = case.but(
        inner=round_up(case.inner, 64) if is_gated(first) else case.inner,
        x_dtype=A_DTYPES["e4m3"] if x_dtype in PRE_CAST else x_dtype,
        block_rows=(128, 128),
    )
    return case.using(
        kernel=first.name,
        splits=draw.choice([None, None, 2, 3])
        if "split_k" in first.manifest["schedules"]
        else None,
        down_kernel=None if second in layer_instances() else second.name,
    )


def with_random_formats(case):
    """A random layer's weights and input in other formats. It forces no instance."""
    draw, names = random.Random(f"formats {case.seed}"), [None, *FORMAT_BLOCKS, "mxfp4"]
    first = draw.choice(names)
    formats = first, draw.choice([first, draw.choice(names)])
    multiple = 32 if any(map(is_mx, formats)) else 16
    return case.but(
        hidden=round_up(case.hidden, multiple),
        inner=round_up(case.inner, multiple),
        formats=formats,
        x_format=draw.choice([None, "per_row", "per_tensor"]),
        scale_dtype=draw.choice(SCALE_DTYPES),
        packed=draw.random() < 0.4,
        loose=draw.random() < 0.5,
    ).using(kernel=None, splits=None, down_kernel=None)


def fuzzed_instances():
    """The layer's own instances count as much as all the others together."""
    plain = [k for k in plain_instances() if (1, 128) in granularities(k) and "e4m3" in k.name]
    return plain + layer_instances() * (len(plain) // max(len(layer_instances()), 1))
