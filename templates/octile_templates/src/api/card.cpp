// The calls of octile.h that carry a card's description from one process to another.
#include <cmath>
#include <cstdio>

#include "host/device.hpp"
#include "host/error.hpp"

using namespace octile;

octile_status octile_describe_card(octile_card* card) {
  return guarded([&] {
    check_struct(card, "octile_card");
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
    const auto card = read_struct(given, "octile_card");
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
