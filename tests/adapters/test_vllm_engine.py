"""Real vLLM engines on the GPU, each in its own process.

The selected tests' engines run side by side, and tests share them, so run this file without `-n`.
"""

import importlib.util

import pytest
from support.engines import INVARIANT, ON, UNCAST, Engine, ours
from support.tensors import assert_same_bits

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed"),
]
FUSED = {"norm_linear", "norm_experts"}
ALL_FUSED = FUSED | {"norm_mlp"}


def engines_of(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return [each for each in parameters if isinstance(each, Engine)]


@pytest.fixture(scope="module", autouse=True)
def start_ahead(request):
    """Those that compile the most start first. An xdist worker can't know which tests it gets."""
    items = [] if hasattr(request.config, "workerinput") else request.session.items
    engines = [engine for item in items for engine in engines_of(item)]
    for engine in sorted(engines, key=cost, reverse=True):
        engine.start()


def cost(engine):
    return engine.checkpoint.startswith("deepseek"), not engine.environment, engine.mode != "eager"


def case(name, engine, operators=(), control=None, factor=1.1):
    """The means of 2,000 and of 1,000 random errors themselves vary by a few percent."""
    return pytest.param(engine, Engine(control or engine.checkpoint), factor, {*operators}, id=name)


@pytest.mark.parametrize(
    ("engine", "stock", "factor", "operators"),
    [
        case("block-eager", ours("block", "eager")),
        case("block-graphs", ours("block", "graphs")),
        case("block-compiled", ours("block", "compiled"), FUSED),
        case("block-invariant", ours("block", "eager", INVARIANT)),
        case("awq", ours("awq", "compiled"), ALL_FUSED),
        case("gptq", ours("gptq", "eager")),
        case("int4", ours("int4", "graphs")),
        case("nvfp4", ours("nvfp4", "compiled"), ALL_FUSED),
        case("fp8", ours("fp8", "compiled"), FUSED),
        case("deepseek_v3", ours("deepseek_v3", "compiled"), ALL_FUSED),
        case("gpt_oss", ours("gpt_oss", "compiled", UNCAST), {"norm_experts"}),
        case("nemotron_h", ours("nemotron_h", "compiled"), FUSED),
        # The control is another checkpoint, whose inputs stock vLLM casts as Octile does these.
        case("mx", ours("mx", "compiled"), FUSED, "fp8"),
        case("4-bit-invariant", ours("two_4_bit", "eager", INVARIANT), (), "gptq", 1.5),
        case("per_row", ours("per_row", "eager"), (), "block", 2),
        case("gpt_oss-cast", ours("gpt_oss", "graphs"), (), "block", 2),
    ],
)
def test_octile_is_as_close_to_transformers_as_stock_vllm(engine, stock, factor, operators):
    result, found, expected = engine.result(), engine.distances(), stock.distances()
    print("{}: prefill {:.4f}, decode {:.4f}".format(engine, *found), sorted(result.operators))
    print("{}: prefill {:.4f}, decode {:.4f}".format(stock, *expected))
    (line,) = result.log
    assert line.startswith("Octile runs") and line.endswith("% is not quantized")
    assert "because" not in line and "OctileExperts" in result.kernels
    assert stock.result().log == [] and not any("Octile" in k for k in stock.result().kernels)
    assert operators <= result.operators
    assert all(a < factor * b for a, b in zip(found, expected, strict=True))
    if "VLLM_BATCH_INVARIANT" in dict(engine.environment):
        assert_same_bits(result.alone, result.values[:1])


@pytest.mark.parametrize(
    "engine",
    [ours(name, "graphs", job="after_changes") for name in ("block", "gpt_oss", "packed")],
    ids=lambda engine: engine.checkpoint,
)
def test_results_follow_the_weights_through_sleep_and_reloads(engine):
    after = engine.result()
    assert (after["other"] - after["start"]).abs().mean() > 0.05
    assert_same_bits(after["sleep"], after["start"])
    assert_same_bits(after["back"], after["start"])
    if engine.checkpoint == "block":
        assert_same_bits(after["loaded"], after["other"])


@pytest.mark.parametrize(
    ("engine", "stock"), [[ours("gpt_oss_20b", "graphs", each, "peak_memory") for each in (ON, {})]]
)
def test_a_small_gpt_oss_takes_no_more_memory_than_on_stock_vllm(engine, stock):
    found, expected = engine.result(), stock.result()
    print(f"gpt-oss: {found.peak / 2**20:.0f} MiB at the peak, stock {expected.peak / 2**20:.0f}")
    assert "because" not in found.log[0] and expected.log == []
    assert found.peak <= 1.02 * expected.peak


V4_ENVIRONMENTS = ON, {}, {"VLLM_USE_DEEP_GEMM_E8M0": "0"}


@pytest.mark.parametrize(
    ("engine", "stock", "control"),
    [[ours("deepseek_v4", "eager", each, "deepseek_v4") for each in V4_ENVIRONMENTS]],
)
def test_deepseek_v4_gives_the_results_of_stock_vllm(engine, stock, control):
    """Stock vLLM with other scales in its casts shows how far rounding alone moves the results."""
    result = engine.result()
    assert result.kernels == ["OctileExperts", "OctileFp8Kernel"]
    assert "the model multiplies their weights itself" in result.log[0]
    assert result.values.isfinite().all()
    expected = stock.result().values[:, :63]  # of the prompts, which all engines share
    distance, rounding = (
        float((each.result().values[:, :63] - expected).abs().mean()) for each in (engine, control)
    )
    spread = float(expected.std())
    print(f"DeepSeek-V4: {distance:.4f} from stock, control {rounding:.4f}, spread {spread:.4f}")
    assert distance < 1.5 * rounding
    assert distance < 0.2 * spread  # unrelated results are 1.1 times the spread apart
