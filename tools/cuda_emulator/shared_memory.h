#ifndef ANYSHARD_TOOLS_CUDA_EMULATOR_SHARED_MEMORY_H_
#define ANYSHARD_TOOLS_CUDA_EMULATOR_SHARED_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <vector>

namespace anyshard::emulator {

// The limits of sm_86, the smallest of the supported GPUs.
inline constexpr size_t kDefaultSharedBytes = 48 << 10;
inline constexpr size_t kMaxSharedBytes = 99 << 10;

// The shared memory of the block that is running, with a red zone around the
// dynamic part and each variable.
class SharedMemory {
 public:
  SharedMemory();
  ~SharedMemory();

  // `limit` bounds the dynamic part and the variables together.
  void StartKernel(size_t dynamic_bytes, size_t limit);
  void StartBlock();

  void* dynamic() const { return parts_[0].address; }
  void* Variable(const void* key, size_t bytes, size_t alignment);
  bool Contains(const void* address) const {
    return reinterpret_cast<uintptr_t>(address) -
               reinterpret_cast<uintptr_t>(space_.data()) <
           space_.size();
  }

 private:
  struct Part {
    const void* key;
    std::byte* address;
    size_t bytes;
  };

  void* Add(const void* key, size_t bytes, size_t alignment);

  std::vector<std::byte> space_;
  std::vector<Part> parts_;
  size_t limit_ = 0;
};

}  // namespace anyshard::emulator

#endif  // ANYSHARD_TOOLS_CUDA_EMULATOR_SHARED_MEMORY_H_
