"""Serves a quantized checkpoint in vLLM without Octile and with it, and prints both perplexities.

    python examples/vllm_perplexity.py MODEL [--tokens 16384]

The text is Python's built-in help topics. It fails if Octile's perplexity is over 1% higher.
"""

import argparse
import math
import multiprocessing
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

from transformers import AutoTokenizer

WINDOW = 512
MOST_RISE = 0.01


def perplexity(model: str, windows: list[list[int]], switch: str) -> float:
    os.environ["OCTILE_VLLM"] = switch  # vLLM loads its plugins once in a process
    from vllm import LLM, SamplingParams

    engine = LLM(
        model,
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=WINDOW + 1,
        max_num_batched_tokens=4 * WINDOW,
        kv_cache_memory_bytes=2**30,
        gpu_memory_utilization=0.02,  # only a check at the start, since the cache's size is given
    )
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    results = engine.generate([{"prompt_token_ids": each} for each in windows], sampling)
    losses = [
        -step[token].logprob
        for window, result in zip(windows, results, strict=True)
        for token, step in zip(window[1:], result.prompt_logprobs[1:], strict=True)
    ]
    return math.exp(statistics.fmean(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder, or a name on the hub")
    parser.add_argument("--tokens", type=int, default=16384, help=f"at least {WINDOW}")
    args = parser.parse_args()
    if args.tokens < WINDOW:
        parser.error(f"--tokens must be at least {WINDOW}")
    text = "".join(topics.values())[: 8 * args.tokens]
    tokens = AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids[: args.tokens]
    windows = [tokens[end - WINDOW : end] for end in range(WINDOW, len(tokens) + 1, WINDOW)]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        stock, ours = pool.map(perplexity, [args.model] * 2, [windows] * 2, "01")
    print(f"perplexity on {len(windows) * WINDOW} tokens: {stock:.3f} stock, {ours:.3f} on Octile")
    if not ours <= stock * (1 + MOST_RISE):
        sys.exit(f"error: Octile's perplexity is more than {MOST_RISE:.0%} higher")


if __name__ == "__main__":
    main()
