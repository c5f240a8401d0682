// The emulator itself is not instrumented, for speed. It tells AddressSanitizer
// about its memory if the program has it.

#ifndef ANYSHARD_TOOLS_CUDA_EMULATOR_RED_ZONES_H_
#define ANYSHARD_TOOLS_CUDA_EMULATOR_RED_ZONES_H_

#include <cstddef>
#include <cstdint>

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
[[gnu::weak]] void __asan_poison_memory_region(const volatile void*, size_t);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void*, size_t);
}
// NOLINTEND(readability-identifier-naming)

namespace anyshard::emulator {

inline void Poison(const void* address, size_t bytes) {
  if (__asan_poison_memory_region != nullptr)
    __asan_poison_memory_region(address, bytes);
}

inline void Unpoison(const void* address, size_t bytes) {
  if (__asan_unpoison_memory_region != nullptr)
    __asan_unpoison_memory_region(address, bytes);
}

// Writes what is NaN in every floating-point type, and far too big for an
// index.
inline void FillWithGarbage(void* address, size_t bytes) {
  constexpr uint64_t kGarbage = 0x7fff7fff7fff7fff;
  auto* out = static_cast<unsigned char*>(address);
  size_t i = 0;
  for (; i + 8 <= bytes; i += 8) __builtin_memcpy(out + i, &kGarbage, 8);
  for (; i < bytes; ++i) out[i] = i % 2 == 0 ? 0xff : 0x7f;
}

}  // namespace anyshard::emulator

#endif  // ANYSHARD_TOOLS_CUDA_EMULATOR_RED_ZONES_H_
