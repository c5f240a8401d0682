// What both ends of the wire agree on, and conversions to the program's types.

#ifndef ANYSHARD_COMMON_NET_CONVERSIONS_H_
#define ANYSHARD_COMMON_NET_CONVERSIONS_H_

#include <chrono>

#include "anyshard/v1/cluster.pb.h"
#include "common/base/dtype.h"
#include "common/base/range.h"

namespace anyshard::net {

inline constexpr std::chrono::milliseconds kHeartbeatInterval{250};

// Logits are computed and consumed this many rows at a time.
inline constexpr int64_t kLogitRows = 64;

// Alternatives that can go with a token's score.
inline constexpr int kMaxAlternatives = 20;

inline Range FromWire(const v1::Span& span) {
  return {span.begin(), span.end()};
}

inline v1::Span ToWire(Range range) {
  v1::Span span;
  span.set_begin(range.begin);
  span.set_end(range.end);
  return span;
}

inline int TokenCount(const v1::Chunk& chunk) {
  return std::max(1, chunk.tokens_size());
}

inline DType CacheDType(const v1::Numerics& numerics) {
  return numerics.float32() ? DType::kF32 : DType::kF16;
}

}  // namespace anyshard::net

#endif  // ANYSHARD_COMMON_NET_CONVERSIONS_H_
