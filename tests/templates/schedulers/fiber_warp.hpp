// A warp on the CPU: 32 fibers that take turns at every shuffle and ballot.
#pragma once

#include <ucontext.h>

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <vector>

class FiberWarp {
 public:
  // `load` refuses addresses outside `routing`, and reads `stale` until the lane has waited.
  FiberWarp(const std::vector<int32_t>& routing, const std::vector<int32_t>& stale)
      : routing_(routing), stale_(stale) {}

  void run(std::function<void()> body) {
    static char stacks[kLanes][1 << 16];
    static FiberWarp* self;
    self = this;
    body_ = std::move(body);
    for (lane_ = 0; lane_ < kLanes; ++lane_) {
      getcontext(&lanes_[lane_]);
      lanes_[lane_].uc_stack = {stacks[lane_], 0, sizeof stacks[lane_]};
      lanes_[lane_].uc_link = &main_;
      makecontext(&lanes_[lane_], [] { self->body_(), ++self->ended_; }, 0);
    }
    for (ended_ = 0; ended_ < kLanes; ++turn_) {
      for (lane_ = 0; lane_ < kLanes; ++lane_) swapcontext(&main_, &lanes_[lane_]);
      if (ended_ % kLanes) throw std::logic_error("the lanes parted ways");
    }
  }

  int lane() const { return lane_; }
  int shuffle(int value, int from) { return exchange(value)[from & (kLanes - 1)]; }
  unsigned ballot(bool condition) {
    const int* votes = exchange(condition);
    unsigned mask = 0;
    for (int i = 0; i < kLanes; ++i) mask |= static_cast<unsigned>(votes[i]) << i;
    return mask;
  }
  int first_lane(unsigned mask) const { return __builtin_ffs(mask) - 1; }
  int load(const int32_t* address) const {
    return (waited_[lane_] ? routing_ : stale_).at(address - routing_.data());
  }
  template <class Schedule>
  int draw(const Schedule& s) {
    return shuffle(lane() == 0 ? (*s.tile_counter)++ : 0, 0);
  }
  void wait_for_routing() { waited_[lane_] = true; }

 private:
  static constexpr int kLanes = 32;

  const int* exchange(int value) {
    int* posted = values_[turn_ % 2];
    posted[lane_] = value;
    swapcontext(&lanes_[lane_], &main_);
    return posted;
  }

  const std::vector<int32_t>&routing_, &stale_;
  bool waited_[kLanes] = {};
  std::function<void()> body_;
  ucontext_t main_, lanes_[kLanes];
  int values_[2][kLanes];
  int lane_ = 0, ended_ = 0, turn_ = 0;
};
