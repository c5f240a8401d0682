#include <algorithm>
#include <cmath>

#include "kernels/reference/reference_ops.h"
#include "kernels/reference/values.h"

namespace anyshard::reference {
namespace {

Vector StateOf(View state, const ChunkInfo& chunk) {
  return chunk.position == 0 ? Vector(state.columns)
                             : GetRow(state, chunk.slot);
}

Vector OfUnitLength(Vector x) {
  const double length = std::sqrt(Dot(x, x, {0, std::ssize(x)}) + 1e-6);
  for (double& value : x) value /= length;
  return x;
}

// Takes one token into the state, [dim][value_dim], of one value head.
void Step(const ops::DeltaRule& args, int64_t row, int64_t head,
          Vector& state) {
  const Heads& heads = args.heads;
  const int64_t key_heads = heads.kv().size();
  const int64_t key_head =
      (heads.queries.begin + head) / heads.group - heads.kv().begin;
  Vector query = GetRow(HeadOf(args.qkv, key_head, heads.dim), row);
  Vector key = GetRow(HeadOf(args.qkv, key_heads + key_head, heads.dim), row);
  if (!args.skip) {
    query = OfUnitLength(query);
    key = OfUnitLength(key);
  }
  const View values =
      args.qkv.Columns({2 * key_heads * heads.dim, args.qkv.columns});
  const double rate =
      args.skip
          ? Softplus(Get(args.a, row, head) + Get(args.decay_bias, 0, head))
          : Sigmoid(Get(args.b, row, head));
  for (int64_t i = 0; i < std::ssize(state); ++i) {
    state[i] *= args.decays ? Get(args.decays, row,
                                  head * heads.dim + i / args.value_dim)
                            : std::exp(-std::exp(Get(args.decay_log, 0, head)) *
                                       Softplus(Get(args.a, row, head) +
                                                Get(args.decay_bias, 0, head)));
  }
  for (int64_t j = 0; j < args.value_dim; ++j) {
    const int64_t column = head * args.value_dim + j;
    double error = Get(values, row, column);
    for (int64_t i = 0; !args.skip && i < heads.dim; ++i)
      error -= state[i * args.value_dim + j] * key[i];
    double out = 0;
    for (int64_t i = 0; i < heads.dim; ++i) {
      state[i * args.value_dim + j] += key[i] * rate * error;
      out += state[i * args.value_dim + j] * query[i];
    }
    Set(args.out, row, column,
        args.skip ? out + Get(args.skip, 0, head) * error
                  : out / std::sqrt(heads.dim));
  }
  state = Rounded(state);
}

}  // namespace

// State is [tap][channel], oldest first.
void Execute(const ops::Convolve& args) {
  const int64_t channels = args.x.columns;
  for (int64_t c = 0; c < args.chunks.rows; ++c) {
    const ChunkInfo chunk = args.chunks.Record<ChunkInfo>(c);
    Vector window = StateOf(args.state, chunk);
    for (int64_t row = chunk.first_token;
         row < chunk.first_token + chunk.tokens; ++row) {
      for (const double value : GetRow(args.x, row)) window.push_back(value);
      for (int64_t i = 0; i < channels; ++i) {
        double sum = args.bias ? Get(args.bias, 0, i) : 0;
        for (int64_t tap = 0; tap < args.weights.columns; ++tap)
          sum += Get(args.weights, i, tap) * window[tap * channels + i];
        Set(args.x, row, i, Silu(sum));
      }
      window.erase(window.begin(), window.begin() + channels);
    }
    SetRow(args.state, chunk.slot, window);
  }
}

void Execute(const ops::Decay& args) {
  for (int64_t row = 0; row < args.x.rows; ++row) {
    for (int64_t i = 0; i < args.x.columns; ++i) {
      const double y = Get(args.x, row, i) + Get(args.bias, 0, i);
      const double rate =
          std::exp(Get(args.log, 0, i * args.log.columns / args.x.columns));
      Set(args.x, row, i,
          std::exp(args.floor < 0 ? args.floor * Sigmoid(rate * y)
                                  : -rate * Softplus(y)));
    }
  }
}

// State is the sum of the weighted keys, and then that of the weights. With
// logits as small as those of tests, no peak need be taken off.
void Execute(const ops::PoolKeys& args) {
  const int64_t width = args.keys.columns;
  const int64_t ahead = args.overlaps ? width / 2 : 0;
  for (int64_t c = 0; c < args.chunks.rows; ++c) {
    const ChunkInfo chunk = args.chunks.Record<ChunkInfo>(c);
    Vector sums = StateOf(args.state, chunk);
    for (int64_t t = 0; t < chunk.tokens; ++t) {
      const int64_t row = chunk.first_token + t;
      const int64_t place = (chunk.position + t) % args.pool;
      for (int64_t i = 0; i < width; ++i) {
        const double weight =
            std::exp((args.gates ? Get(args.gates, row, i) : 0) +
                     (args.bias ? Get(args.bias, place, i) : 0));
        sums[i] += weight * Get(args.keys, row, i);
        sums[width + i] += weight;
      }
      if (place < args.pool - 1) continue;
      for (int64_t i = ahead; i < width; ++i)
        Set(args.keys, row, i, sums[i] / sums[width + i]);
      Vector next(sums.size());
      for (const int64_t first : {int64_t{0}, width})
        std::copy_n(sums.begin() + first, ahead, next.begin() + first + ahead);
      sums = next;
    }
    SetRow(args.state, chunk.slot, sums);
  }
}

void Execute(const ops::DeltaRule& args) {
  for (int64_t c = 0; c < args.chunks.rows; ++c) {
    const ChunkInfo chunk = args.chunks.Record<ChunkInfo>(c);
    for (int64_t head = 0; head < args.heads.queries.size(); ++head) {
      const View stored =
          HeadOf(args.state, head, args.heads.dim * args.value_dim);
      Vector state = StateOf(stored, chunk);
      for (int64_t i = 0; i < chunk.tokens; ++i)
        Step(args, chunk.first_token + i, head, state);
      SetRow(stored, chunk.slot, state);
    }
  }
}

}  // namespace anyshard::reference
