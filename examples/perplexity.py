"""Loads a pretrained language model onto Octile, and compares its perplexity with the original's.

    python examples/perplexity.py [--model NAME] [--format block] [--tokens 4096] [--device cpu]

The text is Python's built-in help topics. The first run downloads the model, of 270 MB.
"""

import argparse
import math
import sys
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import octile

WINDOW = 256
MOST_RISE = 0.05  # for the 8-bit formats


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    losses = [float(model(each, labels=each).loss) for each in windows.split(1)]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", default="block", help="as in octile.nn.convert")
    parser.add_argument("--tokens", type=int, default=4096, help=f"at least {WINDOW}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.tokens < WINDOW:
        parser.error(f"--tokens must be at least {WINDOW}")

    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        original = AutoModelForCausalLM.from_pretrained(args.model, device_map=args.device)
    except OSError as error:
        sys.exit(f"error: cannot load {args.model}: {error}")
    converted = octile.hf.from_pretrained(args.model, format=args.format, device_map=args.device)

    text = "".join(topics.values())[: 8 * args.tokens]
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0, : args.tokens]
    windows = tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW).to(args.device)
    before, after = perplexity(original, windows), perplexity(converted, windows)
    print(f"perplexity on {windows.numel()} tokens: {before:.3f} originally, {after:.3f} on Octile")
    if args.format != "mxfp4" and not after <= before * (1 + MOST_RISE):
        sys.exit(f"error: it rose by more than {MOST_RISE:.0%}")


if __name__ == "__main__":
    main()
