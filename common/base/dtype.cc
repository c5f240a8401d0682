#include "common/base/dtype.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace anyshard {

absl::string_view Name(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return "F32";
    case DType::kF16:
      return "F16";
    case DType::kBF16:
      return "BF16";
    case DType::kF64:
      return "F64";
    case DType::kE4M3:
      return "F8_E4M3";
    case DType::kI32:
      break;
  }
  return "I32";
}

float F16ToFloat(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000U} << 16;
  const uint32_t magnitude = bits & 0x7FFFU;
  uint32_t wide = 0;
  if (magnitude >= 0x7C00) {
    wide = 0x7F800000U | (magnitude << 13);
  } else if (magnitude >= 0x0400) {
    wide = (magnitude << 13) + ((127 - 15) << 23);
  } else {
    wide = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  }
  return std::bit_cast<float>(sign | wide);
}

uint16_t FloatToF16(float value) {
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16) & 0x8000U;
  const float magnitude = std::fabs(value);
  if (std::isnan(value)) return sign | 0x7E00;
  if (magnitude >= 65520.0F) return sign | 0x7C00;
  if (magnitude < 0x1p-14F) return sign | std::lrint(magnitude * 0x1p24F);
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - ((127 - 15) << 23);
  return sign | ((bits + 0xFFF + ((bits >> 13) & 1)) >> 13);
}

float E4M3ToFloat(uint8_t bits) {
  if ((bits & 0x7F) == 0x7F) return std::numeric_limits<float>::quiet_NaN();
  return 256 * F16ToFloat((bits & 0x80) << 8 | (bits & 0x7F) << 7);
}

uint8_t FloatToE4M3(float value) {
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 24) & 0x80U;
  if (std::isnan(value)) return sign | 0x7F;
  const float magnitude = std::min(std::fabs(value), kMaxE4M3);
  if (magnitude < 0x1p-6F) return sign | std::lrint(magnitude * 0x1p9F);
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - ((127 - 7) << 23);
  return sign | ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20);
}

void ToFloat(DType dtype, const void* in, int64_t count, float* out) {
  const auto* halves = static_cast<const uint16_t*>(in);
  if (dtype == DType::kBF16) {
    for (int64_t i = 0; i < count; ++i) out[i] = Bf16ToFloat(halves[i]);
  } else if (dtype == DType::kF16) {
    for (int64_t i = 0; i < count; ++i) out[i] = F16ToFloat(halves[i]);
  } else if (count > 0) {
    std::memcpy(out, in, count * sizeof(float));
  }
}

}  // namespace anyshard
