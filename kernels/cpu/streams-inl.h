// The streams of a residual, one token at a time.

#ifndef ANYSHARD_KERNELS_CPU_STREAMS_INL_H_
#define ANYSHARD_KERNELS_CPU_STREAMS_INL_H_

#include "kernels/cpu/rows-inl.h"
#include "kernels/sinkhorn.h"

HWY_BEFORE_NAMESPACE();
namespace anyshard::cpu {
inline namespace HWY_NAMESPACE {

inline void SoftmaxOfFew(float* x, int count) {
  const float peak = *std::max_element(x, x + count);
  for (int i = 0; i < count; ++i)
    x[i] = hn::GetLane(ExpOfNonPositive(Splat(x[i] - peak)));
  DivideBySum(x, count, 1, 0);
}

inline void MakeMixingMatrix(const model::StreamsSpec& spec, float* matrix) {
  const auto n = static_cast<int>(spec.count);
  for (float* row = matrix; row < matrix + spec.count * n; row += n) {
    SoftmaxOfFew(row, n);
    for (int j = 0; j < n; ++j) row[j] += spec.epsilon;
  }
  for (int round = 0; round < spec.rounds; ++round) {
    for (int64_t i = 0; round > 0 && i < n; ++i)
      DivideBySum(matrix + i * n, n, 1, spec.epsilon);
    for (int j = 0; j < n; ++j) DivideBySum(matrix + j, n, n, spec.epsilon);
  }
}

// Without `weights`, all have the weight `alike`.
inline void SumStreams(const float* weights, float alike, const float* streams,
                       int64_t count, int64_t width, float* out) {
  for (int64_t at = 0; at < width; at += kLanes) {
    Floats sum = hn::Zero(kF);
    for (int64_t i = 0; i < count; ++i)
      sum = Fma(Splat(weights != nullptr ? weights[i] : alike),
                LoadSome(streams + i * width + at, width - at), sum);
    StoreSome(sum, width - at, out + at);
  }
}

inline float InverseRms(const float* x, int64_t count, float epsilon) {
  return 1 / std::sqrt(SumOfSquares(x, count) / static_cast<float>(count) +
                       epsilon);
}

inline void RunRow(const ops::ReadStreams& args, int64_t row) {
  const int64_t n = args.spec.count;
  const int64_t width = args.streams.columns / n;
  const float* streams = args.streams.Row<float>(row);
  float* weights = args.weights.Row<float>(row);
  const float inverse_norm = InverseRms(streams, n * width, args.norm_epsilon);
  for (int64_t i = 0; i < args.weights.columns; ++i) {
    const float logit =
        weights[i] * inverse_norm *
            args.scales.Row<float>(0)[std::min<int64_t>(i / n, 2)] +
        args.bases.Row<float>(0)[i];
    const float sigmoid = hn::GetLane(Sigmoid(Splat(logit)));
    weights[i] = i < n       ? sigmoid + args.spec.epsilon
                 : i < 2 * n ? 2 * sigmoid
                             : logit;
  }
  if (args.weights.columns > n) MakeMixingMatrix(args.spec, weights + 2 * n);
  if (args.out)
    SumStreams(weights, 0, streams, n, width, args.out.Row<float>(row));
}

inline void RunRow(const ops::WriteStreams& args, int64_t row) {
  const int64_t n = args.count;
  const int64_t width = args.result.columns;
  const float* shares = args.weights.Row<float>(row) + n;
  const float* matrix = shares + n;
  float* streams = args.streams.Row<float>(row);
  for (int64_t at = 0; at < width; at += kLanes) {
    const int64_t left = width - at;
    Floats before[model::kMaxStreams];
    for (int64_t i = 0; i < n; ++i)
      before[i] = LoadSome(streams + i * width + at, left);
    const Floats result = LoadSome(args.result.Row<float>(row) + at, left);
    for (int64_t j = 0; j < n; ++j) {
      Floats sum = hn::Mul(result, Splat(shares[j]));
      for (int64_t i = 0; i < n; ++i)
        sum = Fma(Splat(matrix[i * n + j]), before[i], sum);
      StoreSome(sum, left, streams + j * width + at);
    }
  }
}

inline void RunRow(const ops::SumStreams& args, int64_t row) {
  const int64_t count = args.streams.columns / args.out.columns;
  SumStreams(args.weights.Row<float>(row), 1 / static_cast<float>(count),
             args.streams.Row<float>(row), count, args.out.columns,
             args.out.Row<float>(row));
}

inline void RunRow(const ops::AddToStreams& args, int64_t row) {
  const int64_t width = args.value.columns;
  const float* value = args.value.Row<float>(row);
  for (int64_t i = 0; i < args.logits.columns; ++i) {
    const Floats share =
        TimesSigmoid(Splat(args.factor), Splat(args.logits.Row<float>(row)[i]));
    float* stream = args.streams.Row<float>(row) + i * width;
    for (int64_t at = 0; at < width; at += kLanes)
      StoreSome(Fma(share, LoadSome(value + at, width - at),
                    LoadSome(stream + at, width - at)),
                width - at, stream + at);
  }
}

// The sum of x * a * b * c, where `c` is optional.
inline float SumOfProducts(const float* x, const float* a, const float* b,
                           const float* c, int64_t count) {
  return SumAlong(count, [&](Floats sum, int64_t i) HWY_ATTR {
    Floats rest =
        hn::Mul(LoadSome(a + i, count - i), LoadSome(b + i, count - i));
    if (c != nullptr) rest = hn::Mul(rest, LoadSome(c + i, count - i));
    return Fma(LoadSome(x + i, count - i), rest, sum);
  });
}

inline void RunRow(const ops::MatchStreams& args, int64_t row) {
  const int64_t width = args.streams.columns / args.out.columns;
  for (int64_t i = 0; i < args.out.columns; ++i) {
    const float* stream = args.streams.Row<float>(row) + i * width;
    const float* key = args.keys.Row<float>(row) + i * width;
    const float dot =
        SumOfProducts(stream, args.stream_weight.Row<float>(0) + i * width,
                      args.key_weight.Row<float>(0) + i * width, key, width) *
        InverseRms(stream, width, args.epsilon) *
        InverseRms(key, width, args.epsilon) /
        std::sqrt(static_cast<float>(width));
    args.out.Row<float>(row)[i] =
        std::copysign(std::sqrt(std::max(std::fabs(dot), 1e-6F)), dot);
  }
}

inline void RunRow(const ops::AttendToStreams& args, int64_t row) {
  const int64_t width = args.out.columns;
  const int64_t count = args.streams.columns / width;
  const float* streams = args.streams.Row<float>(row);
  float weights[model::kMaxKeptStreams] = {};
  for (int64_t i = 0; i < count; ++i) {
    const float* stream = streams + i * width;
    weights[i] = SumOfProducts(stream, args.norm_weight.Row<float>(0),
                               args.query.Row<float>(0), nullptr, width) *
                 InverseRms(stream, width, args.epsilon);
  }
  SoftmaxOfFew(weights, static_cast<int>(count));
  SumStreams(weights, 0, streams, count, width, args.out.Row<float>(row));
}

}  // namespace HWY_NAMESPACE
}  // namespace anyshard::cpu
HWY_AFTER_NAMESPACE();

#endif  // ANYSHARD_KERNELS_CPU_STREAMS_INL_H_
