// The instances that run a whole expert layer in kernels of their own, with no sort and no GEMM,
// and the interface through which the dispatcher uses them.
#pragma once

#include "families/gemm.hpp"
#include "launch/moe_call.hpp"

namespace octile {

class LayerFamily;

// A row of the table that the generator renders.
struct LayerInstance {
  const char* name;
  const LayerFamily* family;
  const void* variant;  // the compiled kernels, in a struct that only their family knows
  bool takes_uncast;    // as for a GEMM
};

const std::vector<LayerInstance>& layer_instances();

// As a Request, for an expert layer.
struct MoeRequest {
  MoeProblem problem;
  Request gate_up, down;  // each GEMM's options, with no problem yet
  const LayerInstance* layer_kernel;

  // Whether the options name a GEMM instance, or how to split K.
  bool steers_gemms() const {
    return gate_up.kernel || down.kernel || gate_up.splits || down.splits ||
           gate_up.schedule > OCTILE_DATA_PARALLEL;
  }
};

// Each family defines `const LayerFamily& layer_family()` in its namespace. A problem is one chunk.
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
