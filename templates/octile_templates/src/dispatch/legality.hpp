// Whether an instance can run a problem. The selector asks for every candidate, so the answers are
// static strings.
#pragma once

#include "dispatch/request.hpp"

namespace octile {

// Why the instance can't run the problem under any schedule, or null.
const char* unsupported_reason(const Request& request, const GemmInstance& instance);

// Why it can't run it with these settings, or null.
const char* unsupported_reason(const Request& request, const GemmInstance& instance,
                               const Settings& settings);

}  // namespace octile
