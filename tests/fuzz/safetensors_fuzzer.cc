// The input is tried as a whole file, and as the JSON header of a file with
// kDataBytes of tensors.

#include <string>

#include "common/base/status.h"
#include "common/checkpoint/safetensors_header.h"
#include "tests/fuzz/fuzzer.h"

namespace anyshard {
namespace {

constexpr int64_t kDataBytes = 48;

bool Parses(absl::string_view head, int64_t file_size) {
  const absl::StatusOr<int64_t> end =
      checkpoint::SafetensorsHeaderEnd(head, file_size);
  if (!end.ok() || *end > std::ssize(head)) return false;
  const auto tensors = checkpoint::ParseSafetensorsHeader(head, file_size);
  if (!tensors.ok()) return false;
  for (const auto& [name, tensor] : *tensors) {
    ANYSHARD_CHECK(tensor.offset >= *end && tensor.bytes >= 0 &&
                   tensor.offset + tensor.bytes <= file_size);
    if (!tensor.dtype) continue;
    auto bytes = static_cast<uint64_t>(SizeOf(*tensor.dtype));
    for (const int64_t size : tensor.shape) bytes *= size;
    ANYSHARD_CHECK(bytes == static_cast<uint64_t>(tensor.bytes));
  }
  return true;
}

}  // namespace

bool FuzzOne(absl::string_view input) {
  const uint64_t length = input.size();
  const std::string head =
      std::string(reinterpret_cast<const char*>(&length), sizeof(length)) +
      std::string(input);
  return Parses(input, std::ssize(input)) ||
         Parses(head, std::ssize(head) + kDataBytes);
}

}  // namespace anyshard

ANYSHARD_FUZZER_ENTRY
