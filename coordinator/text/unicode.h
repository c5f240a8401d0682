// Characters and UTF-8. Text must be valid UTF-8 unless a function says not.

#ifndef ANYSHARD_COORDINATOR_TEXT_UNICODE_H_
#define ANYSHARD_COORDINATOR_TEXT_UNICODE_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace anyshard::text {

struct Utf8Prefix {
  enum Kind { kCharacter, kInvalid, kTruncated };
  Kind kind;
  // Of the character, or else of the longest start of one, and at least 1.
  size_t size;
};

// Classifies the start of `bytes`, which may hold anything but not be empty.
Utf8Prefix ScanUtf8(absl::string_view bytes);

// The offset of the first of `bytes` that is no part of a character, if any.
std::optional<size_t> FindInvalidUtf8(absl::string_view bytes);

// Returns the character at `at`, and moves `at` to its end.
inline char32_t NextChar(absl::string_view text, size_t& at) {
  const auto lead = static_cast<uint8_t>(text[at++]);
  if (lead < 0x80) return lead;
  int rest = lead >= 0xF0 ? 3 : lead >= 0xE0 ? 2 : 1;
  char32_t c = lead & (0x3F >> rest);
  for (; rest > 0; --rest) c = c << 6 | (text[at++] & 0x3F);
  return c;
}

// Returns the character that ends at `at`, and moves `at` to its start.
char32_t PreviousChar(absl::string_view text, size_t& at);

void AppendChar(char32_t c, std::string& out);

// \s and \w as Unicode Technical Standard #18 defines them.
bool IsWhiteSpace(char32_t c);
bool IsWordChar(char32_t c);

struct NormalForm {
  bool composed;       // NFC or NFKC.
  bool compatibility;  // NFKC or NFKD.
};

// Takes O(n log n) time, however long a run of combining marks is.
std::string ToNormalForm(absl::string_view text, NormalForm form);

// Byte-level vocabularies spell every byte as one printable character.
// FromByteLevel gives nothing if `spelling` has any other character.
std::string ToByteLevel(absl::string_view bytes);
std::optional<std::string> FromByteLevel(absl::string_view spelling);

}  // namespace anyshard::text

#endif  // ANYSHARD_COORDINATOR_TEXT_UNICODE_H_
