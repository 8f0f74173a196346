import sys

import pytest
import stress


@pytest.mark.parametrize(
    ("printed", "passes"),
    [("failures: 0, gemms: 9", True), ("failures: 1, gemms: 8", False), ("HUNG a case", False)],
)
def test_a_sanitized_part_must_finish_whatever_its_exit_status(printed, passes, capsys):
    command = [sys.executable, "-c", f"print({printed!r})"]
    assert stress.run_command("racecheck of the GEMMs", command) == passes
    assert printed in capsys.readouterr().out
