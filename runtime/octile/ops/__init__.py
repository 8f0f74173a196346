"""The operations, each in a folder or a file of its own.

In a folder, `api` is the public call, `launch` runs the kernel, `reference` is plain PyTorch for
the CPU, and `operators` serves `torch.compile` and `torch.export`. A traced call becomes one
`torch.ops.octile` operator, whose kernel makes the same call with real tensors. Dispatch thus
happens at run time, and no graph depends on a size.
"""

# A saved graph may name any operator, so all are defined together.
import octile.ops.cast.operators
import octile.ops.gemm.operators
import octile.ops.moe.operators
import octile.ops.pack
import octile.ops.route.operators  # noqa: F401
