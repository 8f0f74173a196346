"""Listing, filtering and rendering: all that needs no compiler."""

import json
import re
import subprocess

import pytest

from octile_gen import locations, space
from octile_gen.build.render import c_string
from octile_gen.catalog.families.base import GemmInstance
from octile_gen.cli import main


@pytest.fixture
def listed(capsys):
    def run(*arguments):
        assert main(["--list", *arguments]) == 0
        return capsys.readouterr().out.splitlines()

    return run


def test_the_checked_in_sources_are_current():
    assert main(["--check"]) == 0


def test_full_adds_to_the_default_profile(listed):
    assert set(listed()) < set(listed("--profile", "full"))
    assert len(listed("--only", "collective*")) == 4


def test_each_rejected_instance_has_a_reason_and_is_not_listed(listed):
    rejected = dict(line.split(": ", 1) for line in listed("--rejected"))
    assert rejected and all(rejected.values())
    assert not rejected.keys() & set(listed("--profile", "full"))


@pytest.mark.parametrize(
    ("flag", "value", "holds"),
    [
        ("--tile", "128x128", lambda gemm: gemm.tile == (128, 128)),
        ("--granularity", "128x1", lambda gemm: (128, 1) in gemm.granularities),
        ("--schedule", "stream_k", lambda gemm: "stream_k" in gemm.schedules),
        ("--cluster", "2x1", lambda gemm: "_c2x1_" in gemm.name),
        ("--form", "column", lambda gemm: "_column_" in gemm.name),
        ("--a-dtype", "e5m2", lambda gemm: "_e5m2_" in gemm.name),
        ("--ctas-per-sm", "3", lambda gemm: "r3" in gemm.name.split("_")),
    ],
)
def test_a_filter_narrows_the_gemms_and_keeps_the_casts(listed, flag, value, holds):
    everything = space.legal("full")
    kept = [each.name for each in everything if not isinstance(each, GemmInstance) or holds(each)]
    if flag not in ("--granularity", "--schedule"):  # these instances have no value for the others
        kept = [name for name in kept if not name.startswith("streaming_moe")]
    assert listed("--profile", "full", flag, value) == kept
    assert len(kept) < len(everything)


@pytest.mark.parametrize(
    ("alignment", "tuned_rows", "collective_kinds"),
    [
        # CUTLASS's kernel needs its name's alignments. Groups padded to 16 or more keep only the
        # tiles that no padded group ends inside, counting a warpgroup's 64 rows as a tile.
        (1, {8, 16, 32, 64, 96, 128, 192, 256}, {"o1_s1"}),
        (4, {8, 16, 32, 64, 96, 128, 192, 256}, {"o1_s1", "o1_s4"}),
        (16, {8, 16}, {"o1_s1", "o1_s4", "o8_s1", "o8_s4"}),
        (96, {8, 16, 32, 96}, {"o1_s1", "o1_s4", "o8_s1", "o8_s4"}),
        (128, {8, 16, 32, 64, 128, 192, 256}, {"o1_s1", "o1_s4", "o8_s1", "o8_s4"}),
    ],
)
def test_an_alignment_keeps_what_serves_it(listed, alignment, tuned_rows, collective_kinds):
    patterns = [
        "cast_|direct_|gemv_|mixed_|router_|streaming_",
        *(f"tuned_{rows}x" for rows in tuned_rows),
    ]
    patterns += [f"collective_.*_{kind}" for kind in collective_kinds]
    kept = [name for name in listed("--profile", "full") if re.match("|".join(patterns), name)]
    assert listed("--profile", "full", "--alignment", str(alignment)) == kept


