"""From a GEMM's arguments to its launch: call, memory, args, launch, in that order."""
