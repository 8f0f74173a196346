// The calls of octile.h that steer planning: the card, measured rules and the alignment of groups.
#include <cmath>

#include "dispatch/rules.hpp"

using namespace octile;

octile_status octile_describe_card(octile_card* card) {
  return guarded([&] {
    checked_struct(card, "octile_card");
    const Device& device = planning_device();
    card->sm_count = device.sm_count;
    card->max_cluster = device.max_cluster;
    card->memory_bytes_per_us = device.memory_bytes_per_us;
    std::snprintf(card->name, sizeof card->name, "%s", device.name);
  });
}

octile_status octile_assume_card(const octile_card* given) {
  return guarded([&] {
    if (!given) return assume_card(nullptr);
    const auto& card = checked_struct(given, "octile_card");
    constexpr int kMostSms = 1024;
    const char* remedy = "; fill the card with octile_describe_card";
    require(card.sm_count >= 1 && card.sm_count <= kMostSms, "sm_count is ", card.sm_count,
            ", but must be 1 to ", kMostSms, remedy);
    require(card.max_cluster >= 1 && card.max_cluster <= kPortableCluster &&
                card.max_cluster <= card.sm_count,
            "max_cluster is ", card.max_cluster, ", but must be 1 to ", kPortableCluster,
            " and at most sm_count", remedy);
    require(std::isfinite(card.memory_bytes_per_us) && card.memory_bytes_per_us >= 1,
            "memory_bytes_per_us is ", card.memory_bytes_per_us,
            ", but must be finite and at least 1", remedy);
    require(std::memchr(card.name, 0, sizeof card.name), "name has no terminating zero", remedy);
    const Device device{-1, card.sm_count, card.memory_bytes_per_us, card.name, card.max_cluster};
    assume_card(&device);
  });
}

octile_status octile_load_rules(const char* path) {
  return guarded([&] { load_rules(path); });
}

const char* octile_rules_warnings(void) {
  thread_local std::string text;
  const octile_status status = guarded([] { text = rules_warnings(); });
  return status == OCTILE_SUCCESS ? text.c_str() : octile_last_error();
}

// Tiles skip padding, so the alignment only changes how long the routing takes to read. On an H100,
// a smaller one gained in these short problems, which `python -m benchmarks alignment-scan` times.
// Elsewhere it was no faster, or slower.
octile_status octile_recommended_alignment(int64_t num_groups, int64_t expected_m, int64_t n,
                                           int64_t k, int32_t psum, int64_t* alignment) {
  return guarded([&] {
    const std::pair<const char*, int64_t> sizes[] = {
        {"num_groups", num_groups}, {"expected_m", expected_m}, {"n", n}, {"k", k}};
    for (const auto& [name, size] : sizes) {
      require(size >= 0, name, " is ", size, "; it must not be negative");
    }
    const int64_t fewest_rows = num_groups <= 4 ? 64 : 128;
    const bool is_short =
        num_groups <= 8 && expected_m >= fewest_rows && expected_m <= 192 && k <= 512;
    result_at(alignment, "alignment") = is_short && !psum ? 64 : 128;
  });
}
