#include "coordinator/text/chat/call_id.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/base/random.h"

namespace anyshard::chat {
namespace {

constexpr size_t kShortSize = 9;
constexpr size_t kLongSize = 24;

}  // namespace

std::string MakeCallId(uint64_t seed, bool is_short) {
  constexpr absl::string_view kAlphabet =
      "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
  std::string id = is_short ? "" : "call_";
  for (size_t i = 0; i < (is_short ? kShortSize : kLongSize); ++i)
    id += kAlphabet[Mix64(seed + i) % kAlphabet.size()];
  return id;
}

std::string ShortenCallId(absl::string_view id) {
  if (id.size() == kShortSize &&
      std::all_of(id.begin(), id.end(), absl::ascii_isalnum))
    return std::string(id);
  uint64_t hash = id.size();
  for (const char c : id) hash = Mix64(hash + static_cast<uint8_t>(c));
  return MakeCallId(hash, /*is_short=*/true);
}

std::string NumberedCallId(absl::string_view name, int number) {
  return absl::StrCat("functions.", name, ":", number);
}

absl::string_view NameInCallId(absl::string_view id) {
  const size_t last = id.find_last_not_of("0123456789");
  if (last != id.npos && id[last] == ':') id = id.substr(0, last);
  return absl::StripPrefix(id, "functions.");
}

}  // namespace anyshard::chat
