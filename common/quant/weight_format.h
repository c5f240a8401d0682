// How a matrix is held in a rank's memory. A format knows nothing of
// architectures or ranks.

#ifndef ANYSHARD_COMMON_QUANT_WEIGHT_FORMAT_H_
#define ANYSHARD_COMMON_QUANT_WEIGHT_FORMAT_H_

#include <cstdint>

#include "absl/strings/string_view.h"
#include "common/base/dtype.h"

namespace anyshard::quant {

enum class WeightFormat {
  kF32,
  kF16,
  kBF16,
  // Made from floats while loading.
  kInt8,  // Blocks of kQuantBlock inputs share an F16 scale: 8.5 bits a weight.
  kInt4,  // Likewise: 4.5 bits a weight.
  // The codes of a quantized checkpoint, unchanged. See Scaling.
  kCoded8,  // (code - zero) * scale, with unsigned codes and zeros.
  kCoded4,
  kFp8,  // code * scale, with E4M3 codes.
};

inline constexpr int kQuantBlock = 32;

constexpr bool IsQuantized(WeightFormat format) {
  return format == WeightFormat::kInt8 || format == WeightFormat::kInt4;
}

constexpr bool IsCoded(WeightFormat format) {
  return format == WeightFormat::kCoded8 || format == WeightFormat::kCoded4 ||
         format == WeightFormat::kFp8;
}

// In a coded format, each row has a scale for each group of inputs.
struct Scaling {
  // A multiple of kQuantBlock, or zero for one group. The last may be short.
  int64_t group = 0;
  DType dtype = DType::kF32;  // F32, F16 or BF16: it holds the scales exactly.
  // Whether each scale has its own zero. Otherwise that is the middle code, 8
  // or 128.
  bool zeros = false;

  constexpr int64_t Groups(int64_t columns) const {
    const int64_t size = group > 0 ? group : columns;
    return columns == 0 ? 0 : (columns + size - 1) / size;
  }

  friend constexpr bool operator==(Scaling, Scaling) = default;
};

absl::string_view Name(WeightFormat format);

// The format that keeps F32, F16 or BF16 values as they are.
WeightFormat FormatOf(DType stored);

// The input axis can be cut at multiples of this. The output axis can be cut
// anywhere.
constexpr int64_t InputGranule(WeightFormat format, Scaling scaling = {}) {
  if (IsCoded(format) && scaling.group > 0) return scaling.group;
  if (IsCoded(format) || IsQuantized(format)) return kQuantBlock;
  return format == WeightFormat::kBF16 ? 2 : 1;  // BF16 is multiplied in pairs.
}

int64_t MatrixBytes(WeightFormat format, int64_t rows, int64_t columns,
                    Scaling scaling = {});

}  // namespace anyshard::quant

#endif  // ANYSHARD_COMMON_QUANT_WEIGHT_FORMAT_H_
