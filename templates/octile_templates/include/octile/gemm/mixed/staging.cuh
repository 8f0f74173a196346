// Writes a warpgroup's 16-bit outputs in whole lines. A thread holds two rows of the weight for two
// of every eight tokens, and the output wants a token's rows side by side. So each round of tokens
// is transposed through shared memory, where a token has eight swizzled vectors of 16 bytes.
#pragma once

#include "octile/formats/halves.cuh"
#include "octile/gemm/mixed/pipeline.cuh"

namespace octile::mixed {

OCTILE_DEVICE void sync_warpgroup(int warpgroup) {
  sync_threads(kWarpgroupBarrier + warpgroup, 128);
}

// A thread's values of one round, for its upper and its lower row.
template <int kWidth>
using Round = float[2][smaller(kWidth, kRoundTokens) / 4];

class Staging {
 public:
  // A gated strip is half as wide, and has only upper rows.
  OCTILE_DEVICE Staging(const Params& p, const Work& work, int warpgroup, int strip, bool gated)
      : p_(p), warpgroup_(warpgroup), gated_(gated) {
    const int thread = thread_in_warpgroup(), token = thread / 8, vector = thread % 8;
    const uint32_t start = memory_start() + p.memory.staging + warpgroup * kStagingBytes;
    write_ = start + lane_index() * 128 + 16 * (thread / 32 * (2 >> gated) ^ vector);
    read_ = start + token * 128 + 16 * (vector ^ token % 8);
    const int column = work.first_row + strip * (kStripRows >> gated) + 8 * vector;
    const bool exists = vector < 8 >> gated && column < p.weight.rows >> gated;
    tokens_left_ = exists ? work.tokens - token : 0;
    out_ = static_cast<char*>(p.out.data) +
           2 * ((work.first_token + token) * p.out.row_stride + column);
  }

  template <int kCount>
  OCTILE_DEVICE void store_next(const float (&values)[2][kCount]) {
    uint32_t pairs[2][4] = {};
    const auto round_to = [&](auto type) {
      using H = formats::Halves<decltype(type)>;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float* two = &values[i % 2][i / 2 * 2];
        pairs[i % 2][i / 2] = H::bits(H::rounded(two[0], two[1]));
      }
    };
    p_.out.dtype == OCTILE_BFLOAT16 ? round_to(__nv_bfloat16()) : round_to(__half());
    sync_warpgroup(warpgroup_);
    store_transposed(write_, pairs[0]);
    if (!gated_) store_transposed(write_ ^ 16, pairs[1]);
    sync_warpgroup(warpgroup_);
#pragma unroll
    for (int first = 0; first < 4 * kCount; first += 16) {
      store_vector_if(tokens_left_ > 0, out_, load_shared_vector(read_ + first * 128));
      tokens_left_ -= 16, out_ += 2 * 16 * p_.out.row_stride;
    }
  }

 private:
  const Params& p_;
  const int warpgroup_;
  const bool gated_;
  uint32_t write_, read_;
  int tokens_left_;
  char* out_;
};

}  // namespace octile::mixed
