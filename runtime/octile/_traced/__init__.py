"""What the public functions do under `torch.compile` and `torch.export`.

A traced call becomes one `torch.ops.octile` operator, whose kernel makes the same call with real
tensors. Dispatch thus happens at run time, and no graph depends on a size.
"""

# A saved graph may name any operator, so all are defined together.
from octile._traced import casts as casts
from octile._traced import gemms as gemms
from octile._traced import moe as moe
from octile._traced import packing as packing
from octile._traced import routing as routing
