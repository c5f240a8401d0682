// How a quantized checkpoint stores one linear: which tensors there are, and
// how each follows its outputs (rows) and inputs (columns). A layout knows
// nothing of architectures or ranks.

#ifndef ANYSHARD_COMMON_QUANT_STORED_LAYOUT_H_
#define ANYSHARD_COMMON_QUANT_STORED_LAYOUT_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "common/checkpoint/tensor_source.h"
#include "common/quant/weight_format.h"

namespace anyshard::quant {

// The ways to arrange codes, scales and zeros. P is the number of codes in a
// word.
enum class Packing {
  // Codes [rows, columns / P], scales [rows, groups], zeros [rows / P, groups].
  kWords,
  // The same with a byte for each code and zero, in two's complement or FP8.
  kBytes,
  // Codes [columns / P, rows], scales [groups, rows], zeros [groups, rows / P].
  kGptq,
  // The same, but codes [columns, rows / 8]. A word has the even rows first.
  kAwq,
};

// What a config says about a linear.
struct Coding {
  Packing packing = Packing::kWords;
  WeightFormat format = WeightFormat::kCoded4;
  // The columns and the rows that share a scale. Zero means all of them.
  int64_t group = 0;
  int64_t group_rows = 1;
  absl::string_view scale_name = "weight_scale";
  bool zeros = false;
  bool zeros_less_one = false;  // As version 1 of GPTQ stores them.
  bool shuffled = false;        // A table gives the group of each column.
  int64_t rounds = 0;           // Of rotations of the input, within each group.

  int bits() const { return BitsOf(format); }
  int64_t per_word() const { return 32 / bits(); }
  bool columns_first() const {
    return packing == Packing::kGptq || packing == Packing::kAwq;
  }
};

enum class Element { kF32, kF16, kBF16, kE8M0, kE4M3, kI8, kI16, kI32 };

// The name that safetensors uses.
absl::string_view Name(Element element);
int64_t SizeOf(Element element);

// Widens `count` elements of one of the first four types.
void ToFloat(Element element, const void* in, int64_t count, float* out);

// One stored tensor. Dimensions of size one may be missing from its shape.
struct StoredPart {
  std::string tensor;  // Empty if the linear has no such part.
  Element element = Element::kI32;
  int64_t height = 0;
  int64_t width = 0;

  explicit operator bool() const { return !tensor.empty(); }

  // Copies a box of elements, as they are stored.
  absl::Status Read(const checkpoint::TensorSource& source, Range down,
                    Range across, void* out) const;
  // Announces such a read.
  void WillRead(const checkpoint::TensorSource& source, Range down,
                Range across) const;
};

class StoredLayout {
 public:
  // The usual tensors of `module`, with scales of the given type.
  StoredLayout(const Coding& linear_coding, absl::string_view module,
               int64_t linear_rows, int64_t linear_columns, Element scale_type);

  // Whether a rotation fits the columns.
  static bool Suits(const Coding& coding, int64_t columns) {
    return coding.rounds == 0 || columns % coding.group == 0;
  }

  // Names the three tensors of the rotation `prefix` + "theta" and so on.
  void NameRotation(absl::string_view prefix);

  // Those that the linear has.
  std::vector<const StoredPart*> Parts() const;

  Scaling scaling() const;

  // Memory for what is done to `inputs` inputs before the product.
  int64_t TransformBytes(int64_t inputs) const {
    // An index; or a scale, and for each round a partner and half a cosine and
    // sine.
    return inputs * (groups              ? 4
                     : coding.rounds > 0 ? 4 + 5 * coding.rounds
                                         : 0);
  }

  Coding coding;
  int64_t rows;
  int64_t columns;
  StoredPart codes;
  StoredPart scales;
  StoredPart zeros;
  StoredPart groups;  // Only if they are shuffled.
  StoredPart pairs;
  StoredPart angles;
  StoredPart input_scales;
  // Equal for linears that shuffle or rotate their inputs alike. Empty for
  // those that do neither.
  std::string transform;
  // Whether the rotation is that of all experts of a layer.
  bool shares_rotation = false;
};

// What follows the module's name and a dot in the names of two parts.
absl::string_view CodesName(Packing packing);
absl::string_view GroupsName(Packing packing);

}  // namespace anyshard::quant

#endif  // ANYSHARD_COMMON_QUANT_STORED_LAYOUT_H_
