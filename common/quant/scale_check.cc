#include "common/quant/scale_check.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "common/checkpoint/finite.h"
#include "common/checkpoint/in_parallel.h"

namespace anyshard::quant {
namespace {

absl::Status BadScale(const checkpoint::Checkpoint& checkpoint,
                      const StoredPart& part, absl::string_view what) {
  return absl::InvalidArgumentError(
      absl::StrFormat("%s in %s holds %s", part.tensor,
                      checkpoint.tensors().at(part.tensor).file, what));
}

absl::Status CheckDivisors(const checkpoint::Checkpoint& checkpoint,
                           const StoredPart& part) {
  ASSIGN_OR_RETURN(const std::vector<float> divisors,
                   part.ReadFloats(checkpoint, {0, part.width}));
  for (const float divisor : divisors) {
    if (std::isinf(1 / divisor))
      return BadScale(checkpoint, part, "zero, by which weights are divided");
  }
  return absl::OkStatus();
}

}  // namespace

// Files mostly call these U8, so CheckFinite cannot know them.
absl::Status CheckExponents(const checkpoint::Checkpoint& checkpoint,
                            const StoredPart& part) {
  const int64_t at_once = CeilDiv(120 * kKiB, part.width);
  std::vector<uint8_t> bytes;
  for (int64_t row = 0; row < part.height; row += at_once) {
    const Range strip = {row, std::min(part.height, row + at_once)};
    bytes.resize(strip.size() * part.width);
    RETURN_IF_ERROR(
        part.Read(checkpoint, strip, {0, part.width}, bytes.data()));
    if (std::memchr(bytes.data(), 0xFF, bytes.size()) != nullptr)
      return BadScale(checkpoint, part, "NaN");
  }
  return absl::OkStatus();
}

absl::Status CheckScales(const checkpoint::Checkpoint& checkpoint,
                         std::span<const StoredLayout* const> layouts) {
  std::set<std::string> tensors;
  for (const StoredLayout* layout : layouts)
    tensors.insert({layout->scales.tensor, layout->global_scales.tensor});
  tensors.erase("");
  RETURN_IF_ERROR(checkpoint::CheckFinite(checkpoint, tensors));
  return checkpoint::ReadInParallel(std::ssize(layouts), [&](int64_t i) {
    const StoredLayout& layout = *layouts[i];
    if (layout.scales.element == Element::kE8M0)
      return CheckExponents(checkpoint, layout.scales);
    return layout.coding.global_divides
               ? CheckDivisors(checkpoint, layout.global_scales)
               : absl::OkStatus();
  });
}

}  // namespace anyshard::quant
