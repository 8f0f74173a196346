// A warp on the CPU: 32 fibers that take turns at every shuffle and ballot.
#pragma once

#include <ucontext.h>

#include <csetjmp>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <vector>

class FiberWarp {
 public:
  // `load` refuses addresses outside `routing`, and reads `stale` until the lane has waited.
  // `counter` stands for the atomic increment of the tile counter.
  FiberWarp(const std::vector<int32_t>& routing, const std::vector<int32_t>& stale,
            std::function<int()> counter)
      : routing_(routing), stale_(stale), counter_(std::move(counter)) {}

  void run(std::function<void()> body) {
    [[maybe_unused]] static const bool started = (start_fibers(), true);
    body_ = std::move(body);
    for (ended_ = 0; ended_ < kLanes; ++turn_) {
      for (lane_ = 0; lane_ < kLanes; ++lane_) jump(main_, lanes_[lane_]);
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
  void prefetch(const int32_t* address) const { load(address); }
  int load_cached(const int32_t* address) const { return load(address); }
  int load(const int32_t* address) const {
    return (waited_[lane_] ? routing_ : stale_).at(address - routing_.data());
  }
  template <class Schedule>
  int draw(const Schedule& s) {
    if (!s.routing_is_ready && !waited_[lane_])
      throw std::logic_error("the counter isn't reset yet");
    return shuffle(lane() == 0 ? counter_() : 0, 0);
  }
  template <class Schedule>
  auto wait_for_routing(const Schedule& s) {
    waited_[lane_] = true;
    return read_entry(s, *this, lane_);
  }
  bool has_waited() const { return waited_[0]; }

 private:
  static constexpr int kLanes = 32;

  // Far cheaper than swapcontext, which makes a system call. _FORTIFY_SOURCE must be off.
  [[gnu::noinline]] static void jump(jmp_buf from, jmp_buf to) {
    if (!_setjmp(from)) _longjmp(to, 1);
  }

  // All warps share the fibers, which rest between bodies.
  static void start_fibers() {
    static char stacks[kLanes][1 << 16];
    static ucontext_t fiber;
    for (lane_ = 0; lane_ < kLanes; ++lane_) {
      getcontext(&fiber);
      fiber.uc_stack = {stacks[lane_], 0, sizeof stacks[lane_]};
      makecontext(
          &fiber,
          [] {
            for (;; body_(), ++ended_) jump(lanes_[lane_], main_);
          },
          0);
      if (!_setjmp(main_)) setcontext(&fiber);
    }
  }

  const int* exchange(int value) {
    int* posted = values_[turn_ % 2];
    posted[lane_] = value;
    jump(lanes_[lane_], main_);
    return posted;
  }

  static inline std::function<void()> body_;
  static inline jmp_buf main_, lanes_[kLanes];
  static inline int lane_, ended_;

  const std::vector<int32_t>&routing_, &stale_;
  std::function<int()> counter_;
  bool waited_[kLanes] = {};
  int values_[2][kLanes];
  int turn_ = 0;
};
