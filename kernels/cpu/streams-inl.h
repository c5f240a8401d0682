// Hyper-connections, one token at a time.

#ifndef ANYSHARD_KERNELS_CPU_STREAMS_INL_H_
#define ANYSHARD_KERNELS_CPU_STREAMS_INL_H_

#include "kernels/cpu/rows-inl.h"
#include "kernels/sinkhorn.h"

HWY_BEFORE_NAMESPACE();
namespace anyshard::cpu {
inline namespace HWY_NAMESPACE {

inline void MakeMixingMatrix(const model::StreamsSpec& spec, float* matrix) {
  const auto n = static_cast<int>(spec.count);
  for (float* row = matrix; row < matrix + spec.count * n; row += n) {
    const float peak = *std::max_element(row, row + n);
    for (int j = 0; j < n; ++j)
      row[j] = hn::GetLane(ExpOfNonPositive(Splat(row[j] - peak)));
    DivideBySum(row, n, 1, 0);
    for (int j = 0; j < n; ++j) row[j] += spec.epsilon;
  }
  for (int round = 0; round < spec.rounds; ++round) {
    for (int64_t i = 0; round > 0 && i < n; ++i)
      DivideBySum(matrix + i * n, n, 1, spec.epsilon);
    for (int j = 0; j < n; ++j) DivideBySum(matrix + j, n, n, spec.epsilon);
  }
}

inline void RunRow(const ops::ReadStreams& args, int64_t row) {
  const int64_t n = args.spec.count;
  const int64_t width = args.out.columns;
  const float* streams = args.streams.Row<float>(row);
  float* weights = args.weights.Row<float>(row);
  const float inverse_norm = 1 / std::sqrt(SumOfSquares(streams, n * width) /
                                               static_cast<float>(n * width) +
                                           args.norm_epsilon);
  for (int64_t i = 0; i < args.spec.weights(); ++i) {
    const float logit =
        weights[i] * inverse_norm *
            args.scales.Row<float>(0)[std::min<int64_t>(i / n, 2)] +
        args.bases.Row<float>(0)[i];
    const float sigmoid = hn::GetLane(Sigmoid(Splat(logit)));
    weights[i] = i < n       ? sigmoid + args.spec.epsilon
                 : i < 2 * n ? 2 * sigmoid
                             : logit;
  }
  MakeMixingMatrix(args.spec, weights + 2 * n);

  for (int64_t at = 0; at < width; at += kLanes) {
    Floats sum = hn::Zero(kF);
    for (int64_t i = 0; i < n; ++i)
      sum = Fma(Splat(weights[i]),
                LoadSome(streams + i * width + at, width - at), sum);
    StoreSome(sum, width - at, args.out.Row<float>(row) + at);
  }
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

}  // namespace HWY_NAMESPACE
}  // namespace anyshard::cpu
HWY_AFTER_NAMESPACE();

#endif  // ANYSHARD_KERNELS_CPU_STREAMS_INL_H_
