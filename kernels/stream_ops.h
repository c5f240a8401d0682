// The operations on a residual of several streams, which lie side by side in a
// token's row. See ops.h.

#ifndef ANYSHARD_KERNELS_STREAM_OPS_H_
#define ANYSHARD_KERNELS_STREAM_OPS_H_

#include <cstdint>

#include "common/model/streams.h"
#include "kernels/operands.h"

namespace anyshard::ops {

// Makes a branch's input from the n streams of the residual.
//
// `weights` comes with the product of the streams and a matrix. It is divided
// by their RMS norm, and its first n, its next n and its last n * n values are
// each multiplied by one of the three `scales`. With the `bases` added, they
// become
//   sigmoid + epsilon: the weights of the streams in `out`;
//   2 * sigmoid: each stream's share of the branch's result;
//   the mixing matrix: a softmax of each row plus epsilon, whose columns are
//     then divided by their sums plus epsilon. Each further round does the same
//     to the rows and then to the columns.
// `weights` may have only the first n, and `out` is optional.
struct ReadStreams {
  model::StreamsSpec spec;
  View streams;  // [tokens, n * hidden]
  float norm_epsilon = 0;
  View scales, bases, weights, out;

  Signature signature() const { return {"ReadStreams", streams}; }
};

// Stream j becomes share[j] * result + the sum over i of matrix[i][j] * stream
// i, with the `weights` that ReadStreams left.
struct WriteStreams {
  int64_t count = 0;
  View weights, result, streams;

  Signature signature() const { return {"WriteStreams", streams}; }
};

// out = the sum over i of weights[i] * stream i. Without weights, their mean.
struct SumStreams {
  View weights, streams, out;

  Signature signature() const { return {"SumStreams", streams}; }
};

// Stream i gains factor * sigmoid(logits[i]) * value.
struct AddToStreams {
  View logits;
  float factor = 1;
  View value, streams;

  Signature signature() const { return {"AddToStreams", streams}; }
};

// Each stream and its key get an RMS norm, with their own columns of the two
// weights. With d the dot product of both over the root of their width, out[i]
// is the root of max(|d|, 1e-6) with the sign of d.
struct MatchStreams {
  View streams, keys, stream_weight, key_weight;
  float epsilon = 0;
  View out;  // [tokens, streams]

  Signature signature() const { return {"MatchStreams", streams}; }
};

// Scores each stream by the dot product of `query` with its RMS norm, and
// averages the streams themselves by the softmax of that.
struct AttendToStreams {
  View streams;  // At most kMaxKeptStreams.
  View norm_weight, query;
  float epsilon = 0;
  View out;

  Signature signature() const { return {"AttendToStreams", streams}; }
};

}  // namespace anyshard::ops

#endif  // ANYSHARD_KERNELS_STREAM_OPS_H_
