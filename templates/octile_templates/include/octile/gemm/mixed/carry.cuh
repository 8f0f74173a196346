// WGMMA adds e4m3 products with only 14 bits, and cuts each off towards zero. Over 4,096 columns,
// products of one sign would lose a tenth of their sum. So the sums start again from zero every
// kRunChunks chunks, and those of the earlier runs are carried here.
//
// They are pairs of bfloat16, which is finer than e4m3's rounding. The first kCarryRegisters pairs
// stay in registers, and the others in shared memory.
#pragma once

#include "octile/formats/halves.cuh"
#include "octile/gemm/mixed/pipeline.cuh"

namespace octile::mixed {

constexpr int kRunChunks = 8;

template <class C, int kCount>
class Carry {
  using H = formats::Halves<__nv_bfloat16>;
  static constexpr int kHeld = smaller(kCount / 2, C::kCarryRegisters) / 4;  // vectors of 4 pairs

 public:
  OCTILE_DEVICE explicit Carry(const Params& p) : p_(p) {}

  // Takes the sums over, and leaves zeros.
  OCTILE_DEVICE void take(float (&sums)[kCount], bool is_first) {
#pragma unroll
    for (int i = 0; i < kCount / 8; ++i) {
      uint4 pairs = i < kHeld || !is_first ? vector(i) : uint4{};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float* two = sums + 8 * i + 2 * j;
        (&pairs.x)[j] = H::bits(__hadd2(H::of((&pairs.x)[j]), H::rounded(two[0], two[1])));
        two[0] = two[1] = 0;
      }
      vector(i) = pairs;
    }
  }

  OCTILE_DEVICE void add_to(float (&sums)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount / 8; ++i) {
      const uint4 pairs = vector(i);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sums[8 * i + 2 * j] += __uint_as_float((&pairs.x)[j] << 16);
        sums[8 * i + 2 * j + 1] += __uint_as_float((&pairs.x)[j] & 0xffff0000);
      }
    }
  }

 private:
  OCTILE_DEVICE uint4& vector(int index) {
    if (index < kHeld) return held_[index];
    const uint32_t slot = (index - kHeld) * 128 * p_.warpgroups + threadIdx.x;
    return shared<uint4>(memory_start() + p_.memory.carry + 16 * slot);
  }

  const Params& p_;
  uint4 held_[larger(kHeld, 1)] = {};
};

}  // namespace octile::mixed
