// A math warp's K loop: it decodes its 16 rows of each strip into registers, and WGMMA multiplies
// from there.
#pragma once

#include <cutlass/arch/barrier.h>

#include "octile/common/half_mma.cuh"
#include "octile/common/wgmma.cuh"
#include "octile/formats/fragments.cuh"
#include "octile/gemm/mixed/carry.cuh"

namespace octile::mixed {

// A lane's rows within a stage. Each warpgroup has kStrips neighbouring strips, and in each a lane
// has an upper and a lower row. If the tile is gated, those are a gate row and its up row.
template <class C>
struct LaneRows {
  int first, strip_step, lower_offset;

  OCTILE_DEVICE LaneRows(const Params& p, int of_eight)
      : first((threadIdx.x / 128 * 4 * C::kStrips + threadIdx.x / 32 % 4) * (16 >> p.gated) +
              of_eight),
        strip_step(kStripRows >> p.gated),
        lower_offset(p.gated ? p.tile_rows / 2 : 8) {}

  OCTILE_DEVICE int offset(int strip, int half) const {
    return strip * strip_step + half * lower_offset;
  }
};

// A thread's part of a tile. Each row's sums are still to be multiplied by its factor.
template <int kStrips, int kWidth>
struct Sums {
  float values[kStrips][kWidth / 2] = {};
  float factors[kStrips][2];
};

template <class C>
class Mainloop {
  using Format = typename C::Format;
  using Decoder = formats::FragmentDecoder<Format, typename C::Operand>;
  static constexpr int kStrips = C::kStrips;
  static constexpr int kSteps = 4 * C::kLines;  // WGMMAs of one strip in a chunk

 public:
  OCTILE_DEVICE explicit Mainloop(const Params& p)
      : p_(p),
        rows_(p, lane_index() / 4),
        decoder_(p.weight, own_entry()),
        elements_(opaque(p.memory.elements + first_block_offset(p))),
        entry_(opaque(own_entry())),
        tokens_(opaque(lane_index() % 8 * kLineBytes + 16 * (lane_index() / 8 ^ lane_index() % 8))),
        chunks_(uniform(ChunkRange(p).end - ChunkRange(p).begin)),
        stage_(p) {}

  // Waits for the next tile's first stage, and reads its Work there.
  OCTILE_DEVICE Work next_tile() const {
    stage_.wait_until_full();
    const uint4 work = load_shared_vector(stage_.start + p_.memory.work);
    return {uniform(work.x), uniform(work.y), uniform(work.z), uniform(work.w)};
  }

  template <int kWidth>
  OCTILE_DEVICE void multiply(Sums<kStrips, kWidth>& sums) {
    float normalizers[kStrips][2];
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      const uint32_t exponents = stage_.start + p_.memory.row_exponents + rows_.first;
      normalizers[i / 2][i % 2] =
          Decoder::normalizer(load_shared_byte(exponents + rows_.offset(i / 2, i % 2)));
    }
    if constexpr (kWidth <= C::kMmaTokens) {
      multiply_by_warps<kWidth>(sums.values, normalizers);
    } else if constexpr (C::kIsFp8) {
      multiply_in_runs<kWidth>(sums.values, normalizers);
    } else {
      multiply_by_warpgroups<kWidth>(sums.values, normalizers, chunks_);
    }
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        sums.factors[strip][half] = Decoder::restorer(normalizers[strip][half]);
    }
  }

 private:
  OCTILE_DEVICE uint32_t own_entry() const {
    return p_.weight.entry(rows_.first, lane_index() % 4);
  }

  // Rows are 64 bytes under the 64-byte swizzle. For e4m3 a lane reads its own block of its rows.
  // Otherwise it names a row and one of the first two blocks to ldmatrix.
  static OCTILE_DEVICE uint32_t first_block_offset(const Params& p) {
    const int lane = lane_index();
    const LaneRows<C> rows(p, C::kIsFp8 ? lane / 4 : lane % 8);
    const int row = rows.first + rows.offset(0, C::kIsFp8 ? 0 : lane / 8 % 2);
    return 64 * row + 16 * ((C::kIsFp8 ? lane % 4 : lane / 16) ^ row / 2 % 4);
  }

  OCTILE_DEVICE void load_elements(int strip, uint32_t (&words)[2][4]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t rows =
          stage_.start + rows_.offset(strip, C::kIsFp8 * i) * formats::kChunkBytes;
      if constexpr (C::kIsFp8) {
        const uint4 block = load_shared_vector(rows + elements_);
        memcpy(words[i], &block, sizeof block);
      } else {
        load_matrices(rows + (elements_ ^ 32 * i), words[i]);
      }
    }
  }

  OCTILE_DEVICE formats::StoredScales load_scales(int strip) const {
    const formats::PackedWeight& w = p_.weight;
    formats::StoredScales stored;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t apart = w.entry(rows_.offset(strip, half), 0);
      stored.entries[half] = load_shared_word(
          stage_.start + p_.memory.scales + apart * w.entry_bytes + (entry_ * w.entry_bytes & ~3u));
      if constexpr (Format::kHasZeroPoints)
        stored.zero_points[half] =
            load_shared_byte(stage_.start + p_.memory.zero_points + apart + entry_);
    }
    return stored;
  }

  // Decodes what one word of each of the lane's two rows gives: one WGMMA's fragment, or two.
  template <class Factors>
  static OCTILE_DEVICE void decode(const uint32_t (&words)[2][4], const Factors& factors, int word,
                                   uint32_t (*fragments)[4]) {
    if constexpr (C::kIsFp8) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        typename Format::Narrowing{factors, half}.narrow(words[half][word], fragments[0][half],
                                                         fragments[0][half + 2]);
      }
    } else {
      const Factors of_block = factors.of_lane(word);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t pairs[4];
        Decoder::decode(words[word / 2][word % 2 * 2 + half], of_block, half, pairs);
#pragma unroll
        for (int r = 0; r < 4; ++r) fragments[r / 2][r % 2 * 2 + half] = pairs[r];
      }
    }
  }

  // For a few tokens, mma.sync is faster: even the narrowest WGMMA keeps the warps from decoding
  // for about as long as the decoding takes.
  template <int kWidth>
  OCTILE_DEVICE void multiply_by_warps(float (&sums)[kStrips][kWidth / 2],
                                       const float (&normalizers)[kStrips][2]) {
    int left = chunks_;
#pragma unroll 1
    do {
      stage_.wait_until_full();
      uint32_t words[kStrips][2][4];
      formats::Factors<Format, typename C::Operand> factors[kStrips];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        factors[strip] = decoder_.factors(load_scales(strip), normalizers[strip]);
        load_elements(strip, words[strip]);
      }
#pragma unroll
      for (int block = 0; block < 4; ++block) {
        const uint32_t line = stage_.start + block / 2 * p_.tile_tokens.value * kLineBytes;
        uint32_t tokens[kWidth / 8][4];
#pragma unroll
        for (int group = 0; group < kWidth / 8; ++group)
          load_matrices(line + (tokens_ ^ block % 2 * 64) + group * 8 * kLineBytes, tokens[group]);
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          uint32_t fragments[2][4];
          decode(words[strip], factors[strip], block, fragments);
#pragma unroll
          for (int i = 0; i < kWidth / 4; ++i) {
            const int step = i / (kWidth / 8), group = i % (kWidth / 8);
            const uint32_t *a = fragments[step], *b = tokens[group] + 2 * step;
            multiply_halves<typename C::Operand>(sums[strip] + 4 * group, {a[0], a[1], a[2], a[3]},
                                                 {b[0], b[1]});
          }
        }
      }
      uint32_t results = 0;
