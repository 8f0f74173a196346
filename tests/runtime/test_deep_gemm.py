"""The settings, layouts and installation of `octile.deep_gemm`, and what it refuses."""

import importlib
import importlib.util
import os
import subprocess
import sys
import types

import pytest
import torch

import octile
from octile import deep_gemm

recommended = deep_gemm.get_recommended_mk_alignment_for_contiguous_layout


@pytest.fixture(autouse=True)
def restore_globals(monkeypatch):
    monkeypatch.setattr(deep_gemm._settings, "options", deep_gemm._settings.options)
    monkeypatch.setattr(deep_gemm.utils.layout, "_alignment", deep_gemm.utils.layout._alignment)
    monkeypatch.setattr(deep_gemm, "__path__", deep_gemm.__path__[:1])
    monkeypatch.setattr(deep_gemm._original, "_settings", {})
    monkeypatch.delenv("SGLANG_JIT_DEEPGEMM_PRECOMPILE", raising=False)
    for module in ("", ".utils", ".utils.layout", ".utils.math"):
        monkeypatch.setitem(sys.modules, f"deep_gemm{module}", None)


@pytest.mark.parametrize("k", [128, 256])
def test_the_target_family_gets_64_and_no_default_changes(k):
    assert recommended(False, 128, k, 4) == 64
    assert deep_gemm.get_mk_alignment_for_contiguous_layout() == 128
    assert deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout() == 128
    assert deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout(20, num_groups=4) == 128


@pytest.mark.parametrize(
    "change",
    [
        {"use_psum_layout": True},
        {"expected_m": 64},
        {"expected_m": 192},
        {"expected_k": 512},
        {"expected_num_groups": 8},
        {"expected_num_groups": 16},
    ],
    ids=str,
)
def test_every_neighbour_of_the_target_family_keeps_128(change):
    target = dict(use_psum_layout=False, expected_m=128, expected_k=256, expected_num_groups=4)
    deep_gemm.set_mk_alignment_for_contiguous_layout(32)
    assert recommended(**target | change) == 128


def operands():
    a = deep_gemm.per_token_cast_to_fp8(torch.randn(6, 256), use_ue8m0=False)
    return a, deep_gemm.per_block_cast_to_fp8(torch.randn(130, 256), use_ue8m0=False)


def test_settings_reach_the_gemm(monkeypatch):
    seen = []
    monkeypatch.setattr(octile, "gemm", lambda *_, options, **__: seen.append(options))
    all_sms = deep_gemm.get_num_sms()
    for sms, pdl in ((20, False), (all_sms, True), (0, True)):
        deep_gemm.set_num_sms(sms)
        deep_gemm.set_pdl(pdl)
        assert (deep_gemm.get_num_sms(), deep_gemm.get_pdl()) == (sms or all_sms, pdl)
        deep_gemm.fp8_gemm_nt(*operands(), torch.empty(6, 130))
    assert [(o.sm_limit, o.pdl) for o in seen] == [(20, False), (None, True), (None, True)]


@pytest.mark.parametrize(("shape", "strides"), [((6, 3), (1, 8)), ((2, 5, 3), (24, 1, 8))])
def test_row_scales_become_column_major_once(shape, strides):
    scale = torch.rand(shape)
    aligned = deep_gemm.transform_sf_into_required_layout(
        sf=scale,
        mn=shape[-2],
        k=300,
        recipe=(1, 128, 128),
        num_groups=shape[0] if len(shape) == 3 else None,
        is_sfa=True,
    )
    assert aligned.stride() == strides and torch.equal(aligned, scale)
    assert deep_gemm.get_mn_major_tma_aligned_tensor(aligned) is aligned
    assert [deep_gemm.get_tma_aligned_size(5, size) for size in (1, 2, 4)] == [16, 8, 8]


@pytest.mark.parametrize("recipe", [(1, 128, 128), (128, 128)])
def test_block_scales_stay_as_they_are(recipe):
    scale = torch.rand(4, 5, 2)
    assert deep_gemm.transform_sf_into_required_layout(scale, 576, 256, recipe, 4, False) is scale


