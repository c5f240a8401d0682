// Norms, the residual and gates.

#include <algorithm>

#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/launchers.h"
#include "kernels/cuda/reduce.cuh"

namespace anyshard::cuda {
namespace {

constexpr int kBatch = 4;  // Loads that a thread has in flight.
constexpr int kMaxThreads = 1024;

// A block for each row. Its size, and so the order of its sums, depends on the
// width alone.
LaunchShape WholeRows(View x) {
  const int64_t threads = RoundUp(CeilDiv(x.columns, kBatch), kLanes);
  return {Extent(x.columns > 0 ? x.rows : 0),
          Extent(std::min<int64_t>(threads, kMaxThreads))};
}

// Blocks along y share a row.
LaunchShape PartsOfRows(View x) {
  constexpr int64_t kThreads = 256, kMaxParts = 1024;
  return {{Extent(x.rows),
           Extent(std::min(CeilDiv(x.columns, kBatch * kThreads), kMaxParts))},
          Extent(std::min(RoundUp(x.columns, kLanes), kThreads))};
}

// Calls use(i, load(i)) for this thread's columns, in rising order. Loads come
// in batches, since the compiler must assume that `use` overwrites their
// source.
template <typename Load, typename Use>
__device__ __forceinline__ void ForColumns(int64_t width, Load load, Use use) {
  const int columns = static_cast<int>(width);
  const int threads = blockDim.x;
  for (int first = blockIdx.y * kBatch * threads + threadIdx.x; first < columns;
       first += gridDim.y * kBatch * threads) {
    decltype(load(0)) loaded[kBatch] = {};
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      if (first + j * threads < columns) loaded[j] = load(first + j * threads);
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      if (first + j * threads < columns) use(first + j * threads, loaded[j]);
    }
  }
}

__device__ __forceinline__ float MeanOf(float own_sum, int64_t columns) {
  return BlockReduce(own_sum, Plus()) / static_cast<float>(columns);
}

// `squares` is the sum over this thread's columns of `x`.
__device__ __forceinline__ void Normalize(const float* x, float squares,
                                          const NextNorm& norm) {
  const float scale =
      1 / sqrtf(MeanOf(squares, norm.out.columns) + norm.epsilon);
  const float* weight = Row(norm.weight, 0);
  float* out = Row(norm.out, blockIdx.x);
  ForColumns(
      norm.out.columns, [&](int i) { return x[i] * scale * weight[i]; },
      [&](int i, float value) { out[i] = value; });
}

__global__ void GatherRowsKernel(View x, View indices, View out) {
  const auto* from = Row<uint32_t>(x, Record<int32_t>(indices, blockIdx.x));
  auto* to = Row<uint32_t>(out, blockIdx.x);
  ForColumns(
      out.columns, [&](int i) { return from[i]; },
      [&](int i, uint32_t bits) { to[i] = bits; });
}

__global__ void __launch_bounds__(kMaxThreads)
    RmsNormKernel(View x, NextNorm norm) {
  const float* row = Row(x, blockIdx.x);
  float squares = 0;
  ForColumns(
      x.columns, [&](int i) { return row[i]; },
      [&](int, float value) { squares = fmaf(value, value, squares); });
  Normalize(row, squares, norm);
}

__global__ void __launch_bounds__(kMaxThreads)
    LayerNormKernel(View x, View weight, View bias, float epsilon, View out) {
  const float* row = Row(x, blockIdx.x);
  float sum = 0;
  ForColumns(
      x.columns, [&](int i) { return row[i]; },
      [&](int, float value) { sum += value; });
  const float mean = MeanOf(sum, x.columns);
  const auto centred = [&](int i) { return row[i] - mean; };
  float squares = 0;
  ForColumns(x.columns, centred,
             [&](int, float value) { squares = fmaf(value, value, squares); });
  const float scale = 1 / sqrtf(MeanOf(squares, x.columns) + epsilon);
  ForColumns(x.columns, centred, [&](int i, float value) {
    Row(out, blockIdx.x)[i] =
        fmaf(value * scale, Row(weight, 0)[i], Row(bias, 0)[i]);
  });
}

template <typename Sum>
__global__ void __launch_bounds__(kMaxThreads)
    AddToResidualKernel(View sum, View bias, View residual, View overflows,
                        NextNorm next) {
  const Sum* sums = Row<Sum>(sum, blockIdx.x);
  const float* biases = Row(bias, 0);
  float* row = Row(residual, blockIdx.x);
  float squares = 0;
  int outside = 0;
  ForColumns(
      sum.columns,
      [&](int i) {
        if constexpr (std::is_same_v<Sum, double>)
          outside += !(fabs(sums[i]) < kSumLimit);
        const auto branch = static_cast<float>(sums[i]);
        return row[i] + (biases != nullptr ? branch + biases[i] : branch);
      },
      [&](int i, float value) {
        row[i] = value;
        squares = fmaf(value, value, squares);
      });
  if (outside > 0) atomicAdd(&Record<int32_t>(overflows, 0), outside);
  if (next.weight.address != nullptr) Normalize(row, squares, next);
}

// out = activation(gate) * x
__global__ void GateKernel(Activation activation, View gate, View x, View out) {
  const float* gates = Row(gate, blockIdx.x);
  const float* from = Row(x, blockIdx.x);
  float* to = Row(out, blockIdx.x);
  const int step = gate.columns == 1 ? 0 : 1;
  ForColumns(
      x.columns, [&](int i) { return make_float2(gates[i * step], from[i]); },
      [&](int i, float2 both) {
        float factor = both.x;
        if (activation == Activation::kSigmoid) factor = Sigmoid(factor);
        if (activation == Activation::kSilu) factor = Silu(factor);
        to[i] = factor * both.y;
      });
}

}  // namespace

cudaError_t Enqueue(const Queue& queue, const ops::GatherRows& args) {
  return Launch(GatherRowsKernel, PartsOfRows(args.out), queue.stream, args.x,
                args.indices, args.out);
}

cudaError_t Enqueue(const Queue& queue, const ops::RmsNorm& args) {
  return Launch(RmsNormKernel, WholeRows(args.x), queue.stream, args.x,
                NextNorm{args.weight, args.epsilon, args.out});
}

cudaError_t Enqueue(const Queue& queue, const ops::LayerNorm& args) {
  return Launch(LayerNormKernel, WholeRows(args.x), queue.stream, args.x,
                args.weight, args.bias, args.epsilon, args.out);
}

cudaError_t Enqueue(const Queue& queue, const ops::AddToResidual& args) {
  return Launch(args.sum.dtype == DType::kF64 ? AddToResidualKernel<double>
                                              : AddToResidualKernel<float>,
                WholeRows(args.sum), queue.stream, args.sum, args.bias,
                args.residual, args.overflows, args.next);
}

cudaError_t Enqueue(const Queue& queue, const ops::SiluGate& args) {
  const Range gate = {0, args.out.columns};
  return Launch(GateKernel, PartsOfRows(args.out), queue.stream,
                Activation::kSilu, args.gate_up.Columns(gate),
                args.gate_up.Columns(gate.Shifted(args.out.columns)), args.out);
}

cudaError_t Enqueue(const Queue& queue, const ops::Gate& args) {
  return Launch(GateKernel, PartsOfRows(args.x), queue.stream, args.activation,
                args.gate, args.x, args.x);
}

}  // namespace anyshard::cuda