#pragma unroll
      for (int i = 0; i < kStrips * kWidth / 8; ++i)
        results |= __float_as_uint(sums[i % kStrips][i / kStrips * 4]);
      arrive_once(stage_.empty(), results);
      stage_.advance(p_);
    } while (--left > 0);
  }

  template <int kWidth>
  OCTILE_DEVICE void multiply_in_runs(float (&sums)[1][kWidth / 2],
                                      const float (&normalizers)[1][2]) {
    Carry<C, kWidth / 2> carry(p_);
#pragma unroll 1
    for (int left = chunks_;; left -= kRunChunks) {
      multiply_by_warpgroups<kWidth>(sums, normalizers, smaller(left, kRunChunks));
      if (left <= kRunChunks) break;
      carry.take(sums[0], left == chunks_);
    }
    if (chunks_ > kRunChunks) carry.add_to(sums[0]);
  }

  template <int kWidth>
  OCTILE_DEVICE void multiply_by_warpgroups(float (&sums)[kStrips][kWidth / 2],
                                            const float (&normalizers)[kStrips][2], int left) {
    uint32_t previous = 0;  // the barrier that frees the stage before, if its WGMMAs may still run
#pragma unroll
    for (auto& strip : sums) pin(strip);
#pragma unroll 1
    do {
      stage_.wait_until_full();
      // cp.async writes through the generic proxy, and WGMMA reads through the async proxy.
      if (p_.row_tokens) cutlass::arch::fence_view_async_shared();
      multiply_chunk<kWidth>(sums, normalizers, previous);
      previous = stage_.empty();
      if constexpr (C::kPending == 0) arrive_once(previous);
      stage_.advance(p_);
    } while (--left > 0);
    if constexpr (C::kPending > 0) cute::warpgroup_wait<0>(), arrive_once(previous);
#pragma unroll
    for (auto& strip : sums) pin(strip);
  }

  // WGMMAs go in batches, and the next is decoded while one runs. So the stage before is free once
  // this stage's first batch has started.
  template <int kWidth>
  OCTILE_DEVICE void multiply_chunk(float (&sums)[kStrips][kWidth / 2],
                                    const float (&normalizers)[kStrips][2],
                                    uint32_t previous) const {
    constexpr int kBatch = smaller(C::kBatch, kSteps * kStrips / (1 + C::kPending));
    uint32_t words[kStrips][2][4];
    formats::StoredScales stored[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      stored[strip] = load_scales(strip), load_elements(strip, words[strip]);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const auto factors = decoder_.factors(stored[strip], normalizers[strip]);
#pragma unroll
      for (int first = 0; first < kSteps; first += kBatch) {
        uint32_t fragments[kBatch][4];
#pragma unroll
        for (int i = 0; i < kBatch; i += C::kLines)
          decode(words[strip], factors, (first + i) / C::kLines, fragments + i);
#pragma unroll
        for (auto& fragment : fragments) pin(fragment);
        cute::warpgroup_arrive();
#pragma unroll
        for (int step = first; step < first + kBatch; ++step) {
          const uint32_t line =
              stage_.start / 16 + step / 4 * p_.tile_tokens.value * (kLineBytes / 16);
          using Element = typename C::CuteOperand;
          multiply_from_registers<Element, Element, kWidth>(sums[strip], fragments[step - first],
                                                            descriptor(line + step % 4 * 2), true);
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<C::kPending>();
        if (C::kPending > 0 && strip == 0 && first == 0) arrive_once(previous);
      }
    }
  }

  const Params& p_;
  const LaneRows<C> rows_;
  const Decoder decoder_;
  const uint32_t elements_, entry_, tokens_;  // the lane's places in a stage
  const int chunks_;
  Stage stage_;
};

}  // namespace octile::mixed
