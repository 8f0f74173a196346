#include "dispatch/moe_workspace.hpp"

#include <utility>

namespace octile {
namespace {

constexpr int kAlignment = 128;
constexpr int64_t kNegligibleBytes = 1 << 20;

int64_t block_scale_bytes(int64_t rows, int length) {
  return round_up(rows, 4) * ceil_div(length, 128) * sizeof(float);
}

}  // namespace

MoeWorkspace lay_out_workspace(const MoeProblem& p, const MoeSteps& steps) {
  MoeWorkspace w = {};
  int64_t next = 0;
  const auto take = [&](int64_t bytes) {
    w.bytes = larger(w.bytes, next + bytes);
    return std::exchange(next, round_up(next + bytes, kAlignment));
  };
  const int64_t choices = p.choices(), gate_up_bytes = choices * 2 * p.inner * sizeof(uint16_t);
  for (int64_t* table : {&w.rows, &w.row_tokens, &w.row_experts})
    *table = take(choices * sizeof(int32_t));
  for (int64_t* list : {&w.ends, &w.group_experts})
    *list = take(p.listed_groups() * sizeof(int32_t));
  w.tile_counters = take(2 * sizeof(int32_t));
  w.scale_pitch = round_up(choices, 4);
  w.h = take(choices * p.inner);
  w.h_scales = take(block_scale_bytes(choices, p.inner));
  w.y = take(choices * p.hidden * sizeof(uint16_t));

  // x is dead before y is written. If the activation has its own launch, x is dead before h, too.
  next = steps.fuses_activation() ? w.y : w.h;
  const int64_t x_rows = !steps.gathers ? choices : p.is_cast() ? 0 : p.tokens;
  w.x = take(x_rows * p.hidden);
  w.x_scales = take(block_scale_bytes(x_rows, p.hidden));
  next = larger(next, w.y);
  if (!steps.fuses_activation()) w.gate_up = take(gate_up_bytes);
  return w;
}

int64_t workspace_allowance(const MoeProblem& p) {
  const int64_t choices = p.choices(), y = choices * p.hidden * sizeof(uint16_t);
  return larger(y + y / 10 + int64_t{p.tokens} * p.hidden + choices * p.inner, kNegligibleBytes);
}

}  // namespace octile
