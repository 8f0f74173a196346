#include "host/catalog.hpp"

#include "host/error.hpp"

namespace {

octile::CatalogEntry entry(int64_t index) {
  if (index < 0 || index >= octile_kernel_count()) return {};
  return octile::catalog()[index];
}

}  // namespace

const char* octile_last_error(void) { return octile::last_error; }
const char* octile_version(void) { return octile::kVersion; }
int32_t octile_cuda_version(void) { return CUDART_VERSION; }
int64_t octile_kernel_count(void) { return static_cast<int64_t>(octile::catalog().size()); }
const char* octile_kernel_name(int64_t index) { return entry(index).name; }
const char* octile_kernel_family(int64_t index) { return entry(index).family; }
const char* octile_kernel_manifest(int64_t index) { return entry(index).manifest; }
