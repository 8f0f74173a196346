"""INT4 and NVFP4 in shapes files, configs and rules, and the instances for uncast input."""

import json
from dataclasses import replace

import pytest

from octile_gen import search, space
from octile_gen.rules import built_in
from octile_gen.rules.files import Choice, Rule, RuleFile, RulesError, parse_rules, read_rules
from octile_gen.rules.writing import add_rules, append_samples
from octile_gen.shapes import ExpertLayer, Shape, ShapeError
from octile_gen.shapes.files import read_shape_file
from octile_gen.shapes.models import read_model_shapes

LINEAR = Shape(8, 4096, 200, format="int4")
LAYER = ExpertLayer(16, 256, 6, 4096, 48, format="nvfp4")
RULES = RuleFile("H100", 132, "0", (Rule(LINEAR, Choice("streaming_8x16_d2_w4_int4"), 5),))
CONFIG = {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "hidden_act": "silu",
}


def read(folder, text):
    (folder / "shapes").write_text(text)
    return read_shape_file(folder / "shapes")


def test_a_format_field_names_the_weights_format(tmp_path):
    text = "m,n,k,format\n8,4096,200,INT4\n8,64,64,e4m3\n"
    text += "tokens,experts,top_k,hidden,inner,granularity,Format\n16,256,6,4096,48,1x128,nvfp4\n"
    assert read(tmp_path, text) == [LINEAR, Shape(8, 64, 64), LAYER]
    entries = [{"m": 8, "n": 4096, "k": 200, "format": "int4"}]
    assert read(tmp_path, json.dumps({"format": 4, "shapes": entries})) == [LINEAR]
    for granularity, message in (("nvfp4", "remove one"), ("1x1", "no other granularity")):
        with pytest.raises(ShapeError, match=message):
            read(tmp_path, f"m,n,k,format,granularity\n8,64,64,int4,{granularity}")


def test_files_name_the_formats_as_the_granularity(tmp_path):
    text = "m,n,k,granularity\n8,4096,200,INT4\n"
    text += "tokens,experts,top_k,hidden,inner,granularity\n16,256,6,4096,48,NV-FP4\n"
    assert read(tmp_path, text) == [LINEAR, LAYER]
    entries = [{"m": 8, "n": 4096, "k": 200, "granularity": "int4"}]
    assert read(tmp_path, json.dumps({"format": 4, "shapes": entries})) == [LINEAR]
    with pytest.raises(ShapeError, match="int4 needs format 4"):
        read(tmp_path, json.dumps({"format": 3, "shapes": entries}))
    with pytest.raises(ShapeError, match="not in the offsets layout; list the layer"):
        read(tmp_path, "m,n,k,granularity,groups\n8,64,64,int4,4")


@pytest.mark.parametrize(
    ("stored", "format"),
    [
        ({"quant_method": "awq", "bits": 4}, "int4"),
        ({"quant_method": "gptq", "bits": 4}, "int4"),
        ({"quant_method": "gptq", "bits": 8}, "fp8"),
        ({"config_groups": {"a": {"weights": {"num_bits": 4, "type": "int"}}}}, "int4"),
        ({"config_groups": {"a": {"weights": {"num_bits": 8, "type": "float"}}, "b": []}}, "fp8"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4"),
    ],
)
def test_a_config_tells_its_format(tmp_path, stored, format):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": stored}))
    shapes = read_model_shapes(tmp_path).shapes
    assert {shape.format for shape in shapes} == {format}
    assert ExpertLayer(1, 128, 8, 2048, 768, format=format) in shapes
    assert all(shape.is_uncast == (format != "fp8") for shape in shapes)


def test_only_rules_that_name_them_need_the_third_version():
    text = str(RULES)
    assert text.startswith("octile-rules 3") and parse_rules(text.encode(), "x") == RULES
    with pytest.raises(RulesError, match="int4 needs a file that starts with 'octile-rules 3'"):
        parse_rules(text.replace("rules 3", "rules 2").encode(), "x")


@pytest.mark.parametrize("write", [add_rules, append_samples])
def test_a_file_is_raised_to_the_version_that_a_new_rule_needs(tmp_path, write):
    earlier = replace(RULES, rules=(Rule(Shape(8, 64, 128), Choice("tuned_a"), 1),))
    write(path := tmp_path / "file", earlier)
    assert path.read_text().startswith("octile-rules 2")
    for new in (RULES, earlier):
        write(path, new)
    assert read_rules(path).rules == earlier.rules + RULES.rules + earlier.rules


@pytest.mark.parametrize("shape", [LINEAR, LAYER, Shape(8, 4096, 7168)], ids=str)
def test_a_build_keeps_only_its_formats_instances(shape):
    menu = [each for each in space.legal() if each.takes_uncast]
    kept = [each for each in built_in.instances_for([shape], space.legal()) if each.takes_uncast]
    assert kept == [each for each in menu if each.manifest()["format"] == shape.format]


def test_a_search_proposes_tiles_for_uncast_input():
    proposed = search.propose([Shape(200, 8448, 4096, format="nvfp4"), LAYER], 132, 2)
    assert proposed and all(each.takes_uncast and each not in space.legal() for each in proposed)


@pytest.mark.parametrize(
    ("tile", "name"),
    [((96, 128), "mixed_96x128_uncast_r1_int4"), ((8, 16), "streaming_8x16_d2_w4_int4")],
)
def test_a_tile_is_constructed_by_the_family_that_can_have_it(tile, name):
    made = space.construct({"tile": [tile], "format": ["int4"]}, space.Filters(), [])
    assert made[0].name == name and space.from_name(name) == made[0]
