// Operations with state. Channels, and the columns of a state, do not meet each
// other, so vectors run across them.

#ifndef ANYSHARD_KERNELS_CPU_RECURRENT_INL_H_
#define ANYSHARD_KERNELS_CPU_RECURRENT_INL_H_

#include "kernels/cpu/kernel_set.h"
#include "kernels/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace anyshard::cpu {
inline namespace HWY_NAMESPACE {

// A slot's state is [tap][channel], oldest first.
inline void Convolve(const ops::Convolve& args, Range channels) {
  const int64_t last = args.weights.columns - 1;
  const int64_t count = channels.size();
  const int64_t pitch = args.x.columns;
  alignas(64) float weights[kMaxTaps][kConvolvedChannels];
  for (int64_t i = 0; i < RoundUp(count, kLanes); ++i) {
    for (int64_t tap = 0; tap <= last; ++tap)
      weights[tap][i] =
          i < count ? args.weights.Row<float>(channels.begin + i)[tap] : 0;
  }
  for (int64_t c = 0; c < args.chunks.rows; ++c) {
    const ChunkInfo& chunk = args.chunks.Record<ChunkInfo>(c);
    float* past =
        last > 0 ? args.state.Row<float>(chunk.slot) + channels.begin : nullptr;
    for (int64_t tap = 0; chunk.position == 0 && tap < last; ++tap)
      std::fill_n(past + tap * pitch, count, 0.0F);
    for (int64_t t = 0; t < chunk.tokens; ++t) {
      float* x = args.x.Row<float>(chunk.first_token + t) + channels.begin;
      for (int64_t i = 0; i < count; i += kLanes) {
        Floats sum =
            args.bias ? LoadSome(args.bias.Row<float>(0) + channels.begin + i,
                                 count - i)
                      : hn::Zero(kF);
        for (int64_t tap = 0; tap <= last; ++tap) {
          const Floats value =
              LoadSome((tap < last ? past + tap * pitch : x) + i, count - i);
          sum = Fma(LoadFloats(&weights[tap][i]), value, sum);
          if (tap > 0)
            StoreSome(value, count - i, past + (tap - 1) * pitch + i);
        }
        StoreSome(Silu(sum), count - i, x + i);
      }
    }
  }
}

// A head's state is cut into strips of this many columns, each [dim][column],
// which stay in the first cache while a few tokens pass.
inline constexpr int kStripVectors = 4;
inline constexpr int64_t kStripColumns = kStripVectors * kLanes;
inline constexpr int64_t kStripTokens = 16;

inline float Exp(float x) {
  const float power = hn::GetLane(ExpOfNonPositive(Splat(-std::fabs(x))));
  return x > 0 ? 1 / power : power;
}

inline void RunRow(const ops::Decay& args, int64_t row) {
  for (int64_t head = 0; head < args.log.columns; ++head) {
    const int64_t dim = args.x.columns / args.log.columns;
    const Floats rate = Splat(Exp(args.log.Row<float>(0)[head]));
    const float* bias = args.bias.Row<float>(0) + head * dim;
    float* x = args.x.Row<float>(row) + head * dim;
    for (int64_t i = 0; i < dim; i += kLanes) {
      const Floats y =
          hn::Add(LoadSome(x + i, dim - i), LoadSome(bias + i, dim - i));
      const Floats log = args.floor < 0
                             ? TimesSigmoid(Splat(args.floor), hn::Mul(rate, y))
                             : hn::Mul(hn::Neg(rate), Softplus(y));
      StoreSome(ExpOfNonPositive(log), dim - i, x + i);
    }
  }
}

// A softmax average that takes its terms one by one. In a slot's state, each of
// the three has a value for every channel.
struct RunningAverage {
  void Add(Floats logit, Floats value) {
    const Floats higher = hn::IfThenElse(hn::Gt(logit, peak), logit, peak);
    const Floats kept = ExpOfNonPositive(hn::Sub(peak, higher));
    const Floats weight = ExpOfNonPositive(hn::Sub(logit, higher));
    peak = higher;
    total = Fma(total, kept, weight);
    sum = Fma(sum, kept, hn::Mul(value, weight));
  }

  Floats peak, total, sum;
};

// `channels` are those of the result.
inline void PoolKeys(const ops::PoolKeys& args, const ChunkInfo& chunk,
                     Range channels) {
  const int64_t width = args.keys.columns;
  const int halves = args.overlaps ? 2 : 1;
  const RunningAverage empty = {Splat(std::numeric_limits<float>::lowest()),
                                hn::Zero(kF), hn::Zero(kF)};
  for (int64_t first = channels.begin; first < channels.end; first += kLanes) {
    const int64_t left = channels.end - first;
    const int64_t columns[2] = {first + (args.overlaps ? width / 2 : 0), first};
    float* state = args.state.Row<float>(chunk.slot);
    RunningAverage averages[2] = {empty, empty};  // Of this pool, and the next.
    for (int h = 0; chunk.position > 0 && h < halves; ++h) {
      const float* at = state + columns[h];
      averages[h] = {LoadSome(at, left), LoadSome(at + width, left),
                     LoadSome(at + 2 * width, left)};
    }
    for (int64_t t = 0; t < chunk.tokens; ++t) {
      const int64_t row = chunk.first_token + t;
      const int64_t place = (chunk.position + t) % args.pool;
      for (int h = 0; h < halves; ++h) {
        const auto load = [&](View view, int64_t at) HWY_ATTR {
          return view ? LoadSome(view.Row<float>(at) + columns[h], left)
                      : hn::Zero(kF);
        };
        averages[h].Add(hn::Add(load(args.gates, row), load(args.bias, place)),
                        load(args.keys, row));
      }
      if (place < args.pool - 1) continue;
      StoreSome(hn::Div(averages[0].sum, averages[0].total), left,
                args.keys.Row<float>(row) + columns[0]);
      averages[0] = averages[1];
      averages[1] = empty;
    }
    for (int h = 0; h < halves; ++h) {
      float* at = state + columns[h];
      StoreSome(averages[h].peak, left, at);
      StoreSome(averages[h].total, left, at + width);
      StoreSome(averages[h].sum, left, at + 2 * width);
    }
  }
}

// What one token does to one head.
struct DeltaStep {
  const float* query;
  const float* key;
  float query_scale;
  float key_scale;
  float decay;
  float rate;
  const float* decays;  // Of each row, if they differ. Then `decay` is one.
  const float* skip;    // Only under Mamba's rule.
};

inline void PlanSteps(const ops::DeltaRule& args, Range tokens, int64_t head,
                      DeltaStep* steps) {
  const Heads& heads = args.heads;
  alignas(64) float decays[kStripTokens] = {};
  alignas(64) float rates[kStripTokens] = {};
  for (int64_t t = 0; t < tokens.size(); ++t) {
    if (!args.skip) rates[t] = args.b.Row<float>(tokens.begin + t)[head];
    if (args.decays) continue;
    decays[t] = args.a.Row<float>(tokens.begin + t)[head] +
                args.decay_bias.Row<float>(0)[head];
  }
  const Floats speed =
      Splat(args.decays ? 0 : -Exp(args.decay_log.Row<float>(0)[head]));
  for (int64_t t = 0; t < tokens.size(); t += kLanes) {
    const Floats interval = Softplus(LoadFloats(decays + t));
    StoreFloats(ExpOfNonPositive(hn::Mul(speed, interval)), decays + t);
    StoreFloats(args.skip ? interval : Sigmoid(LoadFloats(rates + t)),
                rates + t);
  }

  const int64_t key_head =
      (heads.queries.begin + head) / heads.group - heads.kv().begin;
  const auto inverse_length = [&](const float* x) {
    return 1 / std::sqrt(SumOfSquares(x, heads.dim) + 1e-6F);
  };
  for (int64_t t = 0; t < tokens.size(); ++t) {
    const float* query =
        args.qkv.Row<float>(tokens.begin + t) + key_head * heads.dim;
    const float* key = query + heads.kv().size() * heads.dim;
    if (args.skip) {
      steps[t] = {query,     key,      1,       1,
                  decays[t], rates[t], nullptr, args.skip.Row<float>(0) + head};
      continue;
    }
    steps[t] = {
        query,
        key,
        inverse_length(query) / std::sqrt(static_cast<float>(heads.dim)),
        inverse_length(key),
        decays[t],
        rates[t],
        args.decays
            ? args.decays.Row<float>(tokens.begin + t) + head * heads.dim
            : nullptr,
        nullptr};
  }
}

// Queries and keys are used as they are, and their scales applied to the sums.
HWY_INLINE void StepStrip(const DeltaStep& step, int64_t dim, int64_t width,
                          const float* value, float* strip, float* out) {
  Floats sums[kStripVectors];
  ANYSHARD_UNROLL
  for (Floats& sum : sums) sum = hn::Zero(kF);
  for (int64_t i = 0; step.skip == nullptr && i < dim; ++i) {
    const Floats key = Splat(
        step.decays != nullptr ? step.key[i] * step.decays[i] : step.key[i]);
    ANYSHARD_UNROLL
    for (int v = 0; v < kStripVectors; ++v)
      sums[v] =
          Fma(LoadSome(strip + i * width + v * kLanes, width - v * kLanes), key,
              sums[v]);
  }
  Floats changes[kStripVectors];
  ANYSHARD_UNROLL
  for (int v = 0; v < kStripVectors; ++v) {
    const Floats error = Fma(sums[v], Splat(-step.decay * step.key_scale),
                             LoadSome(value + v * kLanes, width - v * kLanes));
    changes[v] = hn::Mul(error, Splat(step.rate * step.key_scale));
    sums[v] = hn::Zero(kF);
  }
  for (int64_t i = 0; i < dim; ++i) {
    const Floats decay =
        Splat(step.decays != nullptr ? step.decays[i] : step.decay);
    const Floats key = Splat(step.key[i]);
    const Floats query = Splat(step.query[i]);
    ANYSHARD_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      float* at = strip + i * width + v * kLanes;
      const Floats state = Fma(
          changes[v], key, hn::Mul(LoadSome(at, width - v * kLanes), decay));
      StoreSome(state, width - v * kLanes, at);
      sums[v] = Fma(state, query, sums[v]);
    }
  }
  ANYSHARD_UNROLL
  for (int v = 0; v < kStripVectors; ++v) {
    const int64_t left = width - v * kLanes;
    StoreSome(step.skip != nullptr ? Fma(LoadSome(value + v * kLanes, left),
                                         Splat(*step.skip), sums[v])
                                   : hn::Mul(sums[v], Splat(step.query_scale)),
              left, out + v * kLanes);
  }
}

