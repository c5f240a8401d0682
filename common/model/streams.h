#ifndef ANYSHARD_COMMON_MODEL_STREAMS_H_
#define ANYSHARD_COMMON_MODEL_STREAMS_H_

#include <cstdint>

namespace anyshard::model {

inline constexpr int64_t kMaxStreams = 8;

// Hyper-connections. The residual is several streams, which all start as the
// embedding, and whose mean goes to the head. Each branch reads a weighted sum
// of them, and mixes them as it adds its result. It finds those weights in them
// too.
struct StreamsSpec {
  int64_t count = 1;
  int rounds = 0;  // Of Sinkhorn's scaling of the mixing matrix.
  float epsilon = 0;

  // For reading, for adding, and for mixing.
  constexpr int64_t weights() const { return count * (2 + count); }
};

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_STREAMS_H_
