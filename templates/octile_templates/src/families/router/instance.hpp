// The router's kernels in this build, as the generator describes them.
#pragma once

#include <vector>

namespace octile::router {

enum class Kind { kFew, kTiled };

// A kernel for the product.
struct Instance {
  const char* name;
  Kind kind;
  int x_dtype, router_dtype;
  bool fuses_norm;
  const void* kernel;
};

const std::vector<Instance>& instances();

extern const void* const kChooseByCta;
extern const void* const kChooseByWarp;
extern const void* const kTermsKernel;
extern const void* const kNormKernels[3];  // by x's type

}  // namespace octile::router
