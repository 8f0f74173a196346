"""MX formats in shapes files and rules, and the instances that such shapes get."""

import json

import pytest

from octile_gen import search, space
from octile_gen.catalog.families.base import GemmInstance
from octile_gen.rules import built_in
from octile_gen.rules.costs import Costs
from octile_gen.rules.files import Choice, LayerChoice, Rule, RuleFile, RulesError, parse_rules
from octile_gen.shapes import FOLDED_FROM_ROWS, ExpertLayer, Shape, ShapeError
from octile_gen.shapes.files import read_shape_file

MXFP4 = "tuned_16x64_swapped_e4m3_c1x1_r2_mxfp4"
GEMM = Shape(8, 4096, 7168, format="mxfp4")
LAYER = ExpertLayer(16, 256, 6, 4096, 256, format="mxfp8")


def read(folder, text):
    (folder / "shapes").write_text(text)
    return read_shape_file(folder / "shapes")


def test_files_name_a_format_as_the_granularity(tmp_path):
    text = "m,n,k,granularity,groups\n8,4096,7168,MXFP4\n8,4096,7168,mx-fp8,4\n8,4096,7168\n"
    text += "tokens,experts,top_k,hidden,inner,granularity\n16,256,6,4096,256,mxfp8\n"
    grouped = Shape(8, 4096, 7168, layout="offsets", groups=4, format="mxfp8")
    assert read(tmp_path, text) == [GEMM, grouped, Shape(8, 4096, 7168), LAYER]
    entries = [{"m": 8, "n": 4096, "k": 7168, "granularity": "mxfp4"}]
    assert read(tmp_path, json.dumps({"format": 2, "shapes": entries})) == [GEMM]
    with pytest.raises(ShapeError, match="mxfp4 needs format 2"):
        read(tmp_path, json.dumps(entries))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("m,n,k,granularity\n8,64,48,mxfp4", "multiple of 32"),
        ("m,n,k,granularity\n8,64,64,mxfp6", "or as mxfp8 or mxfp4"),
        ("m,n,k,granularity,layout\n8,64,128,mxfp8,k_grouped", "needs granularity 1x1"),
        ("tokens,experts,top_k,hidden,inner,granularity\n1,8,2,64,48,mxfp8", "multiple of 32"),
    ],
)
def test_a_shape_that_its_format_cannot_have_is_refused(text, message, tmp_path):
    with pytest.raises(ShapeError, match=message):
        read(tmp_path, text)


def test_rules_for_a_format_need_the_second_version():
    kernel = MXFP4.replace("mxfp4", "mxfp8")
    for rule in (Rule(GEMM, Choice(MXFP4), 5), Rule(LAYER, LayerChoice(kernel, 1, kernel, 2), 5)):
        text = str(RuleFile("H100", 132, "0.1.0", (rule,)))
        assert text.startswith("octile-rules 2") and f" {rule.shape.format} " in text
        assert parse_rules(text.encode(), "my.rules").rules == (rule,)
        with pytest.raises(RulesError, match="starts with 'octile-rules 2'"):
            parse_rules(text.replace("rules 2", "rules 1").encode(), "my.rules")


@pytest.mark.parametrize("shape", [GEMM, LAYER, Shape(8, 4096, 7168)], ids=str)
def test_a_build_keeps_the_instances_of_its_shapes_format(shape):
    menu = [each for each in space.legal() if isinstance(each, GemmInstance)]
    kept = [each for each in built_in.instances_for([shape], menu) if each.format.name != "fp8"]
    assert kept == [each for each in menu if "fp8" != each.format.name == shape.format]
    assert bool(kept) == (shape.format != "fp8")


def test_a_build_for_many_rows_keeps_what_runs_the_folded_weight():
    sizes, menu = (4 * FOLDED_FROM_ROWS, 4096, 7168), space.legal()
    folded = built_in.instances_for([Shape(*sizes, (1, 1))], menu)
    assert set(folded) < set(built_in.instances_for([Shape(*sizes, format="mxfp8")], menu))


@pytest.mark.parametrize("format", ["fp8", "mxfp8", "mxfp4"])
def test_a_search_proposes_new_tiles_of_the_shapes_format(format):
    proposed = search.propose([Shape(m, 132 * 64, 4096, format=format) for m in (24, 200)], 132, 2)
    assert {each.format.name for each in proposed} == {format}
    assert not set(proposed) & set(space.legal())


def test_an_mx_instance_on_the_menu_does_not_stand_for_a_plain_one():
    mx = space.from_name("tuned_24x64_swapped_e4m3_c1x1_r1_mxfp4")
    (made,) = space.construct({"tile": [(24, 64)]}, space.Filters(), [mx])
    assert made.format.name == "fp8"


def test_weights_are_borrowed_from_the_same_format_or_a_plain_swapped_tile():
    measured = {
        "tuned_128x128_block_e4m3_c1x1_r1": [1],
        "tuned_64x64_swapped_e4m3_c1x1_r2": [2],
        MXFP4: [3],
    }
    names = [f"tuned_128x128_swapped_e4m3_c1x1_r1_{format}" for format in ("mxfp4", "mxfp8")]
    instances = [space.from_name(name) for name in (*names, MXFP4.removesuffix("_mxfp4"))]
    assert [round(Costs(measured, [], {}).weights_of(each)[0]) for each in instances] == [3, 2, 2]
