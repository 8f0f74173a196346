"""The library's reader takes a rules file as any editor saves it."""

import pytest

import octile

LINES = ["octile-rules 1", "# by hand", "", "card No such card", "sms 132"]


@pytest.fixture(params=["\n", "\r\n", "\r"], ids=repr)
def load(request, tmp_path):
    def load(lines):
        path = tmp_path / "my.rules"
        path.write_bytes(request.param.join(lines).encode())
        octile.load_rules(path)

    yield load
    octile.load_rules(None)


def test_every_line_ending_loads(load):
    with pytest.warns(RuntimeWarning, match="measured on No such card with 132 SMs"):
        load(LINES)


def test_errors_count_lines_alike(load):
    with pytest.raises(octile.OctileError, match=r"my\.rules:6: 'oops' is no keyword"):
        load([*LINES, "oops", ""])


def test_format_1_has_no_mx(load):
    with pytest.raises(octile.OctileError, match="needs a file that starts with 'octile-rules 2'"):
        load([*LINES, "gemm dense 1 8 64 128 mxfp4 any data_parallel 1 heuristic 0 1.0"])


@pytest.mark.parametrize(
    ("path", "cause"),
    [("/", "Is a directory"), ("/absent", "No such file"), ("/dev/zero", "over 16 MB")],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(path, cause):
    with pytest.raises(octile.OctileError, match=f"{path}.*{cause}"):
        octile.load_rules(path)
