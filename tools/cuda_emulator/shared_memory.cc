#include "tools/cuda_emulator/shared_memory.h"

#include <emulated_thread.h>

#include <algorithm>

#include "tools/cuda_emulator/red_zones.h"

namespace anyshard::emulator {
namespace {

constexpr size_t kRedZoneBytes = 8 << 10;
constexpr size_t kMaxVariables = 64;

}  // namespace

SharedMemory::SharedMemory()
    : space_(kMaxSharedBytes + (kMaxVariables + 3) * 2 * kRedZoneBytes) {
  Poison(space_.data(), space_.size());
}

SharedMemory::~SharedMemory() { Unpoison(space_.data(), space_.size()); }

void SharedMemory::StartKernel(size_t dynamic_bytes, size_t limit) {
  for (const Part& part : parts_) Poison(part.address, part.bytes);
  parts_.clear();
  limit_ = limit;
  Add(nullptr, dynamic_bytes, 16);
}

void SharedMemory::StartBlock() {
  for (const Part& part : parts_) FillWithGarbage(part.address, part.bytes);
}

void* SharedMemory::Variable(const void* key, size_t bytes, size_t alignment) {
  for (const Part& part : parts_) {
    if (part.key == key) return part.address;
  }
  size_t total = bytes;
  for (const Part& part : parts_) total += part.bytes;
  if (total > limit_ || total - parts_[0].bytes > kDefaultSharedBytes ||
      parts_.size() > kMaxVariables) {
    Fault(cudaErrorLaunchFailure,
          "%zu variables and the dynamic part take %zu bytes of shared memory, "
          "which is too much",
          parts_.size(), total);
  }
  void* address = Add(key, bytes, alignment);
  FillWithGarbage(address, bytes);
  return address;
}

void* SharedMemory::Add(const void* key, size_t bytes, size_t alignment) {
  std::byte* address =
      kRedZoneBytes + (parts_.empty()
                           ? space_.data()
                           : parts_.back().address + parts_.back().bytes);
  // No better aligned than promised, except that a red zone ends on 8 bytes.
  alignment = std::max<size_t>(alignment, 8);
  address +=
      (alignment - reinterpret_cast<uintptr_t>(address)) % (2 * alignment);
  Unpoison(address, bytes);
  parts_.push_back({key, address, bytes});
  return address;
}

}  // namespace anyshard::emulator
