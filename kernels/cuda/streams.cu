// Hyper-connections. Both kernels have a block along x for each token.

#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/launchers.h"
#include "kernels/cuda/reduce.cuh"
#include "kernels/sinkhorn.h"

namespace anyshard::cuda {
namespace {

constexpr int kStreamThreads = 256;
constexpr int kMostWeights = model::StreamsSpec{model::kMaxStreams}.weights();
static_assert(kMostWeights <= kStreamThreads);

// By the first warp, with a lane for each row and then for each column.
__device__ __forceinline__ void MakeMixingMatrix(const model::StreamsSpec& spec,
                                                 float* matrix) {
  const int n = static_cast<int>(spec.count);
  const bool works = Lane() < n;
  float* row = matrix + (works ? Lane() * n : 0);
  if (works) {
    float peak = row[0];
    for (int j = 1; j < n; ++j) peak = fmaxf(peak, row[j]);
    for (int j = 0; j < n; ++j) row[j] = expf(row[j] - peak);
    DivideBySum(row, n, 1, 0);
    for (int j = 0; j < n; ++j) row[j] += spec.epsilon;
  }
  for (int round = 0; round < spec.rounds; ++round) {
    if (works && round > 0) DivideBySum(row, n, 1, spec.epsilon);
    __syncwarp();
    if (works) DivideBySum(matrix + Lane(), n, n, spec.epsilon);
    __syncwarp();
  }
}

__global__ void __launch_bounds__(kStreamThreads)
    ReadStreamsKernel(ops::ReadStreams args) {
  struct Shared {
    float weights[kMostWeights];
  };
  float* weights = StaticShared<Shared>().weights;
  const int n = static_cast<int>(args.spec.count);
  const int width = static_cast<int>(args.out.columns);
  const int own = threadIdx.x;
  const bool has_weight = own < args.weights.columns;
  const float* streams = Row(args.streams, blockIdx.x);
  float squares = 0;
  for (int i = own; i < n * width; i += kStreamThreads)
    squares = fmaf(streams[i], streams[i], squares);
  const float inverse_norm =
      1 / sqrtf(BlockReduce(squares, Plus()) / static_cast<float>(n * width) +
                args.norm_epsilon);
  if (has_weight) {
    const float logit = Row(args.weights, blockIdx.x)[own] * inverse_norm *
                            Row(args.scales, 0)[min(own / n, 2)] +
                        Row(args.bases, 0)[own];
    weights[own] = own < n       ? Sigmoid(logit) + args.spec.epsilon
                   : own < 2 * n ? 2 * Sigmoid(logit)
                                 : logit;
  }
  __syncthreads();
  if (Warp() == 0) MakeMixingMatrix(args.spec, weights + 2 * n);
  for (int at = own; at < width; at += kStreamThreads) {
    float sum = 0;
    for (int i = 0; i < n; ++i)
      sum = fmaf(weights[i], streams[i * width + at], sum);
    Row(args.out, blockIdx.x)[at] = sum;
  }
  __syncthreads();
  if (has_weight) Row(args.weights, blockIdx.x)[own] = weights[own];
}

// A thread for each channel.
__global__ void WriteStreamsKernel(ops::WriteStreams args) {
  const int n = static_cast<int>(args.count);
  const int width = static_cast<int>(args.result.columns);
  const int at = blockIdx.y * kStreamThreads + threadIdx.x;
  if (at >= width) return;
  const float* shares = Row(args.weights, blockIdx.x) + n;
  const float* matrix = shares + n;
  float* streams = Row(args.streams, blockIdx.x) + at;
  float before[model::kMaxStreams];
#pragma unroll
  for (int i = 0; i < model::kMaxStreams; ++i)
    before[i] = i < n ? streams[i * width] : 0;
  const float result = Row(args.result, blockIdx.x)[at];
  for (int j = 0; j < n; ++j) {
    float sum = result * shares[j];
#pragma unroll
    for (int i = 0; i < model::kMaxStreams; ++i) {
      if (i < n) sum = fmaf(matrix[i * n + j], before[i], sum);
    }
    streams[j * width] = sum;
  }
}

}  // namespace

cudaError_t Enqueue(const Queue& queue, const ops::ReadStreams& args) {
  return Launch(ReadStreamsKernel, {Extent(args.out.rows), kStreamThreads},
                queue.stream, args);
}

cudaError_t Enqueue(const Queue& queue, const ops::WriteStreams& args) {
  return Launch(WriteStreamsKernel,
                {{Extent(args.result.rows),
                  Extent(CeilDiv(args.result.columns, kStreamThreads))},
                 kStreamThreads},
                queue.stream, args);
}

}  // namespace anyshard::cuda
