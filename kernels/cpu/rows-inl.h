// Kernels that work on one token's row.

#ifndef ANYSHARD_KERNELS_CPU_ROWS_INL_H_
#define ANYSHARD_KERNELS_CPU_ROWS_INL_H_

#include <atomic>
#include <numeric>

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

inline void Normalize(const float* x, float variance, const float* weight,
                      int64_t count, float* out) {
  const Floats scale = Splat(1 / std::sqrt(variance));
  for (int64_t i = 0; i < count; i += kLanes) {
    Floats value = hn::Mul(LoadSome(x + i, count - i), scale);
    if (weight != nullptr)
      value = hn::Mul(value, LoadSome(weight + i, count - i));
    StoreSome(value, count - i, out + i);
  }
}

inline void RmsNorm(const float* x, const float* weight, float epsilon,
                    int64_t count, float* out) {
  Normalize(x, SumOfSquares(x, count) / static_cast<float>(count) + epsilon,
            weight, count, out);
}

inline void RunRow(const ops::RmsNorm& args, int64_t row) {
  const int64_t run = args.run > 0 ? args.run : args.x.columns;
  for (int64_t first = 0; first < args.x.columns; first += run) {
    RmsNorm(args.x.Row<float>(row) + first,
            args.weight.Row<float>(0) + (args.weight.columns > run ? first : 0),
            args.epsilon, run, args.out.Row<float>(row) + first);
  }
}

inline void RunRow(const ops::SumSquares& args, int64_t row) {
  for (int64_t i = 0; i < args.out.columns; ++i) {
    const int64_t run = args.x.columns / args.out.columns;
    args.out.Row<float>(row)[i] =
        SumOfSquares(args.x.Row<float>(row) + i * run, run);
  }
}

inline void RunRow(const ops::PartialRmsNorm& args, int64_t row) {
  const float* squares = args.squares.Row<float>(row);
  float* x = args.x.Row<float>(row);
  Normalize(x,
            std::accumulate(squares, squares + args.squares.columns, 0.0F) /
                    static_cast<float>(args.count) +
                args.epsilon,
            args.weight.Row<float>(0), args.x.columns, x);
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
           args.x.Row<float>(row) + first + args.first);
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

// ln(1 + e^x), as max(x, 0) + 2 atanh(s) with s at most 1/3.
HWY_INLINE Floats Softplus(Floats x) {
  const Floats e = ExpOfNonPositive(hn::Neg(hn::Abs(x)));
  const Floats s = hn::Div(e, hn::Add(e, Splat(2)));
  Floats series = hn::Zero(kF);
  ANYSHARD_UNROLL
  for (int n = 15; n > 0; n -= 2)
    series = Fma(series, hn::Mul(s, s), Splat(2.0F / static_cast<float>(n)));
  return Fma(series, s, hn::IfThenZeroElse(hn::Lt(x, hn::Zero(kF)), x));
}

// cap * tanh(x / cap)
HWY_INLINE Floats Capped(Floats x, float cap) {
  const Floats e = ExpOfNonPositive(hn::Mul(hn::Abs(x), Splat(-2 / cap)));
  const Floats tanh = hn::Div(hn::Sub(Splat(1), e), hn::Add(Splat(1), e));
  return hn::Mul(hn::CopySign(tanh, x), Splat(cap));
}

// Highway's scalar target only approximates a root.
HWY_INLINE Floats Root(Floats x) {
#if HWY_TARGET == HWY_SCALAR
  return Splat(std::sqrt(x.raw));
#else
  return hn::Sqrt(x);
#endif
}

// Unlike hn::Min, this keeps NaN on every instruction set.
HWY_INLINE Floats AtMost(Floats x, float limit) {
  return hn::IfThenElse(hn::Gt(x, Splat(limit)), Splat(limit), x);
}

HWY_INLINE Floats Glu(const model::GluSpec& spec, Floats gate, Floats up) {
  gate = AtMost(gate, spec.gate_limit);
  Floats slope = Splat(spec.slope);
  if (spec.cubic != 0)
    slope = Fma(hn::Mul(gate, Splat(spec.cubic)), gate, slope);
  up = hn::Neg(AtMost(hn::Neg(AtMost(up, spec.up_limit)), spec.up_limit));
  if (spec.up_cap > 0) up = Capped(up, spec.up_cap);
  const Floats factor = spec.gate_cap > 0 ? Capped(gate, spec.gate_cap) : gate;
  return hn::Mul(
      AtMost(TimesSigmoid(factor, hn::Mul(gate, slope)), spec.activation_limit),
      hn::Add(up, Splat(spec.up_offset)));
}

