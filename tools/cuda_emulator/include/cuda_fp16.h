// Stand-in for CUDA's header of this name.

#ifndef ANYSHARD_TOOLS_CUDA_EMULATOR_INCLUDE_CUDA_FP16_H_
#define ANYSHARD_TOOLS_CUDA_EMULATOR_INCLUDE_CUDA_FP16_H_

#include <narrow_float.h>

namespace anyshard::emulator {

struct F16 {
  static float Decode(uint16_t bits) {
    const uint32_t magnitude = bits & 0x7fff;
    const uint32_t sign = (bits & 0x8000u) << 16;
    if (magnitude < 0x400) {
      const float subnormal = static_cast<float>(magnitude) * 0x1p-24f;
      return sign != 0 ? -subnormal : subnormal;
    }
    const uint32_t rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
    return std::bit_cast<float>(sign | ((magnitude << 13) + (rebias << 23)));
  }

  static uint16_t Encode(float x) {
    if (x != x) return kNarrowNan;
    const uint32_t sign = std::bit_cast<uint32_t>(x) >> 16 & 0x8000;
    const float magnitude = fabsf(x);
    if (magnitude >= 65520) return sign | 0x7c00;
    // Next to 0.5, floats are as far apart as subnormal halves are.
    if (magnitude < 0x1p-14f)
      return sign | (std::bit_cast<uint32_t>(magnitude + 0.5f) & 0x7ff);
    const uint32_t bits =
        std::bit_cast<uint32_t>(magnitude) - ((127 - 15) << 23);
    return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
  }
};

}  // namespace anyshard::emulator

using __half = anyshard::emulator::Narrow<anyshard::emulator::F16>;
using __half2 = anyshard::emulator::NarrowPair<anyshard::emulator::F16>;
using half = __half;
using half2 = __half2;

ANYSHARD_NARROW_CONVERSIONS(half, __half, __half2)

#endif  // ANYSHARD_TOOLS_CUDA_EMULATOR_INCLUDE_CUDA_FP16_H_
