import math

import pytest
import torch

from octile.tune import timing
from octile.tune.problems import TOLERANCE, Problem, group_sizes, group_starts, random_weight
from octile_gen.shapes import GRANULARITIES, ROW_GROUPED_LAYOUTS, Shape

SHAPES = [
    *(Shape(131, 200, 272, granularity) for granularity in GRANULARITIES),
    Shape(1, 8, 16),
    *(Shape(31, 202, 288, format=format) for format in ("mxfp8", "mxfp4")),
    *(Shape(9, 202, 288, layout="offsets", groups=3, format=each) for each in ("mxfp8", "mxfp4")),
    *(Shape(50, 200, 272, layout=layout, groups=7) for layout in ROW_GROUPED_LAYOUTS),
    Shape(50, 72, 512, (1, 1), "k_grouped", 7),
]


@pytest.fixture(autouse=True)
def few_sets(monkeypatch):
    monkeypatch.setattr(timing, "COLD_BYTES", 0)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_reference_passes_on_every_set(shape):
    problem = Problem(shape, device="cpu")
    call = problem.call()
    assert problem.error(call) < TOLERANCE
    valid = ~call(0).isnan()
    assert torch.equal(call(1)[valid], call(0)[valid])
    assert problem.out[0].data_ptr() != problem.out[1].data_ptr()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_wrong_scale_fails(shape):
    problem = Problem(shape, device="cpu")
    problem.a[1].scale[..., -1] *= 1.5
    assert problem.error(lambda i: problem.call()(1)) > TOLERANCE


def test_one_unwritten_element_fails_on_any_row():
    problem = Problem(Shape(100, 16, 16), device="cpu")
    right = problem.call()(1)
    for row in range(100):
        result = right.clone()
        result[row, 3] = math.nan
        assert problem.error(lambda i, result=result: result) == math.inf


def test_variants_share_their_weights_and_pass():
    grouped = Problem(
        Shape(128, 16, 256, layout="offsets", groups=2, group_sizes=(150, 9)), device="cpu"
    )
    psum, dense = grouped.in_layout("offsets", 64), Problem(Shape(5, 16, 256), device="cpu")
    row_major, adding = dense.with_row_major_scales(), dense.accumulating()
    assert (grouped.routing.tolist(), psum.routing.tolist()) == ([150, 159], [150, 201])
    assert psum.b is grouped.b and psum.flops == 2 * 159 * 16 * 256
    assert (dense.a[0].scale.stride(), row_major.a[0].scale.stride()) == ((1, 8), (2, 1))
    assert adding.out[0].dtype == torch.float32
    assert all(problem.error(problem.call()) < TOLERANCE for problem in (psum, row_major, adding))


def test_routing_is_seeded_and_varies_by_up_to_30_percent():
    shape = Shape(100, 16, 16, layout="masked", groups=128)
    sizes = group_sizes(shape)
    assert sizes == group_sizes(shape)
    assert 70 <= min(sizes) < 80 and 120 < max(sizes) <= 130


def test_padded_rows():
    assert group_starts((150, 110, 140, 120), 128) == [0, 256, 384, 640, 768]
    assert group_starts((150, 110, 140, 120), 64) == [0, 192, 320, 512, 640]


@pytest.mark.parametrize("format", ["block", "per_row", "mxfp8", "mxfp4"])
def test_every_expert_has_its_own_weights_that_keep_the_inputs_deviation(format):
    values = random_weight(format, (65, 136, 160), "cpu").values()
    assert values.shape == (65, 136, 160) and len(values.flatten(1).unique(dim=0)) == 65
    assert 0.9 < values.norm(dim=2).mean() < 1.1
