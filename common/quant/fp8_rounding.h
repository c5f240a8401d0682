// Quantizes floats to FP8 while they load.

#ifndef ANYSHARD_COMMON_QUANT_FP8_ROUNDING_H_
#define ANYSHARD_COMMON_QUANT_FP8_ROUNDING_H_

#include <cstdint>
#include <span>

#include "common/quant/weight_format.h"

namespace anyshard::quant {

// A scale for a whole row would depend on inputs that other ranks hold.
inline constexpr Scaling kFp8OnLoad = {.group = 64, .dtype = DType::kBF16};

// Writes a code for each value of `row`, and a scale for each of its groups.
// NaN and infinity pass into the scale.
void RoundToFp8(std::span<const float> row, uint8_t* codes, float* scales);

}  // namespace anyshard::quant

#endif  // ANYSHARD_COMMON_QUANT_FP8_ROUNDING_H_
