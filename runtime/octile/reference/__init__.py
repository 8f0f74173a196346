"""Every operation in plain PyTorch, with the kernels' checks and results. CPU tensors run these."""
