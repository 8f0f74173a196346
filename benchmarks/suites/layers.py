"""Linear and expert layers with their casts, timed as in a model."""

from benchmarks.contenders import (
    deepgemm_experts,
    humming,
    ours,
    pytorch,
    vllm_experts,
    vllm_four_bit,
)
from benchmarks.contest import Entry, Settings
from benchmarks.suites.table import LayerTable
from benchmarks.workloads.layers import FOUR_BIT_FORMATS, ExpertsCase, LinearCase, Model

_QWEN3_30B = Model(128, 2048, 768, 8)
_DEEPSEEK_V3_SLICED = Model(256, 7168, 256, 8)  # an eighth of each expert
_DEEPSEEK_V3_WHOLE = Model(32, 7168, 2048, 8)  # an eighth of the experts
_DEEPSEEK_V4_FLASH = Model(256, 4096, 256, 6)  # an eighth of each expert
_KIMI_K2 = Model(384, 7168, 256, 8)  # an eighth of each expert
_GPT_OSS_20B = Model(32, 2880, 2880, 4, gpt_oss=True)
_OTHERS = (
    Model(8, 4096, 14336, 2),  # Mixtral-8x7B
    Model(64, 2048, 1408, 6),  # DeepSeek-V2-Lite
    Model(512, 2048, 512, 10),  # Qwen3-Next
    Model(160, 5120, 384, 8),  # a quarter of each of GLM-4.5's experts
)
_TOKENS = (1, 16, 128, 1024, 4096)
# Some peers take INT4 only in groups of 128, and only in linears.
_FOUR_BIT_LINEARS = (("mxfp4", 32), ("int4", 32), ("int4", 128), ("nvfp4", 16))

_CASES: dict[str, list[LinearCase | ExpertsCase]] = {
    "moe-layer": [
        *(ExpertsCase(_QWEN3_30B, tokens) for tokens in _TOKENS),
        *(ExpertsCase(_DEEPSEEK_V3_SLICED, tokens) for tokens in (1, 16, 128, 4096)),
        *(ExpertsCase(_DEEPSEEK_V3_WHOLE, tokens) for tokens in (16, 1024)),
    ],
    "moe-layer-others": [
        *(ExpertsCase(model, tokens) for model in _OTHERS for tokens in _TOKENS),
        *(ExpertsCase(_QWEN3_30B, tokens, skewed=True) for tokens in _TOKENS[1:]),
        *(ExpertsCase(_DEEPSEEK_V3_SLICED, tokens, skewed=True) for tokens in (128, 4096)),
    ],
    "four-bit": [
        *(
            LinearCase(format, tokens, n, k, group=group)
            for format, group in _FOUR_BIT_LINEARS
            for n, k in ((7168, 5120), (24576, 4096))
            for tokens in (1, 16, 64, 128, 4096)
        ),
        *(
            ExpertsCase(model, tokens, format=format)
            for format in FOUR_BIT_FORMATS
            for model in (_KIMI_K2, _DEEPSEEK_V4_FLASH, _GPT_OSS_20B)
            for tokens in (1, 16, 128, 4096)
        ),
    ],
    "four-bit-others": [
        *(
            LinearCase(format, tokens, n, k)
            for format in FOUR_BIT_FORMATS
            for n, k in ((4096, 14336), (5120, 2048))  # Llama-3-8B's down, Qwen3-30B-A3B's qkv
            for tokens in (8, 128, 4096)
        ),
        *(
            ExpertsCase(_QWEN3_30B, tokens, skewed, format)
            for format in FOUR_BIT_FORMATS
            for tokens, skewed in ((1, False), (16, False), (128, True), (4096, True))
        ),
    ],
    "mx": [
        *(
            LinearCase(format, tokens, n, k)
            for format in ("mxfp8", "per_row")
            for n, k in ((4096, 7168), (7168, 2048))
            for tokens in (8, 128, 4096)
        ),
        LinearCase("mxfp8", 4096, 4096, 7168, both_sides=True),
    ],
}


def entries(case: LinearCase | ExpertsCase, settings: Settings) -> list[Entry]:
    if isinstance(case, LinearCase):
        found = [ours.LINEAR, *pytorch.linear_entries(case)]
        if case.format in FOUR_BIT_FORMATS:
            found += [ours.CAST_LINEAR, *vllm_four_bit.linear_entries(case)]
        elif case.format == "per_row":
            found.append(ours.LINEAR_IN_BLOCKS)
        return found if case.both_sides else found + humming.linear_entries(case)
    if case.format in FOUR_BIT_FORMATS:
        peers = humming.expert_entries(case) + vllm_four_bit.expert_entries(case)
        return [ours.EXPERTS, ours.CAST_EXPERTS, *peers]
    peers = vllm_experts.entries() + humming.expert_entries(case) + deepgemm_experts.entries(case)
    return [ours.EXPERTS, *peers]


TABLES = {name: LayerTable(cases, entries) for name, cases in _CASES.items()}
