"""The operations, each in a folder or a file of its own.

In a folder, `api` has the public calls and their operators, `launch` runs the kernel, and
`reference` is plain PyTorch for the CPU. Under `torch.compile` and `torch.export` a call becomes
one `torch.ops.octile` operator, whose kernel makes the same call with real tensors. Dispatch thus
happens at run time, and no graph depends on a size.
"""

# A saved graph may name any operator, so all are defined together.
import octile.ops.cast.api
import octile.ops.gemm.api
import octile.ops.mlp.api
import octile.ops.moe.api
import octile.ops.pack
import octile.ops.route.api
import octile.ops.router.api  # noqa: F401
