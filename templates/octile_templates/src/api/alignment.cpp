// The alignment of groups that runs fastest.
#include "host/error.hpp"

namespace octile {
namespace {

constexpr int64_t kUsualAlignment = 128;

struct AlignmentRule {
  bool psum;
  int64_t most_groups, fewest_rows, most_rows, most_k;
  int64_t alignment;
};

// Tiles skip padding, so the alignment only changes how long the routing takes to read. On an H100,
// a smaller one gained in these short problems, which `python -m benchmarks alignment-scan` times.
// Elsewhere it was no faster, or slower.
constexpr AlignmentRule kRules[] = {{false, 4, 64, 192, 512, 64}, {false, 8, 128, 192, 512, 64}};

}  // namespace
}  // namespace octile

using namespace octile;

octile_status octile_recommended_alignment(int64_t num_groups, int64_t expected_m, int64_t n,
                                           int64_t k, int32_t psum, int64_t* alignment) {
  return guarded([&] {
    require(alignment, "alignment is NULL; pass the address of an int64_t");
    const std::pair<const char*, int64_t> sizes[] = {
        {"num_groups", num_groups}, {"expected_m", expected_m}, {"n", n}, {"k", k}};
    for (const auto& [name, size] : sizes) {
      require(size >= 0, name, " is ", size, "; it must not be negative");
    }
    *alignment = kUsualAlignment;
    for (const AlignmentRule& rule : kRules) {
      if (rule.psum == (psum != 0) && num_groups <= rule.most_groups &&
          expected_m >= rule.fewest_rows && expected_m <= rule.most_rows && k <= rule.most_k) {
        *alignment = rule.alignment;
      }
    }
  });
}
