"""From a GEMM's arguments to its launch: operands, call, memory, args, launch, in that order."""
