#ifndef ANYSHARD_COORDINATOR_FRONTEND_SIZE_CLASS_H_
#define ANYSHARD_COORDINATOR_FRONTEND_SIZE_CLASS_H_

#include <cstdint>

#include "common/base/units.h"

namespace anyshard::frontend {

// Work on a request takes time in proportion to its bytes: milliseconds, tenths
// of a second, or seconds. Each class has threads of its own, so that nothing
// waits behind requests that are far larger.
inline constexpr int kSizeClasses = 3;

inline constexpr int SizeClassOf(int64_t bytes) {
  return bytes <= 32 * kKiB ? 0 : bytes <= kMiB ? 1 : 2;
}

}  // namespace anyshard::frontend

#endif  // ANYSHARD_COORDINATOR_FRONTEND_SIZE_CLASS_H_
