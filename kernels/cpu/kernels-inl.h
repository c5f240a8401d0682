// Compiled once for each Highway target, by a file that first selects it.

#ifndef ANYSHARD_KERNELS_CPU_KERNELS_INL_H_
#define ANYSHARD_KERNELS_CPU_KERNELS_INL_H_

#include "kernels/cpu/attention-inl.h"
#include "kernels/cpu/cache-inl.h"
#include "kernels/cpu/kernel_set.h"
#include "kernels/cpu/matmul-inl.h"
#include "kernels/cpu/recurrent-inl.h"
#include "kernels/cpu/rows-inl.h"
#include "kernels/cpu/sampling-inl.h"
#include "kernels/cpu/streams-inl.h"

namespace anyshard::cpu {
inline namespace HWY_NAMESPACE {

template <typename... Args>
struct RowKernelsOf {
  static constexpr RowKernels<Args...> kAll = {
      static_cast<RowKernel<Args>>(RunRow)...};
};

template <Extensions kExtensions>
constexpr KernelSet MakeKernelSet(const char* name) {
  return {.name = name,
          .rows = ops::RowOps<RowKernelsOf>::kAll,
          .matmul = SelectMatMul<kExtensions>,
          .attend = Attend,
          .store_kv = StoreKv,
          .exponentiate = Exponentiate,
          .merge = Merge,
          .rectified_dot = RectifiedDot,
          .narrow = Narrow,
          .widen = Widen,
          .convolve = Convolve,
          .delta_rule = DeltaRule,
          .pool_keys = PoolKeys,
          .rms_norm = RmsNorm,
          .rotate = Rotate,
          .gate = Gate,
          .add_to_residual = AddToResidual,
          .penalize = Penalize,
          .find_greatest = FindGreatest,
          .count_ahead = CountAhead,
          .sum_mass = SumMass,
          .fill_bins = FillBins,
          .find_candidate = FindCandidate};
}

}  // namespace HWY_NAMESPACE
}  // namespace anyshard::cpu

#endif  // ANYSHARD_KERNELS_CPU_KERNELS_INL_H_
