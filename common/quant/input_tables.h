// The tensors that say what happens to a linear's input before its product.
// Every index is checked as it is read.

#ifndef ANYSHARD_COMMON_QUANT_INPUT_TABLES_H_
#define ANYSHARD_COMMON_QUANT_INPUT_TABLES_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "common/quant/stored_layout.h"

namespace anyshard::quant {

// The group of each column. All groups but the last have the full size.
absl::StatusOr<std::vector<int32_t>> ReadGroups(
    const checkpoint::TensorSource& source, const StoredLayout& layout);

// The columns sorted by group, so that those of a group are neighbours as in an
// unshuffled linear. Empty if the layout has no table of groups.
absl::StatusOr<std::vector<int32_t>> ReadOrder(
    const checkpoint::TensorSource& source, const StoredLayout& layout);

// The fields mean what those of TransformSource do.
struct Rotation {
  std::vector<float> scales;
  std::vector<uint8_t> pairs;
  std::vector<float> angles;
};

// The part of the layout's rotation for `columns`, which are whole groups.
absl::StatusOr<Rotation> ReadRotation(const checkpoint::TensorSource& source,
                                      const StoredLayout& layout,
                                      Range columns);

}  // namespace anyshard::quant

#endif  // ANYSHARD_COMMON_QUANT_INPUT_TABLES_H_
