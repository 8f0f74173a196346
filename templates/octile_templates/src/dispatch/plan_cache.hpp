// Remembers recent plans, in a table of fixed size, until other rules are loaded.
#pragma once

#include <cstring>
#include <mutex>
#include <string_view>
#include <type_traits>

#include "dispatch/rules.hpp"

namespace octile {

template <class Key, class Value, int kEntries>
class PlanCache {
 public:
  static_assert(std::has_unique_object_representations_v<Key>, "keys are compared by their bytes");

  template <class Make>
  Value find(const Key& key, Make make) {
    const std::string_view bytes(reinterpret_cast<const char*>(&key), sizeof key);
    Entry& entry = entries_[std::hash<std::string_view>()(bytes) % kEntries];
    const int generation = rules_generation();
    std::lock_guard lock(mutex_);
    if (entry.generation != generation || std::memcmp(&entry.key, &key, sizeof key)) {
      entry = {key, generation, make()};
    }
    return entry.value;
  }

 private:
  struct Entry {
    Key key;
    int generation = -1;
    Value value;
  };

  Entry entries_[kEntries];
  std::mutex mutex_;
};

}  // namespace octile
