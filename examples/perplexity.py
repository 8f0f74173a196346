"""Loads a pretrained language model onto Octile, and compares its perplexity with plain PyTorch's.

    python examples/perplexity.py [--model NAME] [--format block ...] [--tokens 4096] [--device cpu]

Each format is compared with its own weights, dequantized, which shows what the kernels add to the
rounding of the weights. The text is Python's built-in help topics. The first run downloads the
model, of 270 MB.
"""

import argparse
import math
import sys
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import octile

FOUR_BITS = ("mxfp4", "int4", "nvfp4")
MOST_RISE = 0.05  # over the original, for the 8-bit formats
MOST_CHANGE = {None: 0.01, True: 0.02}  # from the dequantized weights, by `cast_input`, for 4 bits


@torch.no_grad()
def perplexity(model: Any, batches: tuple[Tensor, ...], decodes: bool) -> float:
    losses = []
    for windows in batches:
        cache: dict[str, Any] = {}
        step = 1 if decodes else windows.shape[1]
        inputs, targets = (each.split(step, 1) for each in (windows[:, :-1], windows[:, 1:]))
        for tokens, following in zip(inputs, targets, strict=True):
            output = model(tokens, use_cache=decodes, **cache)
            cache = {"past_key_values": output.past_key_values} if decodes else {}
            for logits, own in zip(output.logits, following, strict=True):
                losses.append(
                    torch.nn.functional.cross_entropy(logits.float(), own, reduction="none")
                )
    return math.exp(torch.cat(losses).mean())


def compare(args: Any, format: str | None, batches: tuple[Tensor, ...]) -> tuple[float, bool]:
    """Prints a format's perplexities. Returns the default one, and whether all are close enough."""
    model = octile.hf.from_pretrained(args.model, format=format, device_map=args.device)
    layers = [m for m in model.modules() if isinstance(m, (octile.nn.Linear, octile.nn.Experts))]
    weight: Any = next(p for p in model.parameters() if isinstance(p, octile.nn.QuantizedWeight))
    name, results = weight.quantized().name, {}
    for cast_input in MOST_CHANGE if name in FOUR_BITS else [None]:
        for layer in layers:
            layer.options = octile.Options(kernel=cast_input and args.kernel, cast_input=cast_input)
        results[cast_input] = perplexity(model, batches, args.decode)
    plain = perplexity(model.requires_grad_(), batches, args.decode)  # that dequantizes the layers
    changes = {cast_input: result / plain - 1 for cast_input, result in results.items()}
    words = {None: "on Octile", True: "with cast_input=True"}
    parts = [f"{results[key]:.3f} {words[key]} ({change:+.2%})" for key, change in changes.items()]
    print(f"{name}: {plain:.3f} dequantized, {', '.join(parts)}")
    is_close = all(abs(change) <= MOST_CHANGE[key] for key, change in changes.items())
    return results[None], is_close or name not in FOUR_BITS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--format", nargs="+", help="as in octile.nn.convert; by default the checkpoint's, or block"
    )
    parser.add_argument("--tokens", type=int, default=4096, help="at least a window")
    parser.add_argument("--window", type=int, default=256, help="the tokens of one sequence")
    parser.add_argument("--batch", type=int, default=16, help="the windows of one call")
    parser.add_argument("--decode", action="store_true", help="feed each window token by token")
    parser.add_argument(
        "--kernel", help="an FP8 instance to force under cast_input, where small layers stay uncast"
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if not 1 < args.window <= args.tokens or args.batch < 1:
        parser.error("--window must be from 2 to --tokens, and --batch at least 1")

    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        is_quantized = hasattr(AutoConfig.from_pretrained(args.model), "quantization_config")
    except OSError as error:
        sys.exit(f"error: cannot load {args.model}: {error}")
    text = "".join(topics.values())[: 8 * args.tokens]
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0, : args.tokens]
    windows = tokens[: len(tokens) // args.window * args.window].view(-1, args.window)
    batches, original = windows.to(args.device).split(args.batch), math.inf
    print(f"perplexity on {windows.numel()} tokens")
    if not is_quantized:
        model = AutoModelForCausalLM.from_pretrained(args.model, device_map=args.device)
        original = perplexity(model, batches, args.decode)
        print(f"original: {original:.3f}")
        del model

    faults = []
    for format in args.format or [None]:
        result, is_close = compare(args, format, batches)
        if not is_close:
            faults.append(f"{format or 'the checkpoint'} is too far from its dequantized weights")
        if format not in FOUR_BITS and not result <= original * (1 + MOST_RISE):
            faults.append(f"{format or 'block'} rose by more than {MOST_RISE:.0%}")
    if faults:
        sys.exit(f"error: {'; '.join(faults)}")


if __name__ == "__main__":
    main()
