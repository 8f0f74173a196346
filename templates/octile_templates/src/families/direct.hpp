// A direct instance's kernels, as the generator describes them to the family.
#pragma once

#include "catalog/tables.hpp"

namespace octile::direct {

struct Variant {
  int threads, ctas_per_sm;
  struct {
    const void *gate_up, *down;
  } kernels[kFormatCount];  // null for the formats that it doesn't run
};

}  // namespace octile::direct
