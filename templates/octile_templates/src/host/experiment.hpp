#pragma once
#include <cstdlib>
inline int experiment(const char* name, int usual) {
  const char* t = std::getenv(name);
  return t ? std::atoi(t) : usual;
}