inline void DeltaRule(const ops::DeltaRule& args, const ChunkInfo& chunk,
                      int64_t head) {
  const int64_t dim = args.heads.dim;
  const int64_t values = 2 * args.heads.kv().size() * dim;
  float* state =
      args.state.Row<float>(chunk.slot) + head * dim * args.value_dim;
  if (chunk.position == 0) std::fill_n(state, dim * args.value_dim, 0.0F);
  const Range all = Range{0, chunk.tokens}.Shifted(chunk.first_token);
  for (int64_t first = all.begin; first < all.end; first += kStripTokens) {
    const Range tokens = all.Intersect({first, first + kStripTokens});
    DeltaStep steps[kStripTokens];
    PlanSteps(args, tokens, head, steps);
    for (int64_t column = 0; column < args.value_dim; column += kStripColumns) {
      const int64_t width = args.value_dim - column;
      for (int64_t t = tokens.begin; t < tokens.end; ++t) {
        const int64_t at = head * args.value_dim + column;
        const float* value = args.qkv.Row<float>(t) + values + at;
        float* out = args.out.Row<float>(t) + at;
        // A constant width takes the branches out of the loops.
        if (width >= kStripColumns) {
          StepStrip(steps[t - first], dim, kStripColumns, value,
                    state + column * dim, out);
        } else {
          StepStrip(steps[t - first], dim, width, value, state + column * dim,
                    out);
        }
      }
    }
  }
}

}  // namespace HWY_NAMESPACE
}  // namespace anyshard::cpu
HWY_AFTER_NAMESPACE();

#endif  // ANYSHARD_KERNELS_CPU_RECURRENT_INL_H_
