#ifndef ANYSHARD_COORDINATOR_TEXT_JINJA_LIMITS_H_
#define ANYSHARD_COORDINATOR_TEXT_JINJA_LIMITS_H_

#include <cstdint>

#include "common/base/units.h"

namespace anyshard::jinja {

// The longest published templates have a few tens of kilobytes.
inline constexpr int64_t kMaxTemplateBytes = 1 * kMiB;

// Of tags and expressions in a template. Each operator of a chain counts.
inline constexpr int kMaxNesting = 256;

// Of tags, expressions, macro calls and values together, while rendering. At
// this depth, or at kMaxNesting, an optimized build needs 512 KiB of stack.
inline constexpr int kMaxDepth = 1024;

// A step is a tag, an expression, an item visited, or kBytesPerStep of text.
inline constexpr int64_t kMaxSteps = 100'000'000;
inline constexpr int64_t kBytesPerStep = 8;

// All the values of one rendering, its input included.
inline constexpr int64_t kMaxMemoryBytes = 512 * kMiB;

// The output, and any one string.
inline constexpr int64_t kMaxTextBytes = 64 * kMiB;

// The items of a range(), as in Jinja's sandbox.
inline constexpr int64_t kMaxRange = 100'000;

}  // namespace anyshard::jinja

#endif  // ANYSHARD_COORDINATOR_TEXT_JINJA_LIMITS_H_
