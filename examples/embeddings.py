"""Converts a pretrained sentence encoder to FP8, and compares its embeddings before and after.

    python examples/embeddings.py [--model NAME_OR_FOLDER] [--device cpu]

Needs transformers. The default model is a download of 90 MB.
"""

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import octile

LEAST_MEAN_COSINE = 0.995
SENTENCES = Path(__file__).with_name("sentences.txt")


@torch.inference_mode()
def embed(model: torch.nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
    """Each sentence's mean token, at unit length."""
    tokens = model(**batch).last_hidden_state.float() * batch["attention_mask"][..., None]
    return torch.nn.functional.normalize(tokens.sum(dim=1), dim=-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModel.from_pretrained(args.model).to(args.device, torch.float16).eval()
    except OSError as error:
        sys.exit(f"error: cannot load {args.model}; without a network, pass a folder: {error}")
    sentences = SENTENCES.read_text(encoding="utf-8").splitlines()
    batch = tokenizer(sentences, padding=True, return_tensors="pt").to(args.device)

    before = embed(model, batch)
    octile.nn.convert(model)
    cosines = (before * embed(model, batch)).sum(dim=-1)

    layers = sum(isinstance(module, octile.nn.Linear) for module in model.modules())
    print(f"{layers} layers in FP8, {len(sentences)} sentences, on {args.device}")
    print(f"cosine to the float16 model: mean {cosines.mean():.5f}, least {cosines.min():.5f}")
    if not cosines.mean() >= LEAST_MEAN_COSINE:
        sys.exit(f"error: the mean is below {LEAST_MEAN_COSINE}")


if __name__ == "__main__":
    main()