inline void RunRow(const ops::Glu& args, int64_t row) {
  const model::GluSpec spec = args.spec;
  const int64_t count = args.out.columns;
  const float* both = args.gate_up.Row<float>(row);
  for (int64_t i = 0; i < count; i += kLanes) {
    const int64_t left = count - i;
    Floats gate, up;
    if (!args.interleaved) {
      gate = LoadSome(both + i, left);
      up = LoadSome(both + count + i, left);
    } else if (left >= kLanes) {
      hn::LoadInterleaved2(kF, both + 2 * i, gate, up);
    } else {
      float pairs[2 * kLanes] = {};
      std::copy_n(both + 2 * i, 2 * left, pairs);
      hn::LoadInterleaved2(kF, pairs, gate, up);
    }
    StoreSome(Glu(spec, gate, up), left, args.out.Row<float>(row) + i);
  }
}

inline void RunRow(const ops::SquaredRelu& args, int64_t row) {
  const int64_t count = args.x.columns;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats x = LoadSome(args.x.Row<float>(row) + i, count - i);
    StoreSome(hn::IfThenZeroElse(hn::Lt(x, hn::Zero(kF)), hn::Mul(x, x)),
              count - i, args.out.Row<float>(row) + i);
  }
}

inline void Gate(Activation activation, const float* gate, bool shared,
                 int64_t count, float* x) {
  Floats factor = hn::Zero(kF);
  for (int64_t i = 0; i < count; i += kLanes) {
    if (i == 0 || !shared) {
      factor = shared ? Splat(*gate) : LoadSome(gate + i, count - i);
      if (activation == Activation::kSigmoid) factor = Sigmoid(factor);
      if (activation == Activation::kSilu) factor = Silu(factor);
      if (activation == Activation::kRootSoftplus)
        factor = Root(Softplus(factor));
    }
    StoreSome(hn::Mul(LoadSome(x + i, count - i), factor), count - i, x + i);
  }
}

inline void RunRow(const ops::Gate& args, int64_t row) {
  const float* gate = args.gate.Row<float>(row);
  float* x = args.x.Row<float>(row);
  if (args.gate.columns == args.x.columns)
    return Gate(args.activation, gate, /*shared=*/false, args.x.columns, x);
  const int64_t run = args.x.columns / args.gate.columns;
  for (int64_t i = 0; i < args.gate.columns; ++i)
    Gate(args.activation, gate + i, /*shared=*/true, run, x + i * run);
}

inline void RunRow(const ops::Scale& args, int64_t row) {
  float factor = args.factor;
  if (args.positions) {
    const int32_t periods = *args.positions.Row<int32_t>(row) / args.period;
    factor *= 1 + args.growth * hn::GetLane(LogOfPositive(
                                    Splat(static_cast<float>(1 + periods))));
  }
  Gate(Activation::kNone, &factor, /*shared=*/true, args.x.columns,
       args.x.Row<float>(row));
}

inline void RunRow(const ops::SoftCap& args, int64_t row) {
  const int64_t count = args.x.columns;
  float* x = args.x.Row<float>(row);
  for (int64_t i = 0; i < count; i += kLanes)
    StoreSome(Capped(LoadSome(x + i, count - i), args.cap), count - i, x + i);
}

inline void RunRow(const ops::MixRows& args, int64_t row) {
  const int64_t count = args.out.columns;
  for (int64_t i = 0; i < count; i += kLanes) {
    Floats sum = hn::Zero(kF);
    for (int64_t j = 0; j < args.indices.columns; ++j) {
      const float* x = args.x.Row<float>(args.indices.Row<int32_t>(row)[j]);
      sum = Fma(Splat(args.weights.Row<float>(row)[j]),
                LoadSome(x + i, count - i), sum);
    }
    StoreSome(sum, count - i, args.out.Row<float>(row) + i);
  }
}

inline void RunRow(const ops::GatherRows& args, int64_t row) {
  std::copy_n(args.x.Row<float>(*args.indices.Row<int32_t>(row)),
              args.out.columns, args.out.Row<float>(row));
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
  const int64_t overflows =
      AddToResidual(args.sum.Rows({row, row + 1}).address, args.sum.dtype,
                    args.bias.Repeated(row + 1).Row<float>(row),
                    args.sum.columns, args.residual.Row<float>(row));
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
