// Every instance of this build. The generator renders the definitions.
#pragma once

#include <vector>

namespace octile {

struct CatalogEntry {
  const char* name;
  const char* family;
  const char* manifest;  // a JSON object
};

const std::vector<CatalogEntry>& catalog();

extern const char kVersion[];

}  // namespace octile
