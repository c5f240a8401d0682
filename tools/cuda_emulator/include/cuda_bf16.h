// Stand-in for CUDA's header of this name.

#ifndef ANYSHARD_TOOLS_CUDA_EMULATOR_INCLUDE_CUDA_BF16_H_
#define ANYSHARD_TOOLS_CUDA_EMULATOR_INCLUDE_CUDA_BF16_H_

#include <narrow_float.h>

namespace anyshard::emulator {

struct Bf16 {
  static float Decode(uint16_t bits) {
    return std::bit_cast<float>(uint32_t{bits} << 16);
  }

  static uint16_t Encode(float x) {
    const uint32_t bits = std::bit_cast<uint32_t>(x);
    return x != x ? kNarrowNan : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

}  // namespace anyshard::emulator

using __nv_bfloat16 = anyshard::emulator::Narrow<anyshard::emulator::Bf16>;
using __nv_bfloat162 = anyshard::emulator::NarrowPair<anyshard::emulator::Bf16>;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

ANYSHARD_NARROW_CONVERSIONS(bfloat16, __nv_bfloat16, __nv_bfloat162)

#endif  // ANYSHARD_TOOLS_CUDA_EMULATOR_INCLUDE_CUDA_BF16_H_
