// Kernels that work on one token's row.

#ifndef ANYSHARD_KERNELS_CPU_ROWS_INL_H_
#define ANYSHARD_KERNELS_CPU_ROWS_INL_H_

#include <atomic>

#include "kernels/cpu/simd-inl.h"
#include "kernels/ops.h"

HWY_BEFORE_NAMESPACE();
namespace anyshard::cpu {
inline namespace HWY_NAMESPACE {

// Calls add(strand, i) for the vector at each i below `count`, and for any
// others that fill the last strands with i = count.
template <typename Add>
HWY_INLINE float SumAlong(int64_t count, Add add) {
  Floats strands[kStrandVectors];
  for (Floats& strand : strands) strand = hn::Zero(kF);
  for (int64_t first = 0; first < count; first += kStrands) {
    ANYSHARD_UNROLL
    for (int v = 0; v < kStrandVectors; ++v)
      strands[v] = add(strands[v], std::min(count, first + v * kLanes));
  }
  return SumStrands(strands);
}

inline float SumOfSquares(const float* x, int64_t count) {
  return SumAlong(count, [&](Floats sum, int64_t i) HWY_ATTR {
    const Floats value = LoadSome(x + i, count - i);
    return Fma(value, value, sum);
  });
}

inline float RectifiedDot(const float* x, const float* weights, int64_t count) {
  return SumAlong(count, [&](Floats sum, int64_t i) HWY_ATTR {
    const Floats value = LoadSome(x + i, count - i);
    return Fma(hn::IfThenZeroElse(hn::Lt(value, hn::Zero(kF)), value),
               LoadSome(weights + i, count - i), sum);
  });
}

inline void RmsNorm(const float* x, const float* weight, float epsilon,
                    int64_t count, float* out) {
  const Floats scale =
      Splat(1 / std::sqrt(SumOfSquares(x, count) / static_cast<float>(count) +
                          epsilon));
  for (int64_t i = 0; i < count; i += kLanes) {
    StoreSome(hn::Mul(hn::Mul(LoadSome(x + i, count - i), scale),
                      LoadSome(weight + i, count - i)),
              count - i, out + i);
  }
}

inline void RunRow(const ops::RmsNorm& args, int64_t row) {
  RmsNorm(args.x.Row<float>(row), args.weight.Row<float>(0), args.epsilon,
          args.x.columns, args.out.Row<float>(row));
}

inline void RunRow(const ops::LayerNorm& args, int64_t row) {
  const int64_t count = args.x.columns;
  const float* x = args.x.Row<float>(row);
  const float* bias = args.bias.Row<float>(0);
  float* out = args.out.Row<float>(row);
  const float total = SumAlong(count, [&](Floats sum, int64_t i) HWY_ATTR {
    return hn::Add(sum, LoadSome(x + i, count - i));
  });
  const Floats mean = Splat(total / static_cast<float>(count));
  for (int64_t i = 0; i < count; i += kLanes)
    StoreSome(hn::Sub(LoadSome(x + i, count - i), mean), count - i, out + i);
  RmsNorm(out, args.weight.Row<float>(0), args.epsilon, count, out);
  for (int64_t i = 0; i < count; i += kLanes)
    StoreSome(
        hn::Add(LoadSome(out + i, count - i), LoadSome(bias + i, count - i)),
        count - i, out + i);
}

inline void RotateInterleaved(const float* angles, int64_t half, float* head) {
  int64_t i = 0;
  for (; i + kLanes <= half; i += kLanes) {
    const Floats cos = LoadFloats(angles + i);
    const Floats sin = LoadFloats(angles + half + i);
    Floats a, b;
    hn::LoadInterleaved2(kF, head + 2 * i, a, b);
    hn::StoreInterleaved2(hn::Sub(hn::Mul(a, cos), hn::Mul(b, sin)),
                          hn::Add(hn::Mul(b, cos), hn::Mul(a, sin)), kF,
                          head + 2 * i);
  }
  for (; i < half; ++i) {
    const float a = head[2 * i];
    const float b = head[2 * i + 1];
    head[2 * i] = a * angles[i] - b * angles[half + i];
    head[2 * i + 1] = b * angles[i] + a * angles[half + i];
  }
}

inline void Rotate(const float* angles, int64_t channels, bool interleaved,
                   float* head) {
  const int64_t half = channels / 2;
  if (interleaved) return RotateInterleaved(angles, half, head);
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t left = half - i;
    const Floats cos = LoadSome(angles + i, left);
    const Floats sin = LoadSome(angles + half + i, left);
    const Floats a = LoadSome(head + i, left);
    const Floats b = LoadSome(head + half + i, left);
    StoreSome(hn::Sub(hn::Mul(a, cos), hn::Mul(b, sin)), left, head + i);
    StoreSome(hn::Add(hn::Mul(b, cos), hn::Mul(a, sin)), left, head + half + i);
  }
}

inline void RunRow(const ops::Rotate& args, int64_t row) {
  for (int64_t first = 0; first < args.x.columns; first += args.dim)
    Rotate(args.angles.Row<float>(row), args.angles.columns, args.interleaved,
           args.x.Row<float>(row) + first);
}

// factor / (1 + e^-x), without overflow.
HWY_INLINE Floats TimesSigmoid(Floats factor, Floats x) {
  const Floats e = ExpOfNonPositive(hn::Neg(hn::Abs(x)));
  const Floats top =
      hn::IfThenElse(hn::Lt(x, hn::Zero(kF)), hn::Mul(factor, e), factor);
  return hn::Div(top, hn::Add(e, Splat(1)));
}

HWY_INLINE Floats Sigmoid(Floats x) { return TimesSigmoid(Splat(1), x); }
HWY_INLINE Floats Silu(Floats x) { return TimesSigmoid(x, x); }

inline void RunRow(const ops::SiluGate& args, int64_t row) {
  const int64_t count = args.out.columns;
  const float* gate = args.gate_up.Row<float>(row);
  const float* up = gate + count;
  float* out = args.out.Row<float>(row);
  for (int64_t i = 0; i < count; i += kLanes)
    StoreSome(hn::Mul(Silu(LoadSome(gate + i, count - i)),
                      LoadSome(up + i, count - i)),
              count - i, out + i);
}

inline void Gate(Activation activation, const float* gate, bool shared,
                 int64_t count, float* x) {
  Floats factor = hn::Zero(kF);
  for (int64_t i = 0; i < count; i += kLanes) {
    if (i == 0 || !shared) {
      factor = shared ? Splat(*gate) : LoadSome(gate + i, count - i);
      if (activation != Activation::kNone)
        factor = TimesSigmoid(
            activation == Activation::kSilu ? factor : Splat(1), factor);
    }
    StoreSome(hn::Mul(LoadSome(x + i, count - i), factor), count - i, x + i);
  }
}

inline void RunRow(const ops::Gate& args, int64_t row) {
  Gate(args.activation, args.gate.Row<float>(row), args.gate.columns == 1,
       args.x.columns, args.x.Row<float>(row));
}

inline void RunRow(const ops::GatherRows& args, int64_t row) {
  std::copy_n(args.x.Row<float>(*args.indices.Row<int32_t>(row)),
              args.out.columns, args.out.Row<float>(row));
}

inline void Narrow(const float* x, int64_t count, DType dtype, void* out) {
  if (dtype == DType::kF32) {
    std::copy_n(x, count, static_cast<float*>(out));
    return;
  }
  for (int64_t i = 0; i < count; i += kLanes) {
    uint16_t lanes[kLanes];
    StoreFloats(LoadSome(x + i, count - i), lanes);
    std::copy_n(lanes, std::min(kLanes, count - i),
                static_cast<uint16_t*>(out) + i);
  }
}

// Reads into the cache's slack.
inline void Widen(const void* x, DType dtype, int64_t count, float* out) {
  if (dtype == DType::kF32) {
    std::copy_n(static_cast<const float*>(x), count, out);
    return;
  }
  for (int64_t i = 0; i < count; i += kLanes)
    StoreSome(LoadFloats(static_cast<const uint16_t*>(x) + i), count - i,
              out + i);
}

// Rounds up to `count` doubles to the lanes of one vector.
HWY_INLINE Floats LoadSome(const double* from, int64_t count) {
  float lanes[kLanes];
#if HWY_TARGET != HWY_SCALAR
  if (HWY_LIKELY(count >= kLanes)) {
    const hn::Half<hn::ScalableTag<float>> half;
    return hn::Combine(kF,
                       hn::DemoteTo(half, hn::LoadU(kD, from + kDoubleLanes)),
                       hn::DemoteTo(half, hn::LoadU(kD, from)));
  }
#endif
  for (int64_t i = 0; i < kLanes; ++i)
    lanes[i] = i < count ? static_cast<float>(from[i]) : 0;
  return LoadFloats(lanes);
}

inline int64_t AddToResidual(const void* sum, DType dtype, const float* bias,
                             int64_t count, float* residual) {
  int64_t overflows = 0;
  for (int64_t i = 0; i < count; i += kLanes) {
    const int64_t left = count - i;
    Floats total;
    if (dtype == DType::kF64) {
      const double* exact = static_cast<const double*>(sum) + i;
      total = LoadSome(exact, left);
      // A sum just below the limit rounds up to it, so count the exact ones.
      if (HWY_UNLIKELY(
              !hn::AllTrue(kF, hn::Lt(hn::Abs(total), Splat(kSumLimit))))) {
        for (int64_t j = 0; j < std::min(kLanes, left); ++j)
          overflows += !(std::fabs(exact[j]) < kSumLimit);
      }
    } else {
      total = LoadSome(static_cast<const float*>(sum) + i, left);
    }
    if (bias != nullptr) total = hn::Add(total, LoadSome(bias + i, left));
    StoreSome(hn::Add(LoadSome(residual + i, left), total), left, residual + i);
  }
  return overflows;
}

inline void RunRow(const ops::AddToResidual& args, int64_t row) {
  const int64_t overflows = AddToResidual(
      args.sum.Rows({row, row + 1}).address, args.sum.dtype,
      args.bias.Row<float>(0), args.sum.columns, args.residual.Row<float>(row));
  if (overflows != 0)
    std::atomic_ref(*args.overflows.Row<int32_t>(0)) +=
        static_cast<int32_t>(overflows);
  if (const NextNorm& next = args.next; next.weight)
    RunRow(ops::RmsNorm{args.residual, next.weight, next.epsilon, next.out},
           row);
}

}  // namespace HWY_NAMESPACE
}  // namespace anyshard::cpu
HWY_AFTER_NAMESPACE();

#endif  // ANYSHARD_KERNELS_CPU_ROWS_INL_H_
