"""Launches a planned GEMM on new addresses."""

from collections.abc import Callable

import torch
from torch import Tensor

from octile._native import abi
from octile._native import launch as _launch

# Takes `out`, then the addresses of a, its scale, b, its scale, out, and the bias or the groups.
Start = Callable[[Tensor, int, int, int, int, int, int], None]
_POINTERS = ("a.data", "a.scale", "b.data", "b.scale", "out.data")


def starter(args: abi.GemmArgs, device: int) -> Start:
    """A closure, since reading attributes and splicing tuples would slow every call."""
    vector_field = "bias" if args.layout == abi.Layout.DENSE else "groups"
    template = abi.Template(args, (*_POINTERS, vector_field, "workspace", "stream"))
    g0, g1, g2, g3, g4, g5, g6, g7, g8 = template.gaps
    function, workspace_bytes = abi.library().octile_gemm, args.workspace_bytes

    def start(
        owner: Tensor, a: int, a_scale: int, b: int, b_scale: int, out: int, vector: int
    ) -> None:
        workspace = 0
        if workspace_bytes:
            # The allocator reuses this only in stream order, and a captured graph keeps its own.
            memory = owner.new_empty(workspace_bytes, dtype=torch.uint8)
            workspace = memory.data_ptr()
        stream = _launch.current_stream(device)
        # fmt: off
        packed = template.pack(
            g0, a, g1, a_scale, g2, b, g3, b_scale, g4, out, g5, vector, g6, workspace, g7, stream,
            g8,
        )
        # fmt: on
        _launch.call(device, function, packed)

    return start
