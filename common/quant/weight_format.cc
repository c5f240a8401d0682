#include "common/quant/weight_format.h"

#include "common/base/range.h"

namespace anyshard::quant {

absl::string_view Name(WeightFormat format) {
  switch (format) {
    case WeightFormat::kF32:
      return "F32";
    case WeightFormat::kF16:
      return "F16";
    case WeightFormat::kBF16:
      return "BF16";
    case WeightFormat::kInt8:
      return "int8";
    case WeightFormat::kInt4:
      return "int4";
    case WeightFormat::kCoded8:
      return "8-bit codes";
    case WeightFormat::kCoded4:
      return "4-bit codes";
    case WeightFormat::kFp8:
      break;
  }
  return "FP8";
}

WeightFormat FormatOf(DType stored) {
  if (stored == DType::kF16) return WeightFormat::kF16;
  return stored == DType::kBF16 ? WeightFormat::kBF16 : WeightFormat::kF32;
}

int64_t MatrixBytes(WeightFormat format, int64_t rows, int64_t columns,
                    Scaling scaling) {
  const int64_t weights = rows * RoundUp(columns, InputGranule(format));
  if (IsQuantized(format))
    scaling = {.group = kQuantBlock, .dtype = DType::kF16};
  const int64_t scale_bytes = rows * scaling.Groups(columns) *
                              (SizeOf(scaling.dtype) + (scaling.zeros ? 1 : 0));
  switch (format) {
    case WeightFormat::kF32:
      return weights * 4;
    case WeightFormat::kF16:
    case WeightFormat::kBF16:
      return weights * 2;
    case WeightFormat::kInt8:
    case WeightFormat::kCoded8:
    case WeightFormat::kFp8:
      return weights + scale_bytes;
    case WeightFormat::kInt4:
    case WeightFormat::kCoded4:
      break;
  }
  return weights / 2 + scale_bytes;
}

}  // namespace anyshard::quant
