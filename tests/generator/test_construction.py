"""Instances beyond the menu: from flags, from names and from rules."""

import re

import pytest

from octile_gen import locations, space
from octile_gen.cli import main
from octile_gen.rules.built_in import rules_source
from octile_gen.rules.costs import Costs


@pytest.fixture
def gemms(capsys):
    def run(arguments=""):
        assert main(["--list", *arguments.split()]) == 0
        output = capsys.readouterr()
        run.warnings = output.err
        return [
            name for name in output.out.split() if not name.startswith(("cast", "direct", "router"))
        ]

    return run


def test_a_layers_instance_does_not_stand_for_a_plain_tile():
    gathering = space.from_name("tuned_128x176_block_e4m3_c1x1_r1_gather")
    region, filters = {"tile": [gathering.tile]}, space.Filters()
    assert space.construct(region, filters, [gathering]) == space.construct(region, filters, [])
    assert not space.construct(region | {"loader": ["gather"]}, filters, [gathering])


def write_rules(path, *kernels):
    rules = (f"gemm dense 1 99 512 512 1x128 {k} data_parallel 1 along_m 1 9\n" for k in kernels)
    path.write_text("octile-rules 1\ncard Any\nsms 132\n" + "".join(rules))
    return path


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ("--tile 128x176", [f"128x176_block_e4m3_c{c}_r1" for c in ("1x1", "1x2", "2x1")]),
        ("--tile 128x112 --cluster 2x2", ["128x112_block_e4m3_c2x2_r1"]),
        ("--tile 128x112 --granularity 1x1 --cluster 1x1", ["128x112_column_e4m3_c1x1_r1"]),
        ("--tile 128x112 --schedule split_k", ["128x112_block_e4m3_c1x1_r1"]),
        ("--tile 24x128", ["24x128_swapped_e4m3_c1x1_r1"]),
        ("--tile 64x64 --form swapped --a-dtype e5m2 --format fp8", ["64x64_swapped_e5m2_c1x1_r1"]),
        ("--tile 24x64 --format mxfp4", ["24x64_swapped_e4m3_c1x1_r1_mxfp4"]),
        ("--tile 64x112", ["64x112_block_e4m3_c1x1_r2"]),  # on the menu, so only a filter
        (
            "--tile 64x112 --cluster 1x1 --ctas-per-sm 1 --ctas-per-sm 2",
            ["64x112_block_e4m3_c1x1_r2", "64x112_block_e4m3_c1x1_r1"],
        ),
        ("--tile 64x256 --epilogue gated --cluster 1x2", ["64x256_block_e4m3_c1x2_r1_gated"]),
        (
            "--tile 64x96 --loader gather",
            [f"64x96_block_e4m3_c{c}_r1_gather" for c in ("1x1", "2x1")],
        ),
        ("--only tuned_192x112_column_e5m2_c2x1_r1", ["192x112_column_e5m2_c2x1_r1"]),
    ],
)
def test_flags_construct_what_the_menu_lacks(gemms, arguments, names):
    assert gemms(arguments) == [f"tuned_{name}" for name in names]


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ("--tile 8x32 --format fp8", [f"gemv_8x32_b1_w{warps}" for warps in (4, 8, 16)]),
        ("--tile 8x16 --batch-blocks 2 --warps 6", ["gemv_8x16_b2_w6"]),
        ("--tile 24x16 --warps 8 --format mxfp4", ["gemv_24x16_b1_w8_mxfp4"]),
        ("--tile 8x16 --batch-blocks 2 --format fp8", ["gemv_8x16_b2_w16"]),  # on the menu
    ],
)
def test_flags_construct_gemv_instances(gemms, arguments, names):
    assert gemms(arguments) == names


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("tuned_128x32_block_e4m3_c1x2_r1", "tuned_128x32_block_e4m3_r1.cu"),  # once on the menu
        ("gemv_16x32_b1_w8", "gemv.cu"),
        ("direct_moe_t256_r3", "direct.cu"),
        ("collective_128x64x128_c2x2_g1x1_o1_s1", "collective_2.cu"),
    ],
)
def test_a_rule_brings_an_instance_of_any_family(tmp_path, name, source):
    rule = f"gemm dense 1 8 512 512 1x1 {name} data_parallel 1 heuristic 0 9"
    if name.startswith("direct"):
        rule = f"moe 8 2 1 512 512 1x128 {name} 1 {name} 1 9"
    (tmp_path / "r").write_text(f"octile-rules 2\ncard Any\nsms 132\n{rule}\n")
    assert main(["--emit-only", "--rules", str(tmp_path / "r"), "--out", str(tmp_path)]) == 0
    for file in (source, "instances.cpp", "rules.cpp"):
        assert name in (tmp_path / "src" / file).read_text()


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("--tile 128x100", "N is a multiple of 16"),
        ("--tile 128x0", "from 16 to 256"),
        ("--tile 96x96", "M is 64, 128, 192 or 256"),
        ("--tile 12x64", "M is a multiple of 8"),
        ("--tile 256x256", "take 384"),
        ("--tile 128x176 --ctas-per-sm 2", "has 96 registers"),
        ("--tile 8x256 --ctas-per-sm 6", "exceed an SM's 2048"),
        ("--tile 256x16 --ctas-per-sm 3", "stages fit"),
        ("--tile 24x64 --cluster 1x2", "multiple of 8 rows"),
        ("--only tuned_128x128_block_e4m3_c4x1_r1", "1 or 2 CTAs along M"),
        ("--tile 8x64 --warps 4", "an N of 16 or 32"),
        ("--tile 16x32 --batch-blocks 4", "batch takes"),
        ("--only gemv_8x16_b1_w17", "at most 16 warps"),
        ("--only gemv_8x16_b1_w4_mxfp8", "does not decode mxfp8"),
        ("--only direct_moe_t100_r1", "whole warps"),
        ("--only direct_moe_t512_r2", "has 64 registers"),
        ("--only collective_64x64x128_c1x1_g1x1_o8_s4", "needs 128 rows"),
        ("--add-tile 128x176 --add-tile 128x100", "N is a multiple of 16"),
    ],
)
def test_an_illegal_instance_gets_its_reason(tmp_path, capsys, arguments, reason):
    assert main(["--emit-only", *arguments.split(), "--out", str(tmp_path)]) == 1
    assert reason in capsys.readouterr().err and not list(tmp_path.iterdir())
    assert main(["--list", "--rejected", *arguments.split()]) == 0
    assert reason in capsys.readouterr().out


