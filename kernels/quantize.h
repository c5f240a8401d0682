// Quantization while loading, which gives the same codes on every back end.

#ifndef ANYSHARD_KERNELS_QUANTIZE_H_
#define ANYSHARD_KERNELS_QUANTIZE_H_

#include <algorithm>
#include <cmath>

#include "common/quant/weight_format.h"

namespace anyshard {

// Replaces one block of each of `kRows` rows by integers, and gives each row's
// scale, which is then to be rounded to F16. Loops run across rows, which
// vectorizes them without reordering any sum. Being constexpr, it can also be
// called by a CUDA kernel.
//
// The value of largest magnitude is tried at a few places near the lowest code,
// which with four bits is the one that has no opposite. For each, the scale is
// the least-squares fit to the nearest integers, and the best fit wins. Large
// values count for more: clipping them lowers the plain error, but harms
// models.
template <int kRows>
constexpr void QuantizeBlock(quant::WeightFormat format,
                             float (&values)[quant::kQuantBlock][kRows],
                             float (&scales)[kRows]) {
  const bool wide = format == quant::WeightFormat::kInt8;
  const float lowest = wide ? -127 : -8;
  const float highest = wide ? 127 : 7;
  const float places[] = {lowest, wide ? -126 : -7.0F, wide ? -125 : -7.5F,
                          wide ? -124 : -8.5F, wide ? -123 : -9.0F};
  const auto nearest_code = [=](float x) {
    constexpr float kRounder = 0x1.8p23F;
    x = (x + kRounder) - kRounder;
    x = x < highest ? x : highest;
    return x > lowest ? x : lowest;
  };

  float peak[kRows] = {};
  for (const auto& line : values) {
    for (int r = 0; r < kRows; ++r)
      peak[r] = std::fabs(line[r]) > std::fabs(peak[r]) ? line[r] : peak[r];
  }
  float inverse[kRows] = {};
  for (int r = 0; r < kRows; ++r)
    inverse[r] = std::fabs(peak[r]) > 0x1p-100F ? 1 / peak[r] : 0;
  float typical[kRows] = {};
  for (auto& line : values) {
    for (int r = 0; r < kRows; ++r) {
      line[r] *= inverse[r];
      typical[r] += std::fabs(line[r]) * (1.25F / quant::kQuantBlock);
    }
  }

  float best_place[kRows] = {};
  float least_error[kRows] = {};
  for (const float place : places) {
    float misses[kRows] = {};
    float overlap[kRows] = {};
    float energy[kRows] = {};
    for (const auto& line : values) {
      for (int r = 0; r < kRows; ++r) {
        const float weight = std::fabs(line[r]) + typical[r];
        const float code = nearest_code(line[r] * place);
        const float miss = line[r] * place - code;
        misses[r] += weight * miss * miss;
        overlap[r] += weight * miss * code;
        energy[r] += weight * code * code;
      }
    }
    for (int r = 0; r < kRows; ++r) {
      const float stretch = overlap[r] / std::max(energy[r], 1.0F);
      const float error = (misses[r] - stretch * overlap[r]) / (place * place);
      // Values that fit the first place keep it, whatever the rounding. So does
      // a block with an infinity or a NaN, which its scale then carries.
      const bool better = (place == lowest) | (error < least_error[r] - 1e-7F);
      least_error[r] = better ? error : least_error[r];
      best_place[r] = better ? place : best_place[r];
      scales[r] = better ? (1 + stretch) * peak[r] / place : scales[r];
    }
  }
  for (auto& line : values) {
    for (int r = 0; r < kRows; ++r)
      line[r] = nearest_code(line[r] * best_place[r]);
  }
}

}  // namespace anyshard

#endif  // ANYSHARD_KERNELS_QUANTIZE_H_
