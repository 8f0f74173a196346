// What a test can set and see of the pretend card.
#pragma once

namespace pretend {

// A part of the card. The address of one serves as the stream of a green context.
struct Slice {
  int sms, max_cluster;
  unsigned long long id;
};

constexpr int kMigDevice = 1;  // device 0 is a whole H100
constexpr Slice kMigSlice = {16, 4, 0};

inline int device = 0;
inline int driver_version = 13000;
inline const Slice* current_context = nullptr;  // which the null stream belongs to

inline int launches = 0;
inline int refusals = 0;
inline int cluster_queries = 0;
inline unsigned last_ctas = 0;

}  // namespace pretend