def test_a_repeated_filter_lists_alternatives(listed):
    first, *_, last = listed()
    assert listed("--only", last, "--only", first) == [first, last]


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [(["--tile", "7x7"], "--list"), (["--only", "x"], "--list"), (["--only", "coll*pong"], "full")],
)
def test_filters_that_match_nothing_write_nothing(tmp_path, capsys, arguments, remedy):
    assert main([*arguments, "--out", str(tmp_path)]) == 1
    assert remedy in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments",
    ["--tile 128", "--granularity 2x2", "--alignment 0", "--schedule fast", "--check --emit-only"],
)
def test_a_malformed_flag_is_named(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert arguments.split()[0] in capsys.readouterr().err.splitlines()[-1]


def test_check_sees_missing_changed_and_leftover_files_and_writes_nothing(tmp_path):
    out = ["--out", str(tmp_path)]
    assert main(["--check", *out]) == 1
    assert not list(tmp_path.iterdir())
    assert main(["--emit-only", "--profile", "full", *out]) == 0
    assert main(["--check", *out]) == 1
    assert main(["--emit-only", *out]) == 0
    assert main(["--check", *out]) == 0
    (tmp_path / "src/catalog.cpp").write_text("edited")
    assert main(["--check", *out]) == 1


def test_the_manifest_lists_what_was_chosen(tmp_path, listed):
    names = listed("--tile", "128x128")
    assert main(["--emit-only", "--tile", "128x128", "--out", str(tmp_path)]) == 0
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["format"] == 2
    assert [entry["name"] for entry in manifest["instances"]] == names


def test_output_depends_on_neither_the_place_nor_the_process(whole_sandbox, tmp_path):
    sandbox = whole_sandbox
    assert main(["--emit-only", "--profile", "full", "--out", str(tmp_path / "here")]) == 0
    sandbox.environment |= {"PYTHONHASHSEED": "1", "LC_ALL": "C", "TZ": "Asia/Tokyo"}
    sandbox.generate("--emit-only", "--profile", "full")
    here, there = (locations.read_tree(out, ("",)) for out in (tmp_path / "here", sandbox.emitted))
    assert here and here == there


def test_the_generator_never_imports_the_runtime_or_torch(sandbox):
    code = "import sys, octile_gen.cli, octile_gen.build.cache\n"
    code += "print({'torch', 'octile'} & {*sys.modules})"
    assert sandbox.python("-c", code).stdout == "set()\n"


def test_shapes_keep_the_casts_and_few_gemms(tmp_path, listed):
    (tmp_path / "shapes.csv").write_text("m,n,k\n16,4096,7168\n")
    kept, everything = set(listed("--shapes", str(tmp_path / "shapes.csv"))), set(listed())
    assert set(listed("--only", "cast*")) < kept < everything


def test_shapes_and_filters_that_leave_no_gemm_are_refused(tmp_path, capsys):
    (tmp_path / "shapes.csv").write_text("16x2112x7168\n")
    assert main(["--list", "--shapes", str(tmp_path / "shapes.csv"), "--tile", "256x128"]) == 1
    assert "leave no GEMM" in capsys.readouterr().err


def test_text_from_a_rules_file_is_only_ever_a_string(tmp_path, listed):
    text = 'PLANTED"); $(x) */ \\'
    rule = (
        f"gemm dense 1 16 512 512 1x128 {listed('--only', 'tuned*')[0]} data_parallel 1 along_m 1 9"
    )
    rules = tmp_path / 'PLANTED"\n.rules'
    rules.write_text(f"octile-rules 1\ncard {text}\nsms 132\nlibrary {text}\n{rule}\n")
    assert main(["--emit-only", "--rules", str(rules), "--out", str(tmp_path / "out")]) == 0
    rendered = locations.read_tree(tmp_path / "out", ("",))
    assert [name for name in rendered if b"PLANTED" in rendered[name]] == ["src/rules.cpp"]
    assert b"PLANTED" not in re.sub(rb'"(\\.|[^"\\\n])*"', b"", rendered["src/rules.cpp"])


def test_any_text_stays_one_string_literal(tmp_path):
    text = '"; abort(); "\\\n\r\t1??/ */ // é字\\'
    program = f"#include <stdio.h>\nint main(void) {{ fputs({c_string(text)}, stdout); }}"
    compiler = ["gcc", "-std=c99", "-xc", "-", "-o", tmp_path / "echo"]
    subprocess.run(compiler, input=program, text=True, check=True)
    assert subprocess.check_output([tmp_path / "echo"]) == text.encode()
