"""Every format in the GEMMs and the expert layer, under the dispatcher's own choices."""

import itertools

import pytest
import torch
from support.formats import A_FORMATS, FORMAT_BLOCKS, SCALE_DTYPES, exact_values, is_mx
from support.gemm_cases import Case, GemmTensors, check_all
from support.gemm_fuzz import random_format_case
from support.gpu import capture
from support.moe_cases import ACTIVATIONS, MoeCase, MoeTensors
from support.moe_instances import random_moe_case, with_random_formats
from support.operands import SCALE_LAYOUTS
from support.tensors import assert_same_bits, bits, relative_error

import octile
from octile import Options
from octile.scaled import E8M0, FP4, ceil_div

B_FORMATS = tuple(FORMAT_BLOCKS)
MX_FORMATS = ("mxfp8", "mxfp4")
DENSE = Case(37, 264, 416)
GROUPED = [
    DENSE.but(layout=layout, sizes=(20, 0, 1, 70), alignment=alignment)
    for layout, alignment in (("offsets", 1), ("indices", 16), ("masked", 1))
]
K_GROUPED = DENSE.but(layout="k_grouped", sizes=(128, 0, 384))
LAYER = MoeCase(tokens=70, experts=5, hidden=288, inner=192, top_k=3)
INVARIANT = Options(batch_invariant=True)


def with_rows(cases, device):
    """On a GPU these take a direct instance, a swapped one, and a fold or a large tile."""
    counts = (37,) if device == "cpu" else (1, 37, 1100)
    return [case.but(m=count) for case in cases for count in counts]


@pytest.mark.parametrize("b_format", [None, *B_FORMATS])
def test_every_pair_of_formats(device, b_format):
    cases = [DENSE.but(formats=(name, b_format)) for name in (None, *A_FORMATS)]
    cases += [
        cases[0].but(packed=True, bias="float32", out_dtype="float32"),
        cases[3].but(a_dtype="float8_e5m2", sliced=True, accumulate=True),
        cases[2].but(batch=3),
        cases[3].but(batch=2, shared_b=True, out="unaligned"),
    ]
    check_all(with_rows(cases, device), device)


@pytest.mark.parametrize("b_format", [None, *B_FORMATS])
def test_grouped_layouts(device, b_format):
    grouped = GROUPED if b_format == "mxfp8_32x32" else [*GROUPED, K_GROUPED]
    cases = [
        case.but(formats=(name, b_format)) for case in grouped for name in (None, *A_FORMATS[:3])
    ]
    check_all(cases + [case.but(packed=True) for case in cases[::4]], device)


@pytest.mark.parametrize("dtype", SCALE_DTYPES[1:])
def test_narrow_scales_give_the_bits_of_floats(device, dtype):
    dense = [DENSE.but(granularity=pair) for pair in ((1, 128), (128, 1))]
    dense += [DENSE.but(formats=(name, name)) for name in ("per_row", "per_tensor")]
    for case in [*with_rows(dense, device), *GROUPED, K_GROUPED]:
        problem = GemmTensors(case.but(scale_dtypes=(dtype, dtype), options=INVARIANT), device)
        problem.run()
        problem.check()
        narrow = problem.result()
        problem.a, problem.b = (
            octile.Scaled(q.data, q.scale.float()) for q in (problem.a, problem.b)
        )
        problem.run()
        assert_same_bits(narrow, problem.result(), case)


@pytest.mark.parametrize("dtype", SCALE_DTYPES[1:])
def test_narrow_scales_dequantize_to_the_bits_of_floats(device, dtype):
    data, scale = GemmTensors(DENSE.but(scale_dtypes=(dtype, dtype)), device).b
    assert_same_bits(octile.dequantize((data, scale)), octile.dequantize((data, scale.float())))


@pytest.mark.parametrize("name", B_FORMATS)
def test_scales_with_any_strides(device, name):
    case = DENSE.but(formats=(name if name in A_FORMATS else None, name))
    check_all(with_rows([case.but(scales=(each, each)) for each in SCALE_LAYOUTS], device), device)


