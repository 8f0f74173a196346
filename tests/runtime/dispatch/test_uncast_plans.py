"""Plans for packed 4-bit weights: when the input is cast, and what can't run."""

import itertools

import pytest

import octile
from octile import Options

FORMATS = ["mxfp4", "int4", "nvfp4"]
ROWS = [1, 16, 64, 128, 4096]
# Experts, hidden, inner and top_k.
LAYERS = [(384, 7168, 256, 8), (32, 2880, 2880, 4), (16, 5120, 1024, 1)]


def linear(m, format, n=7168, k=5120, a_dtype="bfloat16", group=None, **options):
    settings = {"a_dtype": a_dtype, "b_format": format, "group": group}
    return octile.explain(m, n, k, **settings, options=Options(**options))


def layer(tokens, format, sizes=LAYERS[1], x_dtype="bfloat16", **options):
    settings = {"x_dtype": x_dtype, "weight_format": format}
    return octile.explain_moe(tokens, *sizes, **settings, options=Options(**options))


def casts(plan):
    return "e4m3" in plan.kernel + getattr(plan, "down_kernel", "")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("plan", [linear, layer])
@pytest.mark.parametrize("cast_input", [None, False, True])
def test_only_many_rows_are_cast_and_only_where_that_is_allowed(plan, format, cast_input):
    is_allowed = cast_input or (cast_input is None and format == "mxfp4")
    found = [casts(plan(m, format, cast_input=cast_input)) for m in ROWS]
    assert found[0] is False and found[-1] == any(found) == bool(is_allowed)
    assert cast_input or not any(found[:3])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("plan", [linear, layer])
@pytest.mark.parametrize("cast_input", [None, False, True])
def test_batch_invariant_takes_one_kind_of_kernel_at_every_size(plan, format, cast_input):
    for m in ROWS:
        found = plan(m, format, cast_input=cast_input, batch_invariant=True)
        assert found.splits == 1
        for name in {found.kernel, getattr(found, "down_kernel", found.kernel)}:
            assert name.startswith("mixed") and ("e4m3" in name) == bool(cast_input)


@pytest.mark.parametrize("format", FORMATS)
def test_an_uncast_linear_takes_no_workspace(format):
    assert not any(linear(m, format, cast_input=False).workspace_bytes for m in ROWS)


@pytest.mark.parametrize("format", FORMATS)
def test_a_layer_reports_its_steps(format):
    assert layer(1, format).launches == 2
    uncast, cast = (layer(4096, format, cast_input=each) for each in (False, True))
    assert uncast.fuses_activation and uncast.gathers and (uncast.launches, cast.launches) == (4, 6)


@pytest.mark.parametrize("cast_input", [False, True])
def test_a_layers_workspace_is_at_most_both_results_in_bfloat16(cast_input):
    for sizes, tokens in itertools.product(LAYERS, [1, 100, 8192]):
        _, hidden, inner, top_k = sizes
        plan = layer(tokens, "int4", sizes, cast_input=cast_input)
        assert plan.workspace_bytes <= tokens * top_k * (2 * (hidden + inner) + 32) + 2**13


@pytest.mark.parametrize("format", FORMATS)
def test_very_many_rows_widen_the_weight_in_slabs(format):
    m, k = 16384, 4096
    for n in (7168, 100_000):
        plan = linear(m, format, n, k, cast_input=True)
        assert plan.kernel.startswith("tuned") and "widened" in plan.reason
        assert m * k < plan.workspace_bytes < 1.04 * (m * k + min(n * k, 2**26))
    assert linear(m, format, cast_input=True, batch_invariant=True).kernel.startswith("mixed")


def test_a_forced_fp8_instance_widens_the_weight_if_cast_input_allows_it():
    name = "tuned_128x128_block_e4m3_c1x1_r1"
    assert linear(8, "nvfp4", kernel=name, cast_input=True).kernel == name
    with pytest.raises(octile.UnsupportedError, match="cast_input must be on"):
        linear(8, "nvfp4", kernel=name)


def test_every_instance_can_be_forced():
    for kernel in (each for each in octile.kernels() if each.manifest.get("takes_uncast")):
        format, name = kernel.manifest["format"], kernel.name
        options = {"kernel": name, "cast_input": True}
        if "_moe" in name:
            assert layer(4, format, **options).down_kernel == name
            continue
        assert linear(4, format, **options).kernel == name
        if kernel.family == "mixed":
            assert layer(4, format, down_kernel=name, **options).down_kernel == name


@pytest.mark.parametrize(("k", "group"), [(5120, 32), (192, 64), (200, -1)])
def test_int4_takes_any_multiple_of_its_group(k, group):
    assert linear(3, "int4", n=8, k=k, group=group).kernel.endswith("int4")


def test_mxfp4_falls_back_to_fp8_kernels():
    name = "tuned_16x64_swapped_e4m3_c1x1_r2_mxfp4"
    assert linear(8, "mxfp4", kernel=name).kernel == layer(8, "mxfp4", kernel=name).kernel == name
    for plan in (
        linear(128, "mxfp4", a_dtype="float32"),
        linear(128, "mxfp4", schedule="stream_k"),
        layer(128, "mxfp4", x_dtype="float8_e4m3fn"),
        layer(128, ("mxfp4", "block")),
    ):
        assert plan.kernel.startswith("tuned")


@pytest.mark.parametrize(
    ("plan", "format", "settings", "message"),
    [
        (linear, "int4", {"a_dtype": "float8_e4m3fn"}, "b is int4, but a is in FP8; pass it in"),
        (linear, "nvfp4", {"a_dtype": "float32"}, "bfloat16 or float16"),
        (linear, "mxfp4", {"a_dtype": "float32", "cast_input": False}, "cast_input at its default"),
        (linear, "int4", {"k": 192, "group": 128}, "multiple of 128"),
        (linear, "int4", {"group": 48}, "128, 64, 32"),
        (linear, "int4", {"kernel": "mixed_64x128_e4m3_r1_int4"}, "cast_input must be on"),
        (linear, "int4", {"kernel": "mixed_64x128_uncast_r1_nvfp4"}, "another format"),
        (linear, "int4", {"schedule": "stream_k"}, "int4: it lacks that schedule"),
        (layer, ("int4", "block"), {}, "down is fp8; give both a 4-bit format"),
        (layer, "nvfp4", {"x_dtype": "float8_e4m3fn"}, "x is in FP8"),
        (layer, "mxfp4", {"kernel": "direct_moe", "cast_input": False}, "needs cast input"),
        (layer, "block", {"kernel": "mixed_64x128_uncast_r1_int4"}, "needs packed 4-bit weights"),
    ],
)
def test_a_refusal_says_what_would_run(plan, format, settings, message):
    with pytest.raises(octile.OctileError, match=message):
        plan(8, format, **settings)


def test_a_grouped_problem_on_uncast_input_is_sent_to_explain_moe():
    with pytest.raises(octile.ArgumentError, match=r"layout is 'offsets' .* use explain_moe"):
        octile.explain(8, 4096, 4096, b_format="int4", layout="offsets", batch=4)
