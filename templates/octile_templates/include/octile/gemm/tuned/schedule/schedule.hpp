// How a problem is cut into tiles, and the pieces of work that a CTA gets.
#pragma once

#include <octile.h>

#include "octile/common/divisor.hpp"

namespace octile::tuned {

constexpr int kBlockK = 128;  // elements of K in a stage, and in a product

// CTAs of a cluster take neighbouring tiles and share loads, or take one tile and share its K.
// "Tiles" here are a cluster's: tile_m * cluster_m rows by tile_n * cluster_n columns.
struct Schedule {
  int layout;
  int m, k, k_blocks;
  int batch;
  int tile_m, tile_n;
  int cluster_m, cluster_n, cluster_k;
  int tiles_m, tiles_n;
  int clusters;

  // The raster walks bands that are `band` tiles wide, along M or N. The last may be narrower.
  bool along_m;
  Divisor band;
  Divisor matrix_tiles, band_tiles, last_band;  // dense only, where all matrices are alike
  Divisor splits;

  // If not 0, a ring of this many stages holds K a whole number of times, so an operand that a
  // CTA's next tile shares with the last stays where it is.
  int stationary_stages;
  // If not 0, each cluster takes this many tiles in a row, and the first `longer_runs` one more.
  // Otherwise clusters take tiles in turn.
  int run_tiles, longer_runs;

  // Stream-K: the owner of each tile from `whole_tiles` on leaves the end of its K to helpers, in
  // `parts` of `part_blocks` each. The helpers are the first clusters, and the owners follow.
  int whole_tiles, streamed_tiles, helpers, part_blocks;
  Divisor parts;

  const int32_t* groups;
  const int32_t* group_ids;  // if set, `groups` lists only some groups' ends, and these are theirs
  int segments;              // the routing's entries: groups, or aligned blocks of rows
  int alignment;
  bool routing_is_ready;  // the routing was written before the previous kernel started
  // If `tile_counter` is set, CTAs take their further tiles from it atomically, which balances
  // tiles of unequal cost. With `draws_late`, a CTA takes the next one only once its last is
  // loaded.
  bool draws_late;
  int32_t* tile_counter;
};

// The number of stream-K partial tiles. Each has a slot in the workspace.
OCTILE_HOST_DEVICE int partial_tiles(const Schedule& s) { return s.streamed_tiles * s.parts.value; }

OCTILE_HOST_DEVICE int owner_blocks(const Schedule& s) {
  return s.k_blocks - s.parts.value * s.part_blocks;
}

// A CTA's position in the grid.
struct Place {
  int cluster;
  int rank_m, rank_n, rank_k;
};

OCTILE_HOST_DEVICE Place place_of(const Schedule& s, int cluster, int rank) {
  if (s.cluster_k > 1) return {cluster, 0, 0, rank};
  return {cluster, rank & (s.cluster_m - 1), rank >> (s.cluster_m - 1), 0};
}

// The first K block of a CTA under split-K, which is also the end of the CTA before it.
OCTILE_HOST_DEVICE int first_block(const Schedule& s, int rank_k) {
  return s.splits.divide(rank_k * s.k_blocks);
}

constexpr int kWritesPartial = -1;

// The columns of other groups in the first K block of a piece of work, at its start and its end.
struct Ragged {
  static constexpr int kContinues = 1 << 16;
  int bits;

  OCTILE_HOST_DEVICE int leading() const { return bits & 255; }
  OCTILE_HOST_DEVICE int trailing() const { return bits >> 8 & 255; }
  // The piece is a tile's last K block, and the next piece has the other blocks.
  OCTILE_HOST_DEVICE bool continues() const { return bits & kContinues; }
};

struct alignas(16) Work {
  int k_begin, k_end;  // in K blocks
  int m, rows;         // rows is 0 in a CTA that only helps its cluster to load, -1 after the end
  int n;
  int batch;
  int peers;  // partial sums that helpers add to this tile, or kWritesPartial
  union {
    int slot;       // the workspace slot of the first partial sum
    Ragged ragged;  // in a K-grouped problem
  };
};

// A CTA's part of the cluster's tile at (`along`, `across`), in the raster over rows `begin` to
// `end`.
OCTILE_HOST_DEVICE Work tile_at(const Schedule& s, const Place& place, int batch, int begin,
                                int end, int along, int across) {
  const int m = begin + ((s.along_m ? along : across) * s.cluster_m + place.rank_m) * s.tile_m;
  const int n = ((s.along_m ? across : along) * s.cluster_n + place.rank_n) * s.tile_n;
  return {0, s.k_blocks, m, clamp(end - m, 0, s.tile_m), n, batch, 0, {0}};
}

}  // namespace octile::tuned