def test_an_illegal_alternative_is_a_warning(gemms):
    assert gemms("--tile 128x128") == gemms("--tile 128x128 --tile 128x100")
    assert "warning: tuned_128x100_block_e4m3_c1x1_r1 is not legal" in gemms.warnings


def test_an_added_tile_joins_the_menu_and_leaves_its_kernels_files_alone(gemms, tmp_path):
    added = "--add-tile 128x176 --cluster 2x1"
    assert gemms(added) == [*gemms(), "tuned_128x176_block_e4m3_c2x1_r1"]
    assert main(["--emit-only", "--out", str(tmp_path), *added.split()]) == 0
    kernels = locations.read_tree(tmp_path / "src", (".cu",))
    assert b"tuned_128x176_block_e4m3_c2x1_r1" in kernels.pop("tuned_128x176_block_e4m3_r1.cu")
    assert kernels == locations.read_tree(locations.checkout() / "emitted/src", (".cu",))


def test_a_name_gives_back_its_instance():
    for instance in space.candidates("full"):
        assert space.from_name(instance.name) == instance
    for name in ("tuned_0128x176_block_e4m3_c1x1_r1", "gemv_8x16_b1_w4_fp8", "direct_moe_t768_r1"):
        assert space.from_name(name) is None  # an instance has one name


def test_rules_bring_their_instances_within_the_filters(gemms, tmp_path):
    named = ["tuned_128x176_block_e4m3_c2x1_r1", "collective_128x128x128_c1x1_g1x128_o8_s4"]
    rules = write_rules(tmp_path / "r", *named, "tuned_128x100_block_e4m3_c1x1_r1", "unknown")
    assert gemms() + named == gemms(f"--rules {rules}")
    assert "tuned_128x100_block_e4m3_c1x1_r1 is not legal" in gemms.warnings
    assert gemms(f"--rules {rules} --tile 128x64") == gemms("--tile 128x64")
    assert main(["--emit-only", "--rules", str(rules), "--out", str(tmp_path / "out")]) == 0
    built_in = re.findall(r"1 99 512 512 1x128 (\w+)", (tmp_path / "out/src/rules.cpp").read_text())
    assert built_in == named


def test_shapes_keep_a_constructed_tile(gemms, tmp_path):
    (tmp_path / "shapes.csv").write_text("16x2112x7168\n")
    shapes = f"--shapes {tmp_path / 'shapes.csv'}"
    assert gemms(f"{shapes} --add-tile 24x64") == [
        *gemms(shapes),
        "tuned_24x64_swapped_e4m3_c1x1_r1",
    ]


@pytest.mark.parametrize(
    ("name", "kin"),
    [
        ("128x176_block_e5m2_c2x1_r1", "128x192_block_e4m3_c2x1_r1"),
        ("128x112_column_e4m3_c1x2_r1", "128x128_column_e4m3_c1x2_r1"),
        ("40x64_swapped_e4m3_c1x1_r3", "32x64_swapped_e4m3_c1x1_r3"),
    ],
)
def test_an_unmeasured_instance_borrows_the_weights_of_its_kin(name, kin):
    (weights,) = rules_source([space.from_name(f"tuned_{name}")], None).context["weights"].values()
    measured = Costs.read().weights[f"tuned_{kin}"]
    assert weights == pytest.approx([1.02 * weight for weight in measured], abs=1e-4)
