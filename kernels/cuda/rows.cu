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
      norm.out.columns,
      [&](int i) {
        return weight != nullptr ? x[i] * scale * weight[i] : x[i] * scale;
      },
      [&](int i, float value) { out[i] = value; });
}

__global__ void GatherRowsKernel(View x, View indices, View out) {
  const auto* from = Row<uint32_t>(x, Record<int32_t>(indices, blockIdx.x));
  auto* to = Row<uint32_t>(out, blockIdx.x);
  ForColumns(
      out.columns, [&](int i) { return from[i]; },
      [&](int i, uint32_t bits) { to[i] = bits; });
}

// Blocks along z take the runs. `norm.out` is as wide as one.
__global__ void __launch_bounds__(kMaxThreads)
    RmsNormKernel(View x, NextNorm norm) {
  const int64_t first = blockIdx.z * norm.out.columns;
  const float* row = Row(x, blockIdx.x) + first;
  norm.out.address = Row(norm.out, 0) + first;
  if (norm.weight.columns > norm.out.columns)
    norm.weight.address = Row(norm.weight, 0) + first;
  float squares = 0;
  ForColumns(
      norm.out.columns, [&](int i) { return row[i]; },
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
  const float* biases = Row(bias, blockIdx.x);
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

__global__ void GateKernel(Activation activation, View gate, View x) {
  const float* gates = Row(gate, blockIdx.x);
  float* row = Row(x, blockIdx.x);
  const int run = static_cast<int>(x.columns) / static_cast<int>(gate.columns);
  ForColumns(
      x.columns, [&](int i) { return make_float2(gates[i / run], row[i]); },
      [&](int i, float2 both) {
        float factor = both.x;
        if (activation == Activation::kSigmoid) factor = Sigmoid(factor);
        if (activation == Activation::kSilu) factor = Silu(factor);
        if (activation == Activation::kRootSoftplus)
          factor = sqrtf(Softplus(factor));
        row[i] = factor * both.y;
      });
}

// Unlike fminf, this keeps NaN.
__device__ __forceinline__ float AtMost(float x, float limit) {
  return x > limit ? limit : x;
}

__device__ __forceinline__ float Capped(float x, float cap) {
  return cap > 0 ? cap * tanhf(x / cap) : x;
}

__global__ void SquaredReluKernel(View x, View out) {
  ForColumns(
      x.columns, [&](int i) { return Row(x, blockIdx.x)[i]; },
      [&](int i, float value) {
        Row(out, blockIdx.x)[i] = value < 0 ? 0 : value * value;
      });
}

__global__ void GluKernel(ops::Glu args) {
  const model::GluSpec& spec = args.spec;
  const int step = args.interleaved ? 2 : 1;
  const float* gates = Row(args.gate_up, blockIdx.x);
  const float* ups = gates + (args.interleaved ? 1 : args.out.columns);
  float* out = Row(args.out, blockIdx.x);
  ForColumns(
      args.out.columns,
      [&](int i) { return make_float2(gates[i * step], ups[i * step]); },
      [&](int i, float2 both) {
        const float gate = AtMost(both.x, spec.gate_limit);
        const float slope = spec.cubic != 0
                                ? fmaf(gate * spec.cubic, gate, spec.slope)
                                : spec.slope;
        const float up = -AtMost(-AtMost(both.y, spec.up_limit), spec.up_limit);
        out[i] = AtMost(Capped(gate, spec.gate_cap) / (1 + expf(-gate * slope)),
                        spec.activation_limit) *
                 (Capped(up, spec.up_cap) + spec.up_offset);
      });
}

// Replaces each of the block's columns of `x` by change(index, value).
template <typename Change>
__device__ __forceinline__ void ChangeRow(View x, Change change) {
  float* row = Row(x, blockIdx.x);
  ForColumns(
      x.columns, [&](int i) { return row[i]; },
      [&](int i, float value) { row[i] = change(i, value); });
}

__global__ void ScaleKernel(ops::Scale args) {
  float factor = args.factor;
  if (args.positions.address != nullptr) {
    const int periods =
        Record<int32_t>(args.positions, blockIdx.x) / args.period;
    factor *= 1 + args.growth * logf(static_cast<float>(1 + periods));
  }
  ChangeRow(args.x, [&](int, float value) { return value * factor; });
}

__global__ void SoftCapKernel(View x, float cap) {
  ChangeRow(x, [&](int, float value) { return Capped(value, cap); });
}

__global__ void MixRowsKernel(ops::MixRows args) {
  const int32_t* indices = Row<int32_t>(args.indices, blockIdx.x);
  const float* weights = Row(args.weights, blockIdx.x);
  ForColumns(
      args.out.columns,
      [&](int i) {
        float sum = 0;
        for (int j = 0; j < args.indices.columns; ++j)
          sum = fmaf(weights[j], Row(args.x, indices[j])[i], sum);
        return sum;
      },
      [&](int i, float sum) { Row(args.out, blockIdx.x)[i] = sum; });
}

// A warp for each run.
__global__ void SumSquaresKernel(View x, View out) {
  const int64_t run = x.columns / out.columns;
  const float* values = Row(x, blockIdx.x) + blockIdx.y * run;
  float sum = 0;
  for (int64_t i = threadIdx.x; i < run; i += kLanes)
    sum = fmaf(values[i], values[i], sum);
  sum = BlockReduce(sum, Plus());
  if (threadIdx.x == 0) Row(out, blockIdx.x)[blockIdx.y] = sum;
}

__global__ void PartialRmsNormKernel(ops::PartialRmsNorm args) {
  float squares = 0;
  for (int i = 0; i < args.squares.columns; ++i)
    squares += Row(args.squares, blockIdx.x)[i];
  const float scale =
      1 / sqrtf(squares / static_cast<float>(args.count) + args.epsilon);
  ChangeRow(args.x, [&](int i, float value) {
    return value * scale * Row(args.weight, 0)[i];
  });
}

}  // namespace

cudaError_t Enqueue(const Queue& queue, const ops::GatherRows& args) {
  return Launch(GatherRowsKernel, PartsOfRows(args.out), queue.stream, args.x,
                args.indices, args.out);
}

cudaError_t Enqueue(const Queue& queue, const ops::RmsNorm& args) {
  const View run = args.run > 0 ? args.out.Columns({0, args.run}) : args.out;
  LaunchShape shape = WholeRows(run);
  if (args.run > 0) shape.grid.z = Extent(args.x.columns / args.run);
  return Launch(RmsNormKernel, shape, queue.stream, args.x,
                NextNorm{args.weight, args.epsilon, run});
}

cudaError_t Enqueue(const Queue& queue, const ops::LayerNorm& args) {
  return Launch(LayerNormKernel, WholeRows(args.x), queue.stream, args.x,
                args.weight, args.bias, args.epsilon, args.out);
}

cudaError_t Enqueue(const Queue& queue, const ops::AddToResidual& args) {
  return Launch(args.sum.dtype == DType::kF64 ? AddToResidualKernel<double>
                                              : AddToResidualKernel<float>,
                WholeRows(args.sum), queue.stream, args.sum,
                args.bias.Repeated(args.sum.rows), args.residual,
                args.overflows, args.next);
}

cudaError_t Enqueue(const Queue& queue, const ops::Glu& args) {
  return Launch(GluKernel, PartsOfRows(args.out), queue.stream, args);
}

cudaError_t Enqueue(const Queue& queue, const ops::SquaredRelu& args) {
  return Launch(SquaredReluKernel, PartsOfRows(args.x), queue.stream, args.x,
                args.out);
}

cudaError_t Enqueue(const Queue& queue, const ops::Gate& args) {
  return Launch(GateKernel, PartsOfRows(args.x), queue.stream, args.activation,
                args.gate, args.x);
}

cudaError_t Enqueue(const Queue& queue, const ops::Scale& args) {
  return Launch(ScaleKernel, PartsOfRows(args.x), queue.stream, args);
}

cudaError_t Enqueue(const Queue& queue, const ops::SoftCap& args) {
  return Launch(SoftCapKernel, PartsOfRows(args.x), queue.stream, args.x,
                args.cap);
}

cudaError_t Enqueue(const Queue& queue, const ops::MixRows& args) {
  return Launch(MixRowsKernel, PartsOfRows(args.out), queue.stream, args);
}

cudaError_t Enqueue(const Queue& queue, const ops::SumSquares& args) {
  return Launch(SumSquaresKernel,
                {{Extent(args.x.rows), Extent(args.out.columns)}, kLanes},
                queue.stream, args.x, args.out);
}

cudaError_t Enqueue(const Queue& queue, const ops::PartialRmsNorm& args) {
  return Launch(PartialRmsNormKernel, PartsOfRows(args.x), queue.stream, args);
}

}  // namespace anyshard::cuda
