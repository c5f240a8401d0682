// How the fast kernels read an E4M3 cache.

#ifndef ANYSHARD_KERNELS_CACHE_READING_H_
#define ANYSHARD_KERNELS_CACHE_READING_H_

#include "kernels/operands.h"

namespace anyshard {

// Moved into the fields of an F16, a code has its value divided by this,
// subnormals included. Kernels compute with that, and make up for it once.
inline constexpr float kE4M3OverF16 = 256;

// What takes the keys and values that kernels read back to those that were
// stored.
inline CacheScales ReadingScales(const CacheView& cache, CacheScales scales) {
  if (cache.dtype != DType::kE4M3) return {};
  return {scales.key * kE4M3OverF16, scales.value * kE4M3OverF16};
}

}  // namespace anyshard

#endif  // ANYSHARD_KERNELS_CACHE_READING_H_
