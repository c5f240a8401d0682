// What a kernel's thread asks of the emulator. A misuse ends the kernel and
// leaves a sticky error on the device.

#ifndef ANYSHARD_TOOLS_CUDA_EMULATOR_INCLUDE_EMULATED_THREAD_H_
#define ANYSHARD_TOOLS_CUDA_EMULATOR_INCLUDE_EMULATED_THREAD_H_

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

// This model of thread-local storage costs no call in a loaded module.
#define ANYSHARD_PER_THREAD __thread __attribute__((tls_model("initial-exec")))

extern ANYSHARD_PER_THREAD uint3 threadIdx;
extern ANYSHARD_PER_THREAD uint3 blockIdx;
extern ANYSHARD_PER_THREAD uint3 blockDim;
extern ANYSHARD_PER_THREAD uint3 gridDim;

namespace anyshard::emulator {

inline constexpr int kWarpLanes = 32;
inline constexpr uint32_t kWholeWarp = 0xffffffff;

extern ANYSHARD_PER_THREAD int current_lane;

// Ends the kernel, for a reason in the manner of printf.
[[noreturn]] void Fault(cudaError_t error, const char* format, ...)
    __attribute__((format(printf, 2, 3)));

// Waits for the whole block. Returns how many threads voted.
int Barrier(bool vote, const char* file, int line);

struct WarpInstruction {
  const char* name;
  // Needs all 32 lanes, none of which has returned, on one line of source.
  bool aligned;
  // Called once, when the lanes in `mask` have all arrived with their operands.
  void (*execute)(void* const* operands, uint32_t mask);
};
void JoinWarp(const WarpInstruction& instruction, uint32_t mask, void* operands,
              int line = 0);

uint64_t Shuffle(uint32_t mask, uint64_t value, int source_lane);
uint32_t Ballot(uint32_t mask, bool vote);
// The lanes that gave the same value.
uint32_t Match(uint32_t mask, uint64_t value);
enum class Reduction { kSum, kMin, kMax, kAnd, kOr, kXor };
int64_t Reduce(uint32_t mask, int64_t value, Reduction reduction);
void SyncWarp(uint32_t mask);

enum class MmaType { kF16, kBf16, kInt8 };
struct MmaOperands {
  uint32_t a[4];
  uint32_t b[2];
  uint32_t d[4];
};
void WarpMma(MmaType type, MmaOperands& operands, int line);

struct MatrixLoad {
  uint16_t row[8];  // What this lane's address holds.
  uint32_t out[4];
};
void WarpLoadMatrices(bool transposed, MatrixLoad& operands, int line);

void* DynamicSharedMemory();
void* StaticSharedMemory(const void* key, size_t bytes, size_t alignment);
// Each faults unless `bytes` at `address` are aligned and in that space.
void RequireShared(const char* instruction, const void* address, size_t bytes);
void RequireGlobal(const char* instruction, const void* address, size_t bytes);

// `shared` holds garbage from now until the wait that covers this copy.
void StartCopy(void* shared, const uint4& data, int bytes);
void CommitCopyGroup();
void WaitForCopyGroups(int pending);

}  // namespace anyshard::emulator

#endif  // ANYSHARD_TOOLS_CUDA_EMULATOR_INCLUDE_EMULATED_THREAD_H_
