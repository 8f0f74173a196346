import json
import re
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octile_gen.shapes import GRANULARITIES, ExpertLayer, Shape, ShapeError
from octile_gen.shapes.files import MAX_ENTRIES, read_shape_file
from octile_gen.shapes.user_files import MAX_FILE_BYTES

EXPECTED = [Shape(16, 2112, 7168), Shape(4096, 7168, 2048)]
CLEAN = "m,n,k\n16,2112,7168\n4096,7168,2048\n"
LAYERS = [ExpertLayer(16, 128, 8, 2048, 768), ExpertLayer(4096, 256, 8, 7168, 256)]
LAYER_HEADER = "tokens,experts,top_k,hidden,inner"
LAYER_TABLE = f"{LAYER_HEADER}\n16,128,8,2048,768\n4096,256,8,7168,256\n"
SIGNS = "16\u00d72112\u00d77168\n4096\u00d77168\u00d72048"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("shapes") / "shapes.txt"

    def read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_shape_file(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        ("Größen\n" + CLEAN).encode("cp1252"),
        CLEAN.encode("utf-16-le"),
        *(SIGNS.encode(name) for name in ("utf-8", "cp1252", "utf-16", "utf-16-be")),
        ("模型形状\n" + CLEAN).encode("utf-16-le"),
        CLEAN.replace("\n", "\r"),
        CLEAN + "4096,7168,2048",
        CLEAN.replace("\n4096", "\nk,n,m\n2048").replace("7168,2048\n", "7168,4096\n"),
        "sep=;\r\nShapes of 2026;;\r\n;;\r\nK;N;M\r\n7.168;2.112;16\r\n2.048;7.168;4096,0\r\n",
        'M, N, K, Note\n16,"2,112",7168.0,"two\nlines"\n4.096E+03,7168,2048\nTotal,1,2,3\n',
        "#,m,n,k\n1,16,2112,7168\n2,4096,7168,2048\n",
        "# k,n,m\n7168,2112,16\n# 1,16,16\n2048,7168,4096\n",
        "# sizes m n k of our model\n16 2112 7168\n4096  7168 2048\n",
        "| n | k | m |\n|---|---|---|\n| 2112 | 7168 | 16 |\n| 7168 | 2048 | 4096 |\n",
        "16,2112,7168\n4096;7168;2048\n",
        "Qwen3 8B at TP 2\n\n16x2112x7168\n4096 \u00d7 7168 X 2048\n",
        "m,n,k\n16,2112,7168\n4096x7168x2048,,\n",
        "16x2112x7168  # the qkv projection\n4096 7168 2048 #down, at 4096\n",
        "m,n,k\n16,2112,7168  # qkv, fused\n4096x7168x2048 # down\n",
        "name,m,n,k,groups\nqkv #1,16,2112,7168,1\n# 2,1,16,16\ndown,4096,7168,2048 # last\n",
        "Shapes (M x N x K) of 2026-12-25\n16x2112x7168\n4096x7168x2048\n",
        "NxKxM\n2112x7168x16\n7168x2048x4096\n",
        '[[16, 2112, 7168.0], "4096x7168x2048"]',
        '{"format": 1, "shapes": [{"K": 7168, "N": "2112", "M": 16}, [4096, 7168, 2048]]}',
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, content):
    assert read(content) == EXPECTED


@pytest.mark.parametrize(
    "content",
    [
        *(LAYER_TABLE.replace(",", mark) for mark in (",", ";", "\t", " | ", " ", "x", " X ")),
        "Our experts\n# " + LAYER_TABLE,
        LAYER_TABLE.upper().encode("utf-16"),
        "Batch;Hidden size;Intermediate size;Num experts;Top-K;Tokens\r\n"
        "2;2.048;768;128;8;16\r\n4;7.168;256;256;8;4.096\r\nTotal;;;;;4.112\r\n",
        json.dumps({"format": 2, "shapes": [vars(layer) for layer in LAYERS]}),
    ],
)
def test_expert_layers_in_every_form(read, content):
    assert read(content) == LAYERS


def test_gemms_and_layers_share_a_file(read):
    assert read(LAYER_TABLE + CLEAN) == LAYERS + EXPECTED
    assert read(LAYER_TABLE + SIGNS) == LAYERS + EXPECTED
    table = f"m,n,k,{LAYER_HEADER},granularity\n16,2112,7168\n,,,99999,4,8,64,32,1x1\n"
    assert read(table) == [EXPECTED[0], ExpertLayer(16384, 4, 8, 64, 32, (1, 1))]


