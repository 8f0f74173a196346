"""Multiplies a real linear layer's weights and activations in FP8, and compares with bfloat16.

    python examples/linear_layer.py                            # downloads SmolLM2-135M-Instruct
    python examples/linear_layer.py --save layer.safetensors   # keeps the two tensors
    python examples/linear_layer.py --load layer.safetensors   # needs no network

It needs safetensors, and transformers unless it loads a file. Without a GPU it runs the reference.
"""

import argparse
import sys
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

import octile
from octile import timing

TEXT = (
    "A matrix product is the sum of many small products, and most of a language model's time goes "
    "into it. Storing each number in eight bits halves the memory that must be read, and doubles "
    "the rate of the tensor cores. Eight bits cover a narrow range, though, and a few large values "
    "would push all the others towards zero. So each block of 128 values gets a scale of its own, "
    "and one outlier costs only its neighbours their precision."
)


def capture(model_name: str, layer_name: str) -> tuple[Tensor, Tensor]:
    """The layer's inputs `[tokens, K]` as the model reads TEXT, and its weight `[N, K]`."""
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(model_name, dtype=torch.float32)
    layers = {name: m for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    if layer_name not in layers:
        raise ValueError(f"{layer_name!r} is no linear layer; some are {', '.join([*layers][:7])}")
    inputs: list[Tensor] = []
    layers[layer_name].register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    with torch.no_grad():
        model(**AutoTokenizer.from_pretrained(model_name)(TEXT, return_tensors="pt"))
    return inputs[0].flatten(0, -2), layers[layer_name].weight.detach()


def load(path: Path) -> tuple[Tensor, Tensor]:
    tensors = safetensors.torch.load_file(path)
    if any(name not in tensors or tensors[name].dim() != 2 for name in ("activations", "weight")):
        raise ValueError(f"{path} must hold 'activations' [M, K] and 'weight' [N, K]; see --save")
    return tensors["activations"], tensors["weight"]


def relative_error(result: Tensor, expected: Tensor) -> float:
    return float((result.double() - expected.double()).norm() / expected.double().norm())


def microseconds(a: octile.Scaled, b: octile.Scaled) -> float:
    """The time of one product, with the weights cold as they are in a model."""
    sets = timing.streamed_set_count(b.data.nbytes)
    weights = timing.copies(b.data, sets)
    return timing.measure(lambda i: octile.gemm(a, (weights[i], b.scale)), sets)


def compare(activations: Tensor, weight: Tensor) -> None:
    a = octile.quantize(activations, (1, 128))
    b = octile.quantize(weight, (128, 128))
    result = octile.gemm(a, b)

    (m, k), n = activations.shape, len(weight)
    print(f"Problem: M = {m}, N = {n}, K = {k}")
    if result.is_cuda:
        print(f"Instance: {octile.explain(m, n, k).kernel}")
        print(f"Time: {microseconds(a, b):.2f} us")
    else:
        print("Instance: none; CPU tensors run the reference")
    print(f"Error against bfloat16: {relative_error(result, activations @ weight.T):.2%}")
    a_values, b_values = (octile.dequantize(q, torch.float32).double() for q in (a, b))
    print(f"Error apart from quantization: {relative_error(result, a_values @ b_values.T):.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--layer", default="layers.15.mlp.up_proj", help="a linear layer of the base model")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=("cuda", "cpu"))
    add = parser.add_mutually_exclusive_group().add_argument
    add("--save", type=Path, metavar="FILE", help="also write the tensors to a new file")
    add("--load", type=Path, metavar="FILE", help="read the tensors instead of running a model")
    options = parser.parse_args()
    if options.save and options.save.exists():
        parser.error(f"{options.save} exists; choose another name")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device")
    try:
        tensors = load(options.load) if options.load else capture(options.model, options.layer)
        activations, weight = (tensor.bfloat16().contiguous() for tensor in tensors)
        if options.save:
            named = {"activations": activations, "weight": weight}
            safetensors.torch.save_file(named, options.save, metadata={"octile_format": "1"})
        compare(activations.to(options.device), weight.to(options.device))
    except (OSError, ValueError, safetensors.SafetensorError, octile.OctileError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
