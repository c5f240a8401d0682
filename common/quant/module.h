#ifndef ANYSHARD_COMMON_QUANT_MODULE_H_
#define ANYSHARD_COMMON_QUANT_MODULE_H_

#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"

namespace anyshard::quant {

// One linear or embedding of a model, or a stack: one linear of each expert of
// a layer, all in one tensor.
struct Module {
  enum class Kind { kLinear, kEmbedding, kHead };

  // What configs call it.
  absl::string_view name() const {
    return absl::StripSuffix(tensor, ".weight");
  }

  // The tensor that a format calls `part`. A bare parameter takes the place of
  // the word "weight", as in "gate_up_proj_scale_inv".
  std::string PartName(absl::string_view part) const {
    if (name().size() < tensor.size()) return absl::StrCat(name(), ".", part);
    const bool of_weight = absl::ConsumePrefix(&part, "weight");
    return absl::StrCat(tensor, of_weight ? "" : "_", part);
  }

  std::string tensor;  // The one that would hold its floats.
  int64_t rows = 0;    // Of all its matrices together.
  int64_t columns = 0;
  Kind kind = Kind::kLinear;
  bool is_expert = false;
  int64_t stacked = 0;      // The matrices of a stack. Otherwise zero.
  bool transposed = false;  // Whether floats would be [columns, rows].
};

}  // namespace anyshard::quant

#endif  // ANYSHARD_COMMON_QUANT_MODULE_H_
