// The GEMM instances of this build, and the interface through which the dispatcher uses them.
#pragma once

#include <optional>
#include <vector>

#include "families/cost_terms.hpp"
#include "octile/gemm/fusion.hpp"
#include "problem/moe.hpp"

namespace octile {

// Bits of GemmInstance::granularities: rows per scale of a, then of b.
enum Granularity : unsigned { k1x1 = 1, k1x128 = 2, k128x1 = 4, k128x128 = 8 };

class GemmFamily;

// A row of the table that the generator renders.
struct GemmInstance {
  const char* name;
  const GemmFamily* family;
  const void* variant;  // the compiled kernel, in a struct that only its family knows
  int tile_m, tile_n;
  int cluster_m, cluster_n;
  unsigned granularities = 0;
  unsigned schedules = 0;       // a bit for each octile_schedule
  int a_dtype = OCTILE_E4M3;    // what it multiplies; OCTILE_BFLOAT16 stands for both 16-bit types
  int format = kDefaultFormat;  // of b
  int epilogue = kPlainEpilogue;
  bool gathers = false;
  bool recommended_for_layers = false;
  // It reads an `a` of 16 bits, and no other. If it runs grouped problems, it also gates and
  // gathers where the problem asks for that.
  bool takes_uncast = false;

  bool casts() const { return takes_uncast && is_fp8(a_dtype); }
};

const std::vector<GemmInstance>& gemm_instances();

constexpr int kMaxSetting = 1 << 20;  // the most splits, and the widest swizzle

// What a caller asks of the dispatcher: a problem, and checked options, where zero leaves it the
// choice. It holds no padding, so equal requests have equal bytes.
struct Request {
  const GemmInstance* kernel;
  Problem problem;
  int32_t device, sm_count, max_cluster;
  int32_t schedule, splits, raster, swizzle;
  int32_t batch_invariant, cast_input;
  int32_t avoids_workspace;  // choose a plan without one, unless the options force another
};

// The run-time settings of one launch, with nothing left to choose but a heuristic raster.
struct Settings {
  int schedule = OCTILE_DATA_PARALLEL;
  int splits = 1;
  int raster = OCTILE_RASTER_HEURISTIC;
  int swizzle = 1;
  int sm_count = 0;
};

// The workspace holds a copy of a's scales, then one of b's, then the kernel's own part. The
// dispatcher makes each copy that has any bytes, before the launch.
struct GemmWorkspace {
  struct ScaleCopy {
    int64_t bytes = 0;
    ScaleOrder order = kAlongRows;
  } a_scales, b_scales;
  int64_t kernel_bytes = 0;

  int64_t bytes() const { return a_scales.bytes + b_scales.bytes + kernel_bytes; }
};

constexpr int64_t kWorkspaceLimit = 31'000'000;

// What the sort of an expert layer tells its grouped GEMMs.
struct ExpertRouting {
  const int32_t* group_experts;  // args.groups lists the ends of only these
  int groups;
  bool is_ready;             // it may be read before the previous kernel ends
  int32_t* tile_counter;     // zeroed by the sort
  int tokens;                // the rows that a gathering loader reads from
  const float* row_weights;  // null, or a factor on each uncast row
};

struct GemmLaunch {
  const octile_gemm_args& args;
  const Problem& problem;
  const GemmInstance& instance;
  const Settings& settings;
  Fusion fusion = {};  // the arguments of the instance's epilogue and loader, in any layout
  const ExpertRouting* routing = nullptr;
};

// Each family defines `const GemmFamily& family()` in its namespace.
class GemmFamily {
 public:
  struct Traits {
    bool runs_every_size = false;
    bool is_batch_invariant = false;  // all its instances give a row the same bits
    bool searches_schedules = false;  // the dispatcher may split K without being asked to
    bool scales_channels = false;     // it takes one scale a row of b under any granularity
  };

  virtual Traits traits() const { return {}; }

  // Legality, beyond what the instance's row says. These return null, or why the instance can't run
  // the request: at all, or with these settings. Every candidate is asked, so the text is static.
  virtual const char* unsupported_reason(const Request&, const GemmInstance&) const {
    return nullptr;
  }
  virtual const char* unsupported_settings_reason(const Request&, const GemmInstance&,
                                                  const Settings&) const {
    return nullptr;
  }

  // The settings as the family runs them. By default, one split is no split.
  virtual Settings normalized(Settings settings) const {
    if (settings.splits == 1) settings.schedule = OCTILE_DATA_PARALLEL;
    return settings;
  }

  // Cost. An instance that isn't modelled for a request is chosen only if no other is legal.
  virtual bool is_modelled(const Request&) const { return false; }
  virtual CostTerms cost_terms(const Problem&, const GemmInstance&, const Settings&,
                               const Device&) const {
    return {};
  }
  // A family with a model of its own gives the time, in place of terms.
  virtual std::optional<double> own_estimate_us(const Problem&, const GemmInstance&,
                                                const Settings&, const Device&) const {
    return std::nullopt;
  }
  // Nothing if no trees were fitted to such launches.
  virtual std::optional<Facts> facts(const Problem&, const GemmInstance&, const Settings&) const {
    return std::nullopt;
  }

  // Cost in an expert layer, for a family that runs grouped problems. The problem has the expected
  // rows as its m, and the experts that get any as its batch. The second GEMM takes longer by
  // `switching_us` if it doesn't find its code in the caches, as the first one left them.
  virtual double layer_us(const MoeProblem&, const Problem&, const GemmInstance&, const Settings&,
                          const Device&) const {
    return 0;
  }
  virtual double switching_us(const GemmInstance& /*first*/, const GemmInstance& /*second*/) const {
    return 0;
  }

  virtual GemmWorkspace workspace(const octile_gemm_args&, const Request&, const GemmInstance&,
                                  const Settings&, double /*estimated_us*/) const {
    return {};
  }

  // What an instance that casts needs for that many rows of a. It is part of its own workspace, and
  // must not shrink as the rows grow.
  virtual int64_t cast_bytes(const GemmInstance&, const Problem&, int64_t /*rows*/) const {
    return 0;
  }

  // The problem is legal and not empty, and `args.workspace` is the kernel's own part.
  virtual void launch(const GemmLaunch&) const = 0;

 protected:
  ~GemmFamily() = default;
};

}  // namespace octile
