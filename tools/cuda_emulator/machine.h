// The state behind the stand-ins for the runtime, cuBLAS and NCCL.

#ifndef ANYSHARD_TOOLS_CUDA_EMULATOR_MACHINE_H_
#define ANYSHARD_TOOLS_CUDA_EMULATOR_MACHINE_H_

#include <cuda_runtime_api.h>

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "tools/cuda_emulator/address_space.h"
#include "tools/cuda_emulator/emulator.h"

// Returns the error of a step of a runtime call.
#define EMULATOR_TRY(...)                                                  \
  do {                                                                     \
    if (const cudaError_t failure = (__VA_ARGS__); failure != cudaSuccess) \
      return failure;                                                      \
  } while (false)

namespace anyshard::emulator {

class Stream;

// The objects that a kind of handle stands for. A stale handle finds none,
// since none is given out twice. Thread-safe.
template <typename Handle, typename T>
class Handles {
 public:
  Handle Add(std::shared_ptr<T> object) {
    static std::atomic<uintptr_t> next = 0x1000;
    const auto handle = reinterpret_cast<Handle>(next += 16);
    const std::lock_guard lock(mutex_);
    objects_[handle] = std::move(object);
    return handle;
  }
  std::shared_ptr<T> Find(Handle handle) {
    const std::lock_guard lock(mutex_);
    const auto found = objects_.find(handle);
    return found == objects_.end() ? nullptr : found->second;
  }
  std::shared_ptr<T> Remove(Handle handle) {
    const std::lock_guard lock(mutex_);
    auto node = objects_.extract(handle);
    return node ? std::move(node.mapped()) : nullptr;
  }

 private:
  std::mutex mutex_;
  std::map<Handle, std::shared_ptr<T>> objects_;
};

struct Device {
  void Count(int64_t Counters::*counter, int64_t amount = 1) {
    const std::lock_guard lock(mutex);
    counters.*counter += amount;
  }

  int ordinal = 0;
  int physical = 0;  // Its number without CUDA_VISIBLE_DEVICES.
  // After a kernel's fault, work is dropped and every call fails.
  std::atomic<cudaError_t> sticky_error = cudaSuccess;
  std::atomic<uint64_t> kernels_run = 0;
  std::shared_ptr<Stream> default_stream;

  std::mutex mutex;
  Counters counters;
  std::map<const void*, int> dynamic_shared_limits;  // By kernel.
  // With destroyed ones that may still have work.
  std::vector<std::shared_ptr<Stream>> streams;
};

struct Machine {
  static Machine& Get();

  // Why no call can work, if so.
  cudaError_t Unavailable() const;

  Options options;
  std::vector<std::unique_ptr<Device>> devices;  // The visible ones.
  AddressSpace memory;
  Handles<cudaStream_t, Stream> streams;
};

// Gives the calling thread's device, if it is in working order.
cudaError_t Enter(Device*& device);

std::string Format(const char* format, ...)
    __attribute__((format(printf, 1, 2)));
// Prints `reason` and keeps it for LastDiagnosis.
void Diagnose(const std::string& reason);
// Makes `error` this thread's last one, and returns it.
cudaError_t Report(cudaError_t error);
// Does both.
cudaError_t Refuse(cudaError_t error, const std::string& reason);

// Whether one allocation on `device` has all these bytes.
bool IsDeviceMemory(const Device& device, const void* address, size_t bytes);

// Writes the counters to the folder in ANYSHARD_EMULATOR_COUNTERS, if any.
void PublishCounters(Device& device);

}  // namespace anyshard::emulator

#endif  // ANYSHARD_TOOLS_CUDA_EMULATOR_MACHINE_H_
