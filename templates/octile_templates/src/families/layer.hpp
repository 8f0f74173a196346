// The instances that run a whole expert layer in kernels of their own, with no sort and no GEMM,
// and the interface through which the dispatcher uses them.
#pragma once

#include <vector>

#include "host/device.hpp"
#include "launch/moe_call.hpp"
#include "problem/request.hpp"

namespace octile {

class LayerFamily;

// A row of the table that the generator renders.
struct LayerInstance {
  const char* name;
  const LayerFamily* family;
  const void* variant;  // the compiled kernels, in a struct that only their family knows
};

const std::vector<LayerInstance>& layer_instances();

// Each family defines `const LayerFamily& family()` in its namespace. A problem is one chunk.
class LayerFamily {
 public:
  // Null, or a static text that says why the instance can't run the request.
  virtual const char* unsupported_reason(const MoeRequest&, const LayerInstance&) const = 0;
  virtual double estimate_us(const MoeProblem&, const LayerInstance&, const Device&) const = 0;
  // It must not grow when there are fewer tokens.
  virtual int64_t workspace_bytes(const MoeProblem&) const = 0;
  virtual int launch_count() const = 0;
  virtual void launch(const MoeCall&, const LayerInstance&) const = 0;

 protected:
  ~LayerFamily() = default;
};

}  // namespace octile
