// The streams of a residual. All kernels have a block along x for each token.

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

__device__ __forceinline__ void SoftmaxOfFew(float* x, int count) {
  float peak = x[0];
  for (int i = 1; i < count; ++i) peak = fmaxf(peak, x[i]);
  for (int i = 0; i < count; ++i) x[i] = expf(x[i] - peak);
  DivideBySum(x, count, 1, 0);
}

// One channel of the streams, each times weight(i).
template <typename Weight>
__device__ __forceinline__ float SumOfChannel(const float* channel, int count,
                                              int width, Weight weight) {
  float sum = 0;
  for (int i = 0; i < count; ++i)
    sum = fmaf(weight(i), channel[i * width], sum);
  return sum;
}

// The sum of term(i) below `count`, by the whole block.
template <typename Term>
__device__ __forceinline__ float SumInBlock(int count, Term term) {
  float sum = 0;
  for (int i = threadIdx.x; i < count; i += kStreamThreads) sum += term(i);
  return BlockReduce(sum, Plus());
}

__device__ __forceinline__ float InverseRms(const float* x, int count,
                                            float epsilon) {
  const float squares = SumInBlock(count, [&](int i) { return x[i] * x[i]; });
  return 1 / sqrtf(squares / static_cast<float>(count) + epsilon);
}

// By the first warp, with a lane for each row and then for each column.
__device__ __forceinline__ void MakeMixingMatrix(const model::StreamsSpec& spec,
                                                 float* matrix) {
  const int n = static_cast<int>(spec.count);
  const bool works = Lane() < n;
  float* row = matrix + (works ? Lane() * n : 0);
  if (works) {
    SoftmaxOfFew(row, n);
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
  const int width = static_cast<int>(args.streams.columns) / n;
  const int own = threadIdx.x;
  const bool has_weight = own < args.weights.columns;
  const float* streams = Row(args.streams, blockIdx.x);
  const float inverse_norm = InverseRms(streams, n * width, args.norm_epsilon);
  if (has_weight) {
    const float logit = Row(args.weights, blockIdx.x)[own] * inverse_norm *
                            Row(args.scales, 0)[min(own / n, 2)] +
                        Row(args.bases, 0)[own];
    weights[own] = own < n       ? Sigmoid(logit) + args.spec.epsilon
                   : own < 2 * n ? 2 * Sigmoid(logit)
                                 : logit;
  }
  __syncthreads();
  if (Warp() == 0 && args.weights.columns > n)
    MakeMixingMatrix(args.spec, weights + 2 * n);
  for (int at = own; at < args.out.columns; at += kStreamThreads)
    Row(args.out, blockIdx.x)[at] =
        SumOfChannel(streams + at, n, width, [&](int i) { return weights[i]; });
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

__global__ void SumStreamsKernel(ops::SumStreams args) {
  const int width = static_cast<int>(args.out.columns);
  const int count = static_cast<int>(args.streams.columns) / width;
  const int at = blockIdx.y * kStreamThreads + threadIdx.x;
  if (at >= width) return;
  const float* weights = Row(args.weights, blockIdx.x);
  Row(args.out, blockIdx.x)[at] = SumOfChannel(
      Row(args.streams, blockIdx.x) + at, count, width, [&](int i) {
        return weights != nullptr ? weights[i] : 1 / static_cast<float>(count);
      });
}

__global__ void AddToStreamsKernel(ops::AddToStreams args) {
  const int width = static_cast<int>(args.value.columns);
  const int at = blockIdx.y * kStreamThreads + threadIdx.x;
  if (at >= width) return;
  const float value = Row(args.value, blockIdx.x)[at];
  for (int i = 0; i < args.logits.columns; ++i) {
    float& x = Row(args.streams, blockIdx.x)[i * width + at];
    x = fmaf(args.factor * Sigmoid(Row(args.logits, blockIdx.x)[i]), value, x);
  }
}

// Blocks along y take the streams.
__global__ void __launch_bounds__(kStreamThreads)
    MatchStreamsKernel(ops::MatchStreams args) {
  const int width = static_cast<int>(args.streams.columns / args.out.columns);
  const int first = blockIdx.y * width;
  const float* stream = Row(args.streams, blockIdx.x) + first;
  const float* key = Row(args.keys, blockIdx.x) + first;
  float dot = SumInBlock(width, [&](int i) {
    return stream[i] * Row(args.stream_weight, 0)[first + i] * key[i] *
           Row(args.key_weight, 0)[first + i];
  });
  dot *= InverseRms(stream, width, args.epsilon);
  dot *=
      InverseRms(key, width, args.epsilon) / sqrtf(static_cast<float>(width));
  if (threadIdx.x == 0)
    Row(args.out, blockIdx.x)[blockIdx.y] =
        copysignf(sqrtf(fabsf(dot) < 1e-6F ? 1e-6F : fabsf(dot)), dot);
}

__global__ void __launch_bounds__(kStreamThreads)
    AttendToStreamsKernel(ops::AttendToStreams args) {
  struct Shared {
    float weights[model::kMaxKeptStreams];
  };
  float* weights = StaticShared<Shared>().weights;
  const int width = static_cast<int>(args.out.columns);
  const int count = static_cast<int>(args.streams.columns) / width;
  const float* streams = Row(args.streams, blockIdx.x);
  for (int s = 0; s < count; ++s) {
    const float* stream = streams + s * width;
    float score = SumInBlock(width, [&](int i) {
      return stream[i] * Row(args.norm_weight, 0)[i] * Row(args.query, 0)[i];
    });
    score *= InverseRms(stream, width, args.epsilon);
    if (threadIdx.x == 0) weights[s] = score;
  }
  if (threadIdx.x == 0) SoftmaxOfFew(weights, count);
  __syncthreads();
  for (int at = threadIdx.x; at < width; at += kStreamThreads)
    Row(args.out, blockIdx.x)[at] = SumOfChannel(
        streams + at, count, width, [&](int i) { return weights[i]; });
}

LaunchShape ThreadPerChannel(View x) {
  return {{Extent(x.rows), Extent(CeilDiv(x.columns, kStreamThreads))},
          kStreamThreads};
}

}  // namespace

cudaError_t Enqueue(const Queue& queue, const ops::ReadStreams& args) {
  return Launch(ReadStreamsKernel, {Extent(args.streams.rows), kStreamThreads},
                queue.stream, args);
}

cudaError_t Enqueue(const Queue& queue, const ops::WriteStreams& args) {
  return Launch(WriteStreamsKernel, ThreadPerChannel(args.result), queue.stream,
                args);
}

cudaError_t Enqueue(const Queue& queue, const ops::SumStreams& args) {
  return Launch(SumStreamsKernel, ThreadPerChannel(args.out), queue.stream,
                args);
}

cudaError_t Enqueue(const Queue& queue, const ops::AddToStreams& args) {
  return Launch(AddToStreamsKernel, ThreadPerChannel(args.value), queue.stream,
                args);
}

cudaError_t Enqueue(const Queue& queue, const ops::MatchStreams& args) {
  return Launch(
      MatchStreamsKernel,
      {{Extent(args.out.rows), Extent(args.out.columns)}, kStreamThreads},
      queue.stream, args);
}

cudaError_t Enqueue(const Queue& queue, const ops::AttendToStreams& args) {
  return Launch(AttendToStreamsKernel, {Extent(args.out.rows), kStreamThreads},
                queue.stream, args);
}

}  // namespace anyshard::cuda
