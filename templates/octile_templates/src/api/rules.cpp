// The calls of octile.h that load measured rules.
#include "dispatch/rules.hpp"

#include "host/error.hpp"

using namespace octile;

octile_status octile_load_rules(const char* path) {
  return guarded([&] { load_rules(path); });
}

const char* octile_rules_warnings(void) {
  thread_local std::string text;
  const octile_status status = guarded([] { text = rules_warnings(); });
  return status == OCTILE_SUCCESS ? text.c_str() : octile_last_error();
}