def masked(a, b, d, **keywords):
    a, b = ([t[None] for t in operand] for operand in (a, b))
    counts = torch.ones(1, dtype=torch.int32)
    deep_gemm.fp8_m_grouped_gemm_nt_masked(a, b, d[None], counts, 1, **keywords)


gemm = deep_gemm.fp8_fp4_gemm_nt
REFUSED = {
    "scale blocks of": lambda a, b, d: gemm(a, b, d, recipe_a=(1, 32), recipe_b=(1, 32)),
    "b's scale has shape": lambda a, b, d: gemm(a, b, d, recipe=(1, 1, 128)),
    "pass either": lambda a, b, d: gemm(a, b, d, recipe_a=(1, 128)),
    "torch.int8": lambda a, b, d: gemm(a, (b.data.view(torch.int8), b.scale), d),
    "torch.int32": lambda a, b, d: gemm((a.data, a.scale.int()), b, d, c=torch.ones_like(d)),
    "c has shape": lambda a, b, d: gemm(a, b, d, c=d[0]),
    "d must be": lambda a, b, d: gemm(a, b, None),
    "exactly one": lambda a, b, d: deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d),
    "overlap": lambda a, b, d: masked(a, b, d, enable_overlap=True, max_block_n=256, signal=d),
    "gran_k is 32": lambda a, b, d: deep_gemm.per_token_cast_to_fp8(d, True, gran_k=32),
    "Blackwell": lambda a, b, d: deep_gemm.per_token_cast_to_fp8(d, True, use_packed_ue8m0=True),
    "multiple of 16": lambda a, b, d: deep_gemm.set_mk_alignment_for_contiguous_layout(24),
    "num_sms is -1": lambda a, b, d: deep_gemm.set_num_sms(-1),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_honoured_raises_and_leaves_d_alone(message):
    d = torch.zeros(6, 130)
    with pytest.raises(octile.OctileError, match=message):
        REFUSED[message](*operands(), d)
    assert not d.any()


def test_install_answers_the_engines_imports():
    deep_gemm.install()
    assert importlib.util.find_spec("deep_gemm") is not None
    assert importlib.import_module("deep_gemm") is deep_gemm
    from deep_gemm.utils.layout import set_mk_alignment_for_contiguous_layout

    set_mk_alignment_for_contiguous_layout(64)
    assert deep_gemm.get_mk_alignment_for_contiguous_layout() == 64


def test_install_warns_when_it_comes_too_late():
    sys.modules["deep_gemm"] = types.SimpleNamespace(fp8_gemm_nt=print)
    with pytest.warns(UserWarning, match="imported before"):
        deep_gemm.install()


def test_a_two_line_module_switches_every_process(tmp_path):
    (tmp_path / "deep_gemm.py").write_text("import octile\noctile.deep_gemm.install()\n")
    script = "from deep_gemm.utils.math import per_token_cast_to_fp8 as f; print(f.__module__)"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.startswith("octile.deep_gemm")


def test_errors_use_deep_gemms_names():
    a = octile.quantize(torch.ones(2, 8, 128))
    b, d = octile.quantize(torch.ones(2, 8, 128), (128, 128)), torch.ones(2, 8, 8)
    counts = torch.ones(2, dtype=torch.int32)
    with pytest.raises(octile.ArgumentError, match=r"^d has shape"):
        deep_gemm.m_grouped_fp8_gemm_nt_masked(a, b, d[:1], counts, 4)
    with pytest.raises(octile.ArgumentTypeError, match=r"^masked_m is torch\.int16"):
        deep_gemm.m_grouped_fp8_gemm_nt_masked(a, b, d, counts.short(), 4)


def test_rounding_helpers():
    assert [deep_gemm.ceil_div(n, 128) for n in (0, 128, 129)] == [0, 1, 2]
    assert [deep_gemm.utils.align(n, 128) for n in (0, 128, 129)] == [0, 128, 256]