@pytest.mark.parametrize("shape", [(), (1,), (4,), (4, 1)], ids=str)
def test_one_scale_in_any_shape(device, shape):
    problem = GemmTensors(GROUPED[2].but(formats=("per_tensor", "per_tensor")), device)
    operands = []
    for data, scale in (problem.a, problem.b):
        values = scale.flatten() if 4 in shape else scale.copy_(scale[:1].clone()).flatten()[:1]
        operands.append((data, values.repeat_interleave(2)[::2].view(shape)))
    octile.grouped_gemm(*operands, problem.groups(), out=problem.out)
    problem.check()


@pytest.mark.parametrize("k", [96, 2880])
@pytest.mark.parametrize("name", MX_FORMATS)
def test_nothing_past_a_rows_scales_is_read(device, name, k):
    def followed_by(byte, operand):
        blocks = operand.scale.shape[-1]
        wide = torch.nn.functional.pad(bits(operand.scale), (0, 4 - blocks % 4), value=byte)
        return octile.Scaled(operand.data, wide[..., :blocks].view(E8M0))

    for case in [*with_rows([DENSE], device), GROUPED[0]]:
        problem, results = GemmTensors(case.but(k=k, formats=("mxfp8", name)), device), []
        for byte in (0xFF, 0):
            problem.a, problem.b = followed_by(byte, problem.a), followed_by(byte, problem.b)
            problem.run()
            problem.check()
            results.append(problem.result())
        assert results[0].isfinite().all()
        assert_same_bits(*results, problem.case)


@pytest.mark.parametrize("name", ["per_row", *MX_FORMATS])
def test_rows_of_very_different_sizes(device, name):
    case = DENSE.but(formats=(name if name in A_FORMATS else None, name), spread=40)
    cases = [case, case.but(out_dtype="float32"), case.but(out_dtype="float32", packed=True)]
    cases += [case.but(spread=0, extreme=True, out_dtype="float32")]
    grouped = GROUPED[0].but(formats=case.formats, spread=40, out_dtype="float32")
    check_all([*with_rows(cases, device), grouped], device)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", [None, "per_row", *MX_FORMATS])
def test_scale_bytes_0_and_255(device, name, packed):
    case = DENSE.but(formats=("mxfp8", name), scale_dtypes=("float8_e8m0fnu",) * 2)
    for each in with_rows([case.but(granularity=(1, 1), out_dtype="float32")], device):
        problem = GemmTensors(each.but(m=max(each.m, 2)), device)
        a_scale, b_scale = bits(problem.a.scale), bits(problem.b.scale)
        a_scale += 40  # so that products with 2^-127 are normal numbers
        b_scale[3], b_scale[9, 0], b_scale[200, -1], a_scale[1, 2] = 0, 0, 255, 255
        if name == "per_row":
            b_scale[9] = 120
        if packed:
            problem.b = octile.pack(problem.b)
        problem.run()
        problem.check()
        assert problem.out[0, 3] != 0 and problem.out[:, 200].isnan().all()
        assert problem.out[1].isnan().all() and problem.out[0].isnan().sum() == 1


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", [*MX_FORMATS, "mxfp8_32x32"])
def test_scales_that_say_nothing_of_their_elements(device, name, packed):
    settings = {"formats": (None, name), "loose": True, "packed": packed}
    case = DENSE.but(out_dtype="float32", **settings)
    cases = with_rows([case, case.but(formats=("mxfp8", name))], device)
    cases += [GROUPED[0].but(**settings), K_GROUPED.but(formats=("mxfp8", "mxfp8"), loose=True)]
    settings["formats"] = name, name
    check_all(cases + [LAYER.but(tokens=tokens, **settings) for tokens in (2, 70)], device)


