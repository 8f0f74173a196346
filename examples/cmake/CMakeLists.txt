# cmake -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.18)
project(octile_example C)

find_package(octile 0.1 REQUIRED)

# The example's own use of CUDA: it allocates and copies. FindCUDAToolkit does as well, but does not
# find NVIDIA's wheels.
set(cuda_hints $ENV{CUDA_HOME} /usr/local/cuda)
find_path(CUDA_INCLUDE cuda_runtime_api.h HINTS ${cuda_hints} PATH_SUFFIXES include REQUIRED)
find_library(CUDART cudart_static HINTS ${cuda_hints} PATH_SUFFIXES lib64 lib REQUIRED)
include_directories(SYSTEM ${CUDA_INCLUDE})

add_executable(example ../c/main.c)
target_link_libraries(example PRIVATE octile::octile ${CUDART} dl rt pthread m)

foreach(name moe int4)
  add_executable(${name} ../c/${name}.c)
  target_link_libraries(${name} PRIVATE octile::octile ${CUDART} dl rt pthread m)
endforeach()

# The static library brings the CUDA runtime with it.
add_executable(example_static ../c/main.c)
target_link_libraries(example_static PRIVATE octile::octile_static)
