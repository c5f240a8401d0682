#include "common/checkpoint/finite.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "common/checkpoint/in_parallel.h"

namespace anyshard::checkpoint {
namespace {

constexpr int64_t kStripBytes = 120 * kKiB;

// A value is not finite if it has all bits of its mask. These are repeated for
// every element of a word.
struct FloatType {
  absl::string_view name;
  uint64_t mask;
  uint64_t top_bits;
};
constexpr FloatType kFloatTypes[] = {
    {"F64", 0x7FF0000000000000, 0x8000000000000000},
    {"F32", 0x7F8000007F800000, 0x8000000080000000},
    {"F16", 0x7C007C007C007C00, 0x8000800080008000},
    {"BF16", 0x7F807F807F807F80, 0x8000800080008000},
    {"F8_E4M3", 0x7F7F7F7F7F7F7F7F, 0x8080808080808080},
    {"F8_E5M2", 0x7C7C7C7C7C7C7C7C, 0x8080808080808080}};

// Adding the lowest bit of a full mask carries into the sign.
bool AllFinite(const std::vector<uint64_t>& words, const FloatType& type) {
  const uint64_t lowest = type.mask & ~(type.mask << 1);
  uint64_t carries = 0;
  for (const uint64_t word : words) carries |= (word & type.mask) + lowest;
  return (carries & type.top_bits) == 0;
}

absl::Status CheckTensor(const Checkpoint& checkpoint,
                         const std::string& name) {
  const auto found = checkpoint.tensors().find(name);
  if (found == checkpoint.tensors().end()) return absl::OkStatus();
  const StoredTensor& tensor = found->second;
  const FloatType* type = std::ranges::find(
      kFloatTypes, absl::string_view(tensor.dtype_name), &FloatType::name);
  if (type == std::end(kFloatTypes)) return absl::OkStatus();
  std::vector<uint64_t> words;
  for (int64_t at = 0; at < tensor.bytes; at += kStripBytes) {
    const Range strip = {at, std::min(tensor.bytes, at + kStripBytes)};
    words.resize(CeilDiv(strip.size(), int64_t{sizeof(uint64_t)}));
    words.back() = 0;
    RETURN_IF_ERROR(
        checkpoint.ReadBytes(name, tensor.bytes, {0, 1}, strip, words.data()));
    if (!AllFinite(words, *type)) {
      return absl::InvalidArgumentError(
          absl::StrFormat("%s in %s holds NaN or infinity", name, tensor.file));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckFinite(const Checkpoint& checkpoint,
                         const std::set<std::string>& tensors) {
  const std::vector<std::string> names(tensors.begin(), tensors.end());
  return ReadInParallel(std::ssize(names), [&](int64_t i) {
    return CheckTensor(checkpoint, names[i]);
  });
}

}  // namespace anyshard::checkpoint