@pytest.mark.parametrize("mode", ["VLLM_BATCH_INVARIANT", "SGLANG_ENABLE_DETERMINISTIC_INFERENCE"])
def test_an_engines_invariant_mode_reaches_the_gemm(mode, monkeypatch):
    seen = []
    monkeypatch.setattr(octile, "gemm", lambda *_, options, **__: seen.append(options))
    for value in ("0", "1", "False", "True"):
        monkeypatch.setenv(mode, value)
        deep_gemm.fp8_gemm_nt(*operands(), torch.empty(6, 130))
    assert [options.batch_invariant for options in seen] == [False, True, False, True]


@pytest.mark.parametrize(
    ("default", "given", "end"), [(True, None, 128), (False, None, 3), (False, True, 128)]
)
def test_install_sets_whether_padding_is_multiplied(default, given, end, monkeypatch):
    seen, ends = [], torch.tensor([3], dtype=torch.int32)
    monkeypatch.setattr(octile, "grouped_gemm", lambda a, b, groups, **_: seen.append(groups.ends))
    monkeypatch.setattr(deep_gemm._settings, "zero_padding", True)  # restored after the test
    deep_gemm.install(ensure_zero_padding=default)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
        *operands(), torch.empty(6, 130), ends, use_psum_layout=True, ensure_zero_padding=given
    )
    assert seen[0].tolist() == [end] and (seen[0] is ends) == (end == 3)


def test_install_turns_sglangs_warm_up_off():
    deep_gemm.install()
    assert os.environ["SGLANG_JIT_DEEPGEMM_PRECOMPILE"] == "0"


def test_names_that_octile_lacks_go_to_the_real_package(tmp_path):
    files = {
        "switch/deep_gemm.py": "import octile\noctile.deep_gemm.install()",
        "site/deep_gemm/__init__.py": "from deep_gemm.core import *\nfrom . import utils",
        "site/deep_gemm/core.py": "fp8_gemm_nt = None\nseen = []\nset_num_sms = seen.append",
        "site/deep_gemm/utils/__init__.py": "from . import math",
        "site/deep_gemm/utils/math.py": "ceil_to_ue8m0 = 'theirs'",
        "site/deep_gemm/testing.py": "from . import seen",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    script = """if True:
        import deep_gemm
        deep_gemm.set_num_sms(20)
        from deep_gemm.testing import seen
        from deep_gemm.utils.math import ceil_div, ceil_to_ue8m0
        deep_gemm.set_num_sms(30)
        import deep_gemm as again
        print(seen, ceil_to_ue8m0, ceil_div.__module__, again.fp8_gemm_nt.__module__)
        print(hasattr(deep_gemm, "nothing"))
    """
    folders = [str(tmp_path / "switch"), str(tmp_path / "site"), *sys.path]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(folders)}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert (
        output.startswith("[20, 30] theirs octile.") and " octile.deep_gemm._gemms\nFalse" in output
    )


def test_without_the_real_package_a_missing_name_says_so():
    if deep_gemm._original.find():
        pytest.skip("DeepGEMM is installed")
    with pytest.raises(AttributeError, match="no attribute 'bf16_gemm_nn', and DeepGEMM"):
        deep_gemm.bf16_gemm_nn  # noqa: B018


@pytest.mark.filterwarnings("error:Dynamo detected")
def test_a_compiled_call_with_a_recipe_gives_no_warning():
    a, b = octile.quantize(torch.ones(4, 128)), octile.quantize(torch.ones(16, 128), (128, 128))
    d = torch.empty(4, 16, dtype=torch.bfloat16)
    torch.compiler.reset()
    compiled = torch.compile(octile.deep_gemm.fp8_gemm_nt, backend="eager", fullgraph=True)
    compiled(a, b, d, recipe=(1, 128, 128))
    assert d.eq(128).all()
