#ifndef ANYSHARD_TOOLS_CUDA_EMULATOR_GRID_H_
#define ANYSHARD_TOOLS_CUDA_EMULATOR_GRID_H_

#include <cuda_runtime_api.h>

#include <cstdint>
#include <string>
#include <vector>

namespace anyshard::emulator {

inline constexpr int kMaxBlockThreads = 1024;

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t dynamic_shared_bytes;
  size_t shared_limit;
  void (*run)(const void* closure);
  std::vector<std::max_align_t> closure;
};

struct GridResult {
  cudaError_t error = cudaSuccess;
  std::string reason;
};

// Runs the blocks one after another on the calling thread. A thread runs until
// it has to wait, and a warp until it meets a barrier, so that each gets as far
// ahead of the others as it ever could. `seed` decides every order.
GridResult RunGrid(const Grid& grid, uint64_t seed);

}  // namespace anyshard::emulator

#endif  // ANYSHARD_TOOLS_CUDA_EMULATOR_GRID_H_
