// Element types, and conversions between the floating-point ones.

#ifndef ANYSHARD_COMMON_BASE_DTYPE_H_
#define ANYSHARD_COMMON_BASE_DTYPE_H_

#include <bit>
#include <cstdint>

#include "absl/strings/string_view.h"

namespace anyshard {

enum class DType { kF32, kF16, kBF16, kF64, kI32, kE4M3 };

constexpr int64_t SizeOf(DType dtype) {
  switch (dtype) {
    case DType::kE4M3:
      return 1;
    case DType::kF16:
    case DType::kBF16:
      return 2;
    case DType::kF32:
    case DType::kI32:
      return 4;
    case DType::kF64:
      break;
  }
  return 8;
}

// The name that safetensors uses, such as "BF16".
absl::string_view Name(DType dtype);

inline constexpr float kMaxF16 = 65504.0F;
inline constexpr float kMaxE4M3 = 448.0F;

inline float Bf16ToFloat(uint16_t bits) {
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

// Rounds to nearest, ties to even.
inline uint16_t FloatToBf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (value != value) return 0x7FC0;
  return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

float F16ToFloat(uint16_t bits);

// Rounds to nearest, ties to even, as the hardware conversions do.
uint16_t FloatToF16(float value);

float E4M3ToFloat(uint8_t bits);

// Rounds to nearest, ties to even. E4M3 has no infinity, so what lies beyond
// kMaxE4M3 becomes that.
uint8_t FloatToE4M3(float value);

// Widens `count` elements of type F32, F16 or BF16.
void ToFloat(DType dtype, const void* in, int64_t count, float* out);

}  // namespace anyshard

#endif  // ANYSHARD_COMMON_BASE_DTYPE_H_
