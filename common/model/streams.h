#ifndef ANYSHARD_COMMON_MODEL_STREAMS_H_
#define ANYSHARD_COMMON_MODEL_STREAMS_H_

#include <cstdint>

namespace anyshard::model {

inline constexpr int64_t kMaxStreams = 8;       // That are mixed.
inline constexpr int64_t kMaxKeptStreams = 32;  // See DepthAttention.

// The residual may be several streams, which all start as the embedding. Then a
// connection comes before each branch. One more makes the head's input, which
// is otherwise their mean.
struct StreamsSpec {
  int64_t count = 1;
  // The rest is for HyperConnection.
  int rounds = 0;  // Of Sinkhorn's scaling of the mixing matrix.
  float epsilon = 0;

  // For reading, for adding, and for mixing.
  constexpr int64_t weights() const { return count * (2 + count); }
};

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_STREAMS_H_
