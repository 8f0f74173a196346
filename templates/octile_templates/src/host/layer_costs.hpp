// The constants of the expert layer's cost model, and of the kernels for uncast input, whose one
// model serves linears too. Their values are in the generator's
// rules/measured/layer_costs.json, in this order, and `python -m benchmarks fit-costs` fits them.
#pragma once

namespace octile {

// Those of one format of the weights. A slowdown is a factor, and a penalty is added to 1.
struct LayerCosts {
  // The fit leaves these two as they are, and also direct_slowdown.
  double router_skew = 0;    // the deviation of the logarithm of an expert's share of the rows
  double others_margin = 0;  // a factor on instances that aren't recommended for layers

  double streamed_share = 0;    // of the memory's peak rate
  double scatter_slowdown = 0;  // of writing tokens into sorted rows
  double direct_us = 0, direct_slowdown = 0, direct_us_per_activation = 0, direct_us_per_input = 0;
  double gemm_us = 0;    // of each launch
  double switch_us = 0;  // if the second GEMM runs other code than the first
  double split_wave_us = 0;
  double reread_penalty = 0;            // if several tiles read the same weights
  double penalty_per_streamed_row = 0;  // for each row of weights that an SM loads at once

  // For weights that WGMMA reads as they are. The rates are those of one SM.
  double products_per_us = 0, loaded_bytes_per_us = 0, shortest_block_us = 0;
  double plain_outputs_per_us = 0, gated_outputs_per_us = 0;
  double gather_slowdown = 0, column_scale_slowdown = 0;
  double multicast_slowdown = 0;  // since clusters take their tiles in a fixed order
  double idle_share_of_last_tile = 0;
  double late_start_us = 0;  // of a CTA that needs a whole SM, behind the kernel before it

  // For weights that are decoded in registers. An SM's CTAs share the first four times, which are
  // for each row of weights and for each output. Each CTA waits out the latencies by itself.
  double block_us_per_row = 0, block_us_per_output = 0;
  double tile_us_per_row = 0, tile_us_per_output = 0;
  double block_latency_us = 0, block_latency_us_per_token = 0, tile_latency_us = 0;
  double crowding_share = 0;  // of the memory's time, for each CTA on an SM and doubling of K
  double split_wave_us_per_part = 0;

  // The streaming kernel. A chunk's times are an SM's, for a row of weights or for eight tokens.
  double streaming_launch_us = 0, streaming_layer_us = 0;
  double streaming_memory_share = 0;  // of the peak rate
  double streaming_reread_share = 0;  // of a weight's time, when another CTA reads it again
  double streaming_chunk_us_per_row = 0, streaming_chunk_us_per_tokens = 0;
  double streaming_zero_point_slowdown = 0;  // of decoding
  double streaming_warp_us = 0;              // an SM's time to start a warp and add its sums
  // A CTA's own waits: once, for a load, to decode a row of a chunk, and to add a warp's sums.
  double streaming_cta_latency_us = 0, streaming_load_latency_us = 0;
  double streaming_latency_us_per_row = 0, streaming_latency_us_per_warp = 0;

  // The mixed-input kernel. Names that end in `cast` are for its e4m3 instances. Rates are an SM's.
  double mixed_launch_us = 0, mixed_layer_us = 0;
  double mixed_memory_share = 0;
  double mixed_penalty_per_row = 0;  // on memory's time, for each row in an SM's stages
  double mixed_products_per_us = 0, mixed_products_per_us_cast = 0, mixed_mma_products_per_us = 0;
  double mixed_chunk_us_per_row = 0, mixed_chunk_us_per_row_cast = 0;  // to decode it
  double mixed_zero_point_slowdown = 0;                                // of decoding
  double mixed_chunk_us_per_warpgroup = 0;
  double mixed_hold_us_per_row =
      0;  // WGMMAs stall the decoding, for each byte of a token's element
  double mixed_loaded_bytes_per_us = 0;
  double mixed_exposed_share = 0;  // of the shorter two of multiplying, decoding and loading
  double mixed_tile_us_per_warpgroup = 0;
  double mixed_outputs_per_us = 0, mixed_outputs_per_us_cast = 0, mixed_gated_outputs_per_us = 0;
  double mixed_penalty_per_spare_token = 0;  // that a stage has room for, beyond the width
  // A CTA's own waits. The shares are of a warpgroup's products, and of its decoding.
  double mixed_chunk_latency_us = 0, mixed_load_latency_us = 0, mixed_tile_latency_us = 0;
  double mixed_awaited_share = 0, mixed_awaited_share_pending = 0, mixed_awaited_decoding_share = 0;
  double mixed_gather_us_per_token = 0, mixed_gather_us_per_token_cast = 0;
  double mixed_split_us = 0, mixed_split_us_per_part = 0, mixed_split_us_per_output = 0;
  double mixed_cast_us = 0, mixed_cast_memory_share = 0;
  // In an expert layer.
  double mixed_stacked_tiles = 0;      // on the busiest SM in the last wave, beyond an even share
  double mixed_spilled_share = 0;      // of the rows, which take tiles of their own
  double mixed_tile_count_spread = 0;  // the deviation of its logarithm
};

// The generator renders it. Only the fit changes the record, in its own copy of the library.
LayerCosts& layer_costs(int format);

}  // namespace octile
