"""Wrote packed-mxfp4.pt, with the release at commit 6214f54: python record.py RELEASE OUT"""

import sys
from pathlib import Path

import torch

import octile

release, out = map(Path, sys.argv[1:])
assert Path(octile.__file__).is_relative_to(release.resolve()), "this imported another Octile"
torch.manual_seed(0)
linear = torch.nn.Linear(352, 12)
linear.weight.data[3, :32] = 0  # so that packing leaves a residue
gate_up, down = torch.randn(2, 64, 128) / 11, torch.randn(2, 128, 32) / 6
layers = torch.nn.ModuleList(
    [
        octile.nn.Linear.from_linear(linear, format="mxfp4"),
        octile.nn.Experts.from_weights(gate_up, down, format="mxfp4"),
    ]
)
packed = [tensor.view(torch.uint8).clone() for tensor in layers[0].quantized_weight()]
assert packed[1].dim() == 3
state = {name: tensor.clone() for name, tensor in layers.state_dict().items()}
x = torch.randn(4, 352)
torch.save([layers, state, packed, x, layers[0](x)], out / "packed-mxfp4.pt")
