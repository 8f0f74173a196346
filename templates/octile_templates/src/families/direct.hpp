// A direct instance's kernels, as the generator describes them to the family.
#pragma once

#include "catalog/tables.hpp"

namespace octile::direct {

// The plain kernel takes the usual types, and so needs fewer registers and instructions.
struct Kernels {
  const void *general, *plain;
};

struct Variant {
  int threads, ctas_per_sm;
  struct {
    Kernels gate_up, down;
  } kernels[kFormatCount];  // null for the formats that it doesn't run
};

}  // namespace octile::direct
