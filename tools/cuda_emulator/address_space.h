#ifndef ANYSHARD_TOOLS_CUDA_EMULATOR_ADDRESS_SPACE_H_
#define ANYSHARD_TOOLS_CUDA_EMULATOR_ADDRESS_SPACE_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>

namespace anyshard::emulator {

struct Allocation {
  static constexpr int kPinned = -1;

  std::byte* address;
  size_t bytes;
  int device;  // An ordinal, or kPinned.

  bool Holds(const void* start, size_t count) const {
    const size_t offset = static_cast<const std::byte*>(start) - address;
    return offset <= bytes && count <= bytes - offset;
  }
};

// All device and pinned memory. Each allocation starts as garbage between red
// zones and guard pages, and its addresses are never used again. Thread-safe.
//
// Touching device memory faults, except on a thread that holds an Access for
// that device. On a CPU without protection keys, any thread's Access opens a
// device's memory to all.
class AddressSpace {
 public:
  static constexpr size_t kAlignment = 256;

  class Access {
   public:
    Access(AddressSpace& space, int device);
    Access(const Access&) = delete;
    Access& operator=(const Access&) = delete;
    ~Access();

   private:
    AddressSpace& space_;
    int device_;
    int rights_ = 0;
  };

  AddressSpace() = default;
  ~AddressSpace();

  // Null if the host has no more.
  void* Allocate(size_t bytes, int device);
  void Free(const Allocation& allocation);
  // The allocation in whose pages or guards `address` lies.
  std::optional<Allocation> Find(const void* address);

 private:
  void CountAccess(int device, int change);

  std::mutex mutex_;
  std::map<uintptr_t, Allocation> allocations_;  // By the end of their guards.
  std::map<int, int> accesses_;  // By device, where it has no key.
};

}  // namespace anyshard::emulator

#endif  // ANYSHARD_TOOLS_CUDA_EMULATOR_ADDRESS_SPACE_H_
