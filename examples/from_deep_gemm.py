"""Code written for DeepGEMM, running on Octile after one added line.

python examples/from_deep_gemm.py [--device cpu]
"""

import argparse
import sys

import torch
from torch import Tensor

import octile

MOST_ERROR = 0.045  # both operands are rounded to e4m3, by 2.6% each


def existing_code(x: Tensor, weight: Tensor) -> Tensor:
    import deep_gemm

    data, scale = deep_gemm.per_token_cast_to_fp8(x, use_ue8m0=False)
    a = (data, deep_gemm.get_mn_major_tma_aligned_tensor(scale))
    b = deep_gemm.per_block_cast_to_fp8(weight, use_ue8m0=False)
    d = x.new_empty(x.shape[0], weight.shape[0])
    deep_gemm.fp8_gemm_nt(a, b, d, disable_ue8m0_cast=True)
    return d


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device

    octile.deep_gemm.install()

    x, weight = (torch.randn(rows, 1024, dtype=torch.bfloat16, device=device) for rows in (77, 576))
    expected = x.float() @ weight.float().T
    error = float((existing_code(x, weight) - expected).norm() / expected.norm())
    print(f"deep_gemm is {sys.modules['deep_gemm'].__name__}; relative error {error:.4f}")
    if not error < MOST_ERROR:
        sys.exit(f"error: that is more than {MOST_ERROR}")


if __name__ == "__main__":
    main()
