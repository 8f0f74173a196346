"""What the public functions do under `torch.compile` and `torch.export`.

A traced call becomes one `torch.ops.octile` operator, whose kernel calls the public function again
with real tensors. Checks and dispatch thus happen at run time, and no graph depends on a size.
"""

from octile._traced.registry import is_tracing as is_tracing
