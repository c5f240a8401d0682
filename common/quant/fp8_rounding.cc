#include "common/quant/fp8_rounding.h"

#include <algorithm>
#include <bit>

namespace anyshard::quant {

void RoundToFp8(std::span<const float> row, uint8_t* codes, float* scales) {
  while (!row.empty()) {
    const std::span<const float> group =
        row.first(std::min<size_t>(row.size(), kFp8OnLoad.group));
    // As integers, magnitudes keep their order, and NaN is the largest.
    uint32_t peak = 0;
    for (const float value : group)
      peak = std::max(peak, std::bit_cast<uint32_t>(value) & 0x7FFFFFFFU);
    const float scale =
        Bf16ToFloat(FloatToBf16(std::bit_cast<float>(peak) / kMaxE4M3));
    for (const float value : group)
      *codes++ = scale == 0 ? 0 : FloatToE4M3(value / scale);
    *scales++ = scale;
    row = row.subspan(group.size());
  }
}

}  // namespace anyshard::quant
