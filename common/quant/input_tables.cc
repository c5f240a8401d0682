#include "common/quant/input_tables.h"

#include <algorithm>
#include <bitset>

#include "absl/strings/str_format.h"
#include "common/base/status.h"

namespace anyshard::quant {
namespace {

absl::StatusOr<std::vector<uint8_t>> ReadPairs(
    const checkpoint::TensorSource& source, const StoredLayout& layout,
    Range columns) {
  const StoredPart& part = layout.pairs;
  const int64_t group = layout.coding.group;
  std::vector<int16_t> pairs(part.height * columns.size());
  RETURN_IF_ERROR(part.Read(source, {0, part.height}, columns, pairs.data()));
  for (int64_t first = 0; first < std::ssize(pairs); first += group) {
    std::bitset<256> seen;
    for (int64_t i = first; i < first + group; ++i) {
      const bool in_range = 0 <= pairs[i] && pairs[i] < group;
      if (!in_range || seen[pairs[i]]) {
        return absl::InvalidArgumentError(absl::StrFormat(
            "%s[%d, %d] is %d, but each group must name each of the channels 0 "
            "to %d once",
            part.tensor, i / columns.size(), columns.begin + i % columns.size(),
            pairs[i], group - 1));
      }
      seen[pairs[i]] = true;
    }
  }
  return std::vector<uint8_t>(pairs.begin(), pairs.end());
}

}  // namespace

absl::StatusOr<std::vector<int32_t>> ReadGroups(
    const checkpoint::TensorSource& source, const StoredLayout& layout) {
  const StoredPart& part = layout.groups;
  const int64_t size =
      layout.coding.group > 0 ? layout.coding.group : layout.columns;
  std::vector<int32_t> groups(layout.columns);
  RETURN_IF_ERROR(
      part.Read(source, {0, 1}, {0, layout.columns}, groups.data()));
  // compressed-tensors leaves this in a table that was never filled.
  if (std::count(groups.begin(), groups.end(), -1) == layout.columns &&
      !layout.coding.columns_first()) {
    for (int64_t i = 0; i < layout.columns; ++i)
      groups[i] = static_cast<int32_t>(i / size);
  }

  std::vector<int64_t> members(CeilDiv(layout.columns, size));
  for (int64_t i = 0; i < layout.columns; ++i) {
    if (groups[i] < 0 || groups[i] >= std::ssize(members)) {
      return absl::InvalidArgumentError(
          absl::StrFormat("%s[%d] is %d, but the groups are 0 to %d",
                          part.tensor, i, groups[i], members.size() - 1));
    }
    ++members[groups[i]];
  }
  for (int64_t group = 0; group < std::ssize(members); ++group) {
    const int64_t wanted = std::min(size, layout.columns - group * size);
    if (members[group] != wanted) {
      return absl::InvalidArgumentError(
          absl::StrFormat("%s gives group %d %d inputs, not %d", part.tensor,
                          group, members[group], wanted));
    }
  }
  return groups;
}

absl::StatusOr<std::vector<int32_t>> ReadOrder(
    const checkpoint::TensorSource& source, const StoredLayout& layout) {
  if (!layout.groups) return std::vector<int32_t>();
  ASSIGN_OR_RETURN(const std::vector<int32_t> groups,
                   ReadGroups(source, layout));
  std::vector<int32_t> order(layout.columns);
  std::vector<int64_t> placed(layout.scaling().Groups(layout.columns));
  for (int32_t column = 0; column < layout.columns; ++column) {
    const int32_t group = groups[column];
    order[group * layout.coding.group + placed[group]++] = column;
  }
  return order;
}

absl::StatusOr<Rotation> ReadRotation(const checkpoint::TensorSource& source,
                                      const StoredLayout& layout,
                                      Range columns) {
  Rotation rotation;
  ASSIGN_OR_RETURN(rotation.scales,
                   layout.input_scales.ReadFloats(source, columns));
  ASSIGN_OR_RETURN(rotation.pairs, ReadPairs(source, layout, columns));
  ASSIGN_OR_RETURN(
      rotation.angles,
      layout.angles.ReadFloats(source, {columns.begin / 2, columns.end / 2}));
  return rotation;
}

}  // namespace anyshard::quant