@pytest.mark.parametrize("byte", [127, 254])
@pytest.mark.parametrize("size", [2e-3, 1e-4])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float4_e2m1fn_x2])
def test_blocks_of_zeros_beside_small_values(device, dtype, size, byte):
    """compressed-tensors gives a float16 model's blocks of zeros the scale byte 127."""
    weight = torch.randn(256, 512, generator=torch.Generator().manual_seed(0)) * size
    weight.view(256, 4, 128)[..., :32] = 0
    weight[7] = 0
    b = octile.quantize(weight.to(device), (1, 32), dtype=dtype)
    bits(b.scale)[:, ::4] = bits(b.scale)[7] = byte
    for m in (1, 37, 1100):
        a = octile.quantize(torch.randn(m, 512, device=device) * 1000)
        for operand in (b, octile.pack(b)):
            result = octile.gemm(a, operand, out_dtype=torch.float32)
            assert relative_error(result, exact_values(a) @ exact_values(b).T) < 1e-3


def zero_rows(operand, rows):
    """Makes the rows zeros, under the largest power of two that a scale can be."""
    bits(operand.data)[..., rows, :] = 0
    largest = torch.tensor(2.0**127).to(operand.scale.dtype)
    bits(operand.scale)[..., rows, :] = int(bits(largest))


@pytest.mark.parametrize("k", [32, 160])
@pytest.mark.parametrize("name", [None, "per_row", "mxfp8"])
@pytest.mark.parametrize("dtype", ["float32", "float8_e8m0fnu"])
def test_zeros_under_a_scale_whose_products_overflow(device, dtype, name, k):
    """With a K of 32, an MXFP8 pair is also one of 1x128 blocks, and is read as that."""
    settings = {"k": k, "formats": (name, name), "scale_dtypes": (dtype, dtype)}
    dense = DENSE.but(granularity=(1, 1), **settings)
    cases = [dense.but(layout="offsets", sizes=(20, 17)), dense.but(layout="k_grouped", sizes=(k,))]
    for case in [*with_rows([dense], device), *cases]:
        problem = GemmTensors(case, device)
        zero_rows(problem.a, slice(1, None, 3))
        zero_rows(problem.b, slice(7, None, 5))
        problem.run()
        assert problem.out.isfinite().all(), case
        problem.check()


@pytest.mark.parametrize("weights_on_input", [False, True])
@pytest.mark.parametrize("tokens", [2, 70])
def test_a_layers_zeros_under_a_scale_whose_products_overflow(device, tokens, weights_on_input):
    case = LAYER.but(tokens=tokens, block_rows=(1, 1), x_dtype="float8_e4m3fn")
    layer = MoeTensors(case.but(weights_on_input=weights_on_input), device)
    layer.weights *= 4
    for operand in (layer.x, layer.gate_up, layer.down):
        zero_rows(operand, slice(1, None, 3))
    result = layer.run().clone()
    for operand in (layer.x, layer.gate_up, layer.down):
        operand.scale[..., 1::3, :] = 1
    assert result.isfinite().all() and torch.equal(result, layer.run())


