"""`python -m octile`."""

from support.fake_toolchain import Sandbox

import octile
from octile.__main__ import main


def doctor(sandbox):
    process = sandbox.start("-m", "octile", "doctor")
    stdout, stderr = process.communicate()
    assert not stderr
    lines = {line.split()[1]: line for line in stdout.splitlines()}
    assert process.returncode == any(line.startswith("FIX") for line in stdout.splitlines())
    return lines


def test_doctor_tells_what_to_fix_and_builds_nothing(tmp_path):
    sandbox = Sandbox(tmp_path)
    assert "13.0.88" in doctor(sandbox)["nvcc"]
    sandbox.environment["OCTILE_NVCC"] = "/absent"
    lines = doctor(sandbox)
    assert lines["nvcc"].startswith("FIX") and "pip install" in lines["nvcc"]
    assert "not built yet" in lines["library"] and "driver" in lines
    assert sandbox.take_outputs() == []


def test_doctor_asks_for_no_toolchain_beside_a_library(tmp_path):
    sandbox = Sandbox(tmp_path)
    library = sandbox.fake / "library.so"
    sandbox.environment |= {"OCTILE_NVCC": "/absent", "OCTILE_LIBRARY": str(library)}
    lines = doctor(sandbox)
    assert lines["nvcc"].startswith("note")
    assert f"7 instances, at {library} (from OCTILE_LIBRARY)" in lines["library"]


def test_doctor_names_a_cut_library_and_absent_rules(tmp_path):
    sandbox = Sandbox(tmp_path)
    whole = (sandbox.fake / "library.so").read_bytes()
    (tmp_path / "cut.so").write_bytes(whole[: len(whole) // 2])
    sandbox.environment |= {"OCTILE_LIBRARY": str(tmp_path / "cut.so"), "OCTILE_RULES": "/absent"}
    lines = doctor(sandbox)
    assert lines["library"].startswith("FIX") and "cut short" in lines["library"]
    assert lines["rules"].startswith("FIX") and "/absent" in lines["rules"]


def test_explain_takes_a_grouped_problem(capsys):
    flags = ["--layout=indices", "--batch=8", "--alignment=64", "--expected-m=20"]
    assert main(["explain", "4096", "512", "512", *flags]) == 0
    plan = octile.explain(4096, 512, 512, layout="indices", batch=8, alignment=64, expected_m=20)
    assert capsys.readouterr().out == f"{plan}\n"


def test_explain_prints_the_plan(capsys):
    assert main(["explain", "16", "2112", "7168", "--granularity", "1x1"]) == 0
    assert capsys.readouterr().out == f"{octile.explain(16, 2112, 7168, granularity=(1, 1))}\n"


def test_explain_reports_a_bad_shape_in_one_line(capsys):
    assert main(["explain", "16", "128", "100"]) == 1
    message = capsys.readouterr().err
    assert message.startswith("error: ") and "16" in message and message.count("\n") == 1
