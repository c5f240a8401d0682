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

double Softplus(double x) {
  return std::max(x, 0.0) + std::log1p(std::exp(-std::fabs(x)));
}

// Takes one token into the state, [dim][value_dim], of one value head.
void Step(const ops::DeltaRule& args, int64_t row, int64_t head,
          Vector& state) {
  const Heads& heads = args.heads;
  const int64_t key_heads = heads.kv().size();
  const int64_t key_head =
      (heads.queries.begin + head) / heads.group - heads.kv().begin;
  const Vector query =
      OfUnitLength(GetRow(HeadOf(args.qkv, key_head, heads.dim), row));
  const Vector key = OfUnitLength(
      GetRow(HeadOf(args.qkv, key_heads + key_head, heads.dim), row));
  const View values =
      args.qkv.Columns({2 * key_heads * heads.dim, args.qkv.columns});
  const double decay = std::exp(
      -std::exp(Get(args.decay_log, 0, head)) *
      Softplus(Get(args.a, row, head) + Get(args.decay_bias, 0, head)));
  const double rate = Sigmoid(Get(args.b, row, head));
  for (double& value : state) value *= decay;
  for (int64_t j = 0; j < args.value_dim; ++j) {
    const int64_t column = head * args.value_dim + j;
    double error = Get(values, row, column);
    for (int64_t i = 0; i < heads.dim; ++i)
      error -= state[i * args.value_dim + j] * key[i];
    double out = 0;
    for (int64_t i = 0; i < heads.dim; ++i) {
      state[i * args.value_dim + j] += key[i] * rate * error;
      out += state[i * args.value_dim + j] * query[i];
    }
    Set(args.out, row, column, out / std::sqrt(heads.dim));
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
        double sum = 0;
        for (int64_t tap = 0; tap < args.weights.columns; ++tap)
          sum += Get(args.weights, i, tap) * window[tap * channels + i];
        Set(args.x, row, i, Silu(sum));
      }
      window.erase(window.begin(), window.begin() + channels);
    }
    SetRow(args.state, chunk.slot, window);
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