@pytest.mark.parametrize("neighbour", ["nan", "large"])
@pytest.mark.parametrize("formats", [("mxfp8", None), ("mxfp8", "mxfp8"), ("per_row", "mxfp4")])
def test_a_k_group_gets_nothing_of_its_neighbours(device, formats, neighbour):
    """Groups end anywhere, and many in one block of 128. Some are empty or long."""
    sizes = (1, 0, 46, 49, 32, 128, 3, *[0] * 40, 77, 2100, *[5] * 30, 190, 64)
    case = Case(37, 72, 3072, "k_grouped", sizes, formats=formats, out_dtype="float32")
    problem = GemmTensors(case, device)
    operands = [q for q, name in zip((problem.a, problem.b), formats, strict=True) if is_mx(name)]
    tensors = [bits(tensor) for operand in operands for tensor in operand]
    originals, clean = [tensor.clone() for tensor in tensors], problem.run().clone()
    problem.check()
    for group, (start, end) in enumerate(case.spans()):
        for data, scale in operands:
            for others in (slice(start // 32), slice(ceil_div(end, 32), None)):
                bits(scale)[:, others] = 255 if neighbour == "nan" else 160
            if data.dtype != FP4:
                for others in (slice(start), slice(end, None)):
                    bits(data)[:, others] = 0x7F if neighbour == "nan" else 0x7E
        assert_same_bits(problem.run()[group], clean[group], f"columns {start}:{end}")
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.copy_(original)


def test_a_graph_folds_for_new_k_groups():
    case = K_GROUPED.but(k=1024, formats=MX_FORMATS)
    problem = GemmTensors(case, "cuda")
    graph = capture(problem.run)
    for sizes in ((70, 500, 41), (0, 0, 1024), (1, 126, 130)):
        problem.reroute(sizes)
        graph.replay()
        problem.check()
    problem.routing.copy_(torch.tensor([200, -5, 2**31 - 1]))  # ends are clamped and kept rising
    problem.case = case.but(sizes=(200, 0, 824))
    graph.replay()
    problem.check()


@pytest.mark.parametrize("rows", [16, 1024])
@pytest.mark.parametrize(("name", "apart"), [("mxfp4", 14), ("mxfp4", 20), ("mxfp8", 12)])
def test_folding_keeps_to_its_bound(device, name, apart, rows):
    """Rows of the identity read out each weight, so only the fold can change it."""
    k = 256
    b = GemmTensors(Case(1, 64, k, formats=(None, name)), device).b
    drops = torch.randint(apart + 1, b.scale.shape, generator=torch.Generator().manual_seed(0))
    drops[:, ::4], drops[::2, 1::4] = 0, apart
    bits(b.scale).copy_(130 - drops)
    picked = torch.arange(rows, device=device) * 17 % k
    identity = torch.eye(k, device=device)[picked].to(torch.float8_e4m3fn)
    read = octile.gemm((identity, torch.ones((), device=device)), b, out_dtype=torch.float32)
    unit = 2.0**3 / (64 if name == "mxfp4" else 1)
    bound = 0 if (name, apart) == ("mxfp4", 14) else unit * 2**-10
    change = (read - exact_values(b).T[picked]).abs()
    assert change.max() <= bound, f"(row of a, row of b): {(change > bound).nonzero()[:8].tolist()}"


@pytest.mark.parametrize("name", B_FORMATS)
def test_a_rows_bits_do_not_depend_on_the_others(device, name):
    rows = 40 if device == "cpu" else 1100
    for a_format in (None, "mxfp8", "per_row"):
        case = DENSE.but(m=rows, formats=(a_format, name), out_dtype="float32", options=INVARIANT)
        problem = GemmTensors(case, device)
        whole = problem.run()
        for count in (1, 16, 37):
            a = [tensor[:count] for tensor in problem.a]
            part = octile.gemm(a, problem.b, out_dtype=torch.float32, options=INVARIANT)
            assert_same_bits(part, whole[:count], f"{count} rows of {case}")
    layer = MoeTensors(LAYER.but(tokens=rows, formats=(name, name), options=INVARIANT), device)
    whole = layer.run()
    for count in (1, 37):
        x, ids, weights = (tensor[:count] for tensor in (layer.x, layer.ids, layer.weights))
        part = octile.fused_moe(x, layer.gate_up, layer.down, ids, weights, options=INVARIANT)
        assert_same_bits(part, whole[:count], f"{count} tokens of {layer.case}")


@pytest.mark.parametrize("name", B_FORMATS)
def test_the_expert_layer(device, name):
    case = LAYER.but(formats=(name, name))
    cases = [
        case,
        case.but(packed=True, biases=("bfloat16", "float32"), activation=ACTIVATIONS["gpt_oss"]),
        case.but(formats=(name, None), routing="wild", scales="strided", scale_dtype="bfloat16"),
        case.but(formats=("mxfp4", name), inner=96, x_dtype="float8_e5m2", weights_on_input=True),
        case.but(x_dtype="float8_e4m3fn", x_format="per_row", scale_dtype="float8_e8m0fnu"),
        case.but(x_dtype="float8_e4m3fn", x_format="per_tensor", weights_on_input=True),
    ]
    counts = (20,) if device == "cpu" else (2, 70, 1100)
    check_all([each.but(tokens=count) for each in cases for count in counts], device)


def test_empty_problems(device):
    sizes = [{"m": 0}, {"n": 0}, {"k": 0, "bias": "float32"}]
    cases = [
        DENSE.but(formats=(a_format, name), packed=packed, **size)
        for name, size, packed in itertools.product(B_FORMATS, sizes, (False, True))
        for a_format in ("mxfp8", "per_tensor")
    ]
    check_all([*cases, LAYER.but(tokens=0, formats=MX_FORMATS)], device)


def test_random_problems(device):
    seeds = range(12 if device == "cpu" else 120)
    check_all([random_format_case(seed) for seed in seeds], device)


def test_random_layers(device):
    seeds = range(4 if device == "cpu" else 24)
    check_all([with_random_formats(random_moe_case(seed)) for seed in seeds], device)


def test_mx_casts_feed_a_forward_pass_and_both_gradients(device):
    torch.manual_seed(0)
    x, w, dy = (torch.randn(shape, device=device) for shape in ((96, 288), (160, 288), (96, 160)))
    (x_rows, x_columns), (w_rows, w_columns), (dy_rows, dy_columns) = (
        octile.quantize_both(tensor, (1, 32)) for tensor in (x, w, dy)
    )
    for a, b, expected in (
        (x_rows, w_rows, x @ w.T),
        (dy_rows, w_columns.T, dy @ w),
        (dy_columns.T, x_columns.T, dy.T @ x),
    ):
        assert relative_error(octile.gemm(a, b), expected) < 0.05


def formats_together(device):
    """One call for each way that a format reaches the library, and their problems."""
    cases = [
        DENSE.but(formats=("mxfp8", "mxfp4"), packed=True),
        DENSE.but(formats=("per_tensor", "per_row")),
    ]
    cases += [GROUPED[0].but(formats=(None, "mxfp4")), K_GROUPED.but(formats=("mxfp8", "mxfp8"))]
    problems = [GemmTensors(case, device) for case in cases]
    layer = MoeTensors(LAYER.but(formats=("mxfp4", "mxfp8"), packed=True), device)
    return problems, layer


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_calls_compile(device, backend):
    (packed, per_row, grouped, k_grouped), layer = formats_together(device)

    def calls(dense, rows, columns, experts):
        return (
            *[octile.gemm(*pair) for pair in dense],
            octile.grouped_gemm(*rows[:2], octile.Offsets(rows[2])),
            octile.k_grouped_gemm(*columns),
            octile.fused_moe(*experts),
        )

    arguments = (
        [(packed.a, packed.b), (per_row.a, per_row.b)],
        *[(each.a, each.b, each.routing) for each in (grouped, k_grouped)],
        (layer.x, *layer.arguments()[0]),
    )
    torch.compiler.reset()
    compiled = torch.compile(calls, fullgraph=True, backend=backend)
    for index, pair in enumerate(zip(compiled(*arguments), calls(*arguments), strict=True)):
        assert_same_bits(*pair, f"call {index}")


def test_a_graph_replays_on_new_inputs():
    problems, layer = formats_together("cuda")
    problems.append(GemmTensors(DENSE.but(m=1100, formats=("mxfp8", "mxfp8")), "cuda"))
    graph = capture(*[problem.run for problem in problems], layer.call)
    for problem in problems:
        problem.refill()
    layer.x.neg_()
    graph.replay()
    for problem in (*problems, layer):
        problem.check()