def test_a_layers_words_beside_a_gemm_are_only_notes(read):
    assert read("m,n,k,tokens,hidden,top_k\n16,2112,7168,16,7168,8") == EXPECTED[:1]
    entry = {"m": 16, "n": 2112, "k": 7168, "tokens": 16}
    assert read(json.dumps({"layers": 61, "shapes": [entry]})) == EXPECTED[:1]


def test_optional_columns_and_their_defaults(read):
    rows = "m,n,k,Granularity,Layout,Num Groups\n1,8,16,128x1\n2,8,16,,,4\n3,8,128,,K-grouped,2\n"
    assert read(rows) == [
        Shape(1, 8, 16, (128, 1)),
        Shape(2, 8, 16, (1, 128), "offsets", 4),
        Shape(3, 8, 128, (1, 1), "k_grouped", 2),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no shapes found"),
        (b"PK\x03\x04\x14\x00\x06\x00", "not a text file"),
        ("m,n,k\n1,16,16\0\n", "not a text file"),
        ("m,n,k\n\n1.000,16,16", "line 3: m is '1.000', which may mean 1 or 1000"),
        ('m,n,k,note\n1,16,16,"a\nb"\n1.5,16,16', "line 4: m is '1.5'"),
        ("m,n,k\n4.10E+03,16,16", "line 2: m is '4.10E+03'"),
        ("m,n,k\n#DIV/0!,16,16", "line 2: m is '#DIV/0!'"),
        ("m,n,k\n4,096,7168,2048", "line 2: there are 4 cells under 3 headings"),
        ("m,n,k,name\n4,096,7168,2048", "line 2: n is '096'"),
        ("m,n,k\n16,,16", "line 2: n is missing"),
        ("m,n,k\n-1,16,16", "line 2: m is '-1'"),
        ("m,n,k\n0,16,16", "line 2: m is 0"),
        ("m,n,k\n1,16,100", "line 2: k is 100; it must be a multiple of 16"),
        ("m,n,k,M\n1,16,16,2", "line 1: m is named twice"),
        ("m,n,k,group\n1,16,16,2", "line 1: 'group' looks like 'groups'"),
        ("m,n,k,granularity\n1,16,16,1x32", "line 2: granularity is 1x32"),
        ("m,n,k,granularity,groups\n1,16,16,1x1,2", "line 2: the offsets layout needs"),
        ("k,n,m\n16x32x64", "line 2: this may be MxNxK or follow the header's order"),
        ("tokens,in,out\n16,32,64", "line 2: the header 'tokens,in,out' must name"),
        ("m=16, n=2112, k=7168\n16x16x16", "line 1: m is 'm=16'"),
        ("1k x 4k x 4k\n16x16x16", "line 1: m is '1k"),
        ("the fused qkv layer 16x32x64\n16x16x16", "line 1: m is 'the fused qkv layer 16'"),
        ("# order: m, k, n\n16,32,64", "line 2: this may be MxNxK or follow the order MKN"),
        ("Shapes as MxKxN\n16x32x64", "line 2: this may be MxNxK or follow the order MKN"),
        ("m,n,k,Num Experts\n20,16,16,32", "line 1: 'Num Experts' may count groups"),
        ("name,m,n,k\n#1 qkv,16,16,16", "line 2: this may be a comment or a numbered row"),
        ("8,16,32,64", "line 1: '8,16,32,64' is not three sizes"),
        ("4096x7168\n16x16x16", "line 1: '4096x7168' is not three sizes"),
        ("16x16x16\nand so on ...", "line 2: 'and so on ...' is not three sizes"),
        ("[\n[1, 16, 16],,\n]", "line 2: not valid JSON"),
        ('[[1, 16, 16], {"m": 1.024, "n": 16, "k": 16}]', "shape 2: m is 1.024"),
        ("[[true, 16, 16]]", "shape 1: m is True"),
        ('[{"m": 1, "m": 2, "n": 16, "k": 16}]', "two values for 'm'"),
        ('{"format": 5, "shapes": []}', "format is 5"),
        (json.dumps([vars(LAYERS[0])]), "shape 1: an expert layer needs format 2"),
        ('{"format": 2, "shapes": [[1, 16, 16]], "layers": []}', 'list them under "shapes"'),
        ('{"format": 2, "shapes": [{"tokens": 1, "experts": 2}]}', "shape 1: top_k is missing"),
        ("tokens,experts,hidden,inner\n1,8,64,64", "or tokens, experts, top_k, hidden and inner"),
        (f"{LAYER_HEADER}\n1,8,2,64,100", "line 2: inner is 100; it must be a multiple of 16"),
        (f"{LAYER_HEADER}\n0,8,2,64,64", "line 2: tokens is 0"),
        (f"{LAYER_HEADER}\n1,4096,2,8192,8192", "line 2: gate_up would have"),
        (f"{LAYER_HEADER},granularity\n1,8,2,64,64,128x128", "layer takes 1x128 or 1x1"),
        (f"{LAYER_HEADER},m,n,k\n1,8,2,64,64,1,16,16", "line 2: m belongs to a GEMM"),
        (f"{2**24 + 1}x16x16", "line 1: m is 16777217; it must be from 1 to 16777216"),
        (f"{2**20}x{2**20}x16", "the limit is 2^34"),
        pytest.param("9" * 5000 + "x16x16", "no size may be above", id="long number"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param("1x1x16\n" * (MAX_ENTRIES + 1), "the limit is 10000", id="many rows"),
        pytest.param(" " * (MAX_FILE_BYTES + 1), "larger than the limit", id="large"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_line_and_cause(read, content, message):
    with pytest.raises(ShapeError, match=rf"shapes\.txt: .*{re.escape(message)}"):
        read(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ShapeError, match=r"absent\.csv: cannot be read"):
        read_shape_file(tmp_path / "absent.csv")


SIZES = st.integers(1, 2**16)
K_SIZES = st.integers(1, 2**12).map(lambda blocks: 16 * blocks)
SHAPES = st.builds(Shape, SIZES, SIZES, K_SIZES, st.sampled_from(GRANULARITIES))
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=200)


@SEEDED
@given(
    shapes=st.lists(SHAPES, min_size=1, max_size=5, unique=True),
    columns=st.permutations(["m", "n", "k", "granularity", "name"]),
    separator=st.sampled_from([",", ";", "\t", ", ", " | "]),
    line_end=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    title=st.sampled_from(["", "Modèle 7B, 2 GPUs", "# a comment"]),
    quote=st.sampled_from(["", '"']),
    case=st.sampled_from([str.lower, str.upper]),
)
def test_any_way_of_saving_gives_the_same_shapes(
    read, shapes, columns, separator, line_end, encoding, title, quote, case
):
    records = [
        vars(shape) | {"granularity": "{}x{}".format(*shape.granularity), "name": "up proj"}
        for shape in shapes
    ]
    rows = [columns, *([record[column] for column in columns] for record in records)]
    lines = [separator.join(f"{quote}{cell}{quote}" for cell in row) for row in rows]
    assert read(case(line_end.join([title, *lines])).encode(encoding)) == shapes
    assert read(json.dumps(records).encode(encoding)) == shapes


PIECES = ["m", "n", "k", "groups", "16", "0", "x", "1x1", "#", '"', " ", "\n", "\t", *",;|.[]{}:-"]


@SEEDED
@given(st.one_of(st.binary(), st.lists(st.sampled_from([CLEAN, *PIECES])).map("".join)))
def test_any_content_gives_shapes_or_a_message(read, content):
    try:
        shapes = read(content)
    except ShapeError as error:
        assert "shapes.txt: " in str(error)
    else:
        assert shapes and all(isinstance(shape, Shape) for shape in shapes)


def test_the_manual_samples_are_read(read):
    manual = (Path(__file__).parents[2] / "docs/shapes.md").read_text()
    samples = re.findall(r"```(?:csv|text|json)\n(.*?)```", manual, re.DOTALL)
    assert [len(read(sample)) for sample in samples] == [3, 2, 3, 2, 2]


@pytest.mark.parametrize(
    "text", ["\n" * 10**6, "m,n,k" + ",a" * 20_000 + "\n1,16,16" * 9000], ids=["lines", "columns"]
)
def test_a_table_past_a_limit_is_refused_within_a_second(tmp_path, text):
    (path := tmp_path / "shapes.csv").write_text(text)
    start = time.process_time()
    with pytest.raises(ShapeError, match="the limit"):
        read_shape_file(path)
    assert time.process_time() - start < 1


def test_a_wide_header_does_not_slow_each_row(tmp_path):
    (path := tmp_path / "shapes.csv").write_text("m,n,k" + "," * 16_000 + "\n1,16,16" * 9000)
    start = time.process_time()
    assert read_shape_file(path) == [Shape(1, 16, 16)] and time.process_time() - start < 2
