#include "coordinator/text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "common/base/status.h"

namespace anyshard::text {
namespace {

// Bytes that are printable in Latin-1 stand for themselves, and the other 68
// for U+0100 onwards.
struct ByteAlphabet {
  constexpr ByteAlphabet() {
    byte_of.fill(-1);
    char32_t spare = 0x100;
    for (int16_t byte = 0; byte < 256; ++byte) {
      const bool printable =
          (byte > ' ' && byte <= '~') || (byte > 0xA0 && byte != 0xAD);
      char_of[byte] = printable ? byte : spare++;
      byte_of[char_of[byte]] = byte;
    }
  }

  std::array<char32_t, 256> char_of = {};
  std::array<int16_t, 256 + 68> byte_of = {};
};
constexpr ByteAlphabet kByteAlphabet;

int CombiningClass(int32_t c) {
  return utf8proc_get_property(c)->combining_class;
}

std::vector<int32_t> Decompose(absl::string_view text, bool compatibility) {
  const auto options = static_cast<utf8proc_option_t>(
      UTF8PROC_DECOMPOSE | (compatibility ? UTF8PROC_COMPAT : 0));
  std::vector<int32_t> chars;
  chars.reserve(text.size());
  for (size_t at = 0; at < text.size();) {
    constexpr int kLongest = 18;  // U+FDFA, and guaranteed not to grow.
    int32_t parts[kLongest];
    const auto count =
        utf8proc_decompose_char(static_cast<int32_t>(NextChar(text, at)), parts,
                                kLongest, options, nullptr);
    ANYSHARD_CHECK(count >= 0 && count <= kLongest);
    chars.insert(chars.end(), parts, parts + count);
  }
  // utf8proc would order the marks too, but in quadratic time.
  const auto is_starter = [](int32_t c) { return CombiningClass(c) == 0; };
  for (auto end = chars.begin(); end != chars.end();) {
    const auto begin = std::find_if_not(end, chars.end(), is_starter);
    end = std::find_if(begin, chars.end(), is_starter);
    if (end - begin < 2) continue;
    std::stable_sort(begin, end, [](int32_t a, int32_t b) {
      return CombiningClass(a) < CombiningClass(b);
    });
  }
  return chars;
}

}  // namespace

Utf8Prefix ScanUtf8(absl::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {Utf8Prefix::kCharacter, 1};
  if (lead < 0xC2 || lead > 0xF4) return {Utf8Prefix::kInvalid, 1};
  const size_t size = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : 2;
  // The second byte rules out overlong forms, surrogates and too high values.
  uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  for (size_t i = 1; i < size; ++i) {
    if (i == bytes.size()) return {Utf8Prefix::kTruncated, i};
    const auto byte = static_cast<uint8_t>(bytes[i]);
    if (byte < low || byte > high) return {Utf8Prefix::kInvalid, i};
    low = 0x80;
    high = 0xBF;
  }
  return {Utf8Prefix::kCharacter, size};
}

std::optional<size_t> FindInvalidUtf8(absl::string_view bytes) {
  for (size_t at = 0; at < bytes.size();) {
    const Utf8Prefix prefix = ScanUtf8(bytes.substr(at));
    if (prefix.kind != Utf8Prefix::kCharacter) return at;
    at += prefix.size;
  }
  return std::nullopt;
}

char32_t PreviousChar(absl::string_view text, size_t& at) {
  do {
    --at;
  } while ((text[at] & 0xC0) == 0x80);
  size_t start = at;
  return NextChar(text, start);
}

void AppendChar(char32_t c, std::string& out) {
  if (c < 0x80) {
    out.push_back(static_cast<char>(c));
    return;
  }
  uint8_t bytes[4];
  const auto size = utf8proc_encode_char(static_cast<int32_t>(c), bytes);
  out.append(reinterpret_cast<const char*>(bytes), size);
}

bool IsWhiteSpace(char32_t c) {
  const auto category = utf8proc_category(static_cast<int32_t>(c));
  return (c >= '\t' && c <= '\r') || c == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool IsWordChar(char32_t c) {
  const auto category = utf8proc_category(static_cast<int32_t>(c));
  const bool is_joiner = c == 0x200C || c == 0x200D;
  const bool is_enclosed_letter =
      (c >= 0x24B6 && c <= 0x24E9) || (c >= 0x1F130 && c <= 0x1F149) ||
      (c >= 0x1F150 && c <= 0x1F169) || (c >= 0x1F170 && c <= 0x1F189);
  // From Lu to Nl lie the letters, the marks, and the digits.
  return (category >= UTF8PROC_CATEGORY_LU &&
          category <= UTF8PROC_CATEGORY_NL) ||
         category == UTF8PROC_CATEGORY_PC || is_joiner || is_enclosed_letter;
}

std::string ToNormalForm(absl::string_view text, NormalForm form) {
  if (std::all_of(text.begin(), text.end(),
                  [](char c) { return (c & 0x80) == 0; })) {
    return std::string(text);
  }
  std::vector<int32_t> chars = Decompose(text, form.compatibility);
  std::string out;
  out.reserve(text.size());
  for (auto begin = chars.begin(); begin != chars.end();) {
    // U+11A7 composes with nothing, but utf8proc 2.8 would drop it after a
    // Hangul syllable, so it starts a stretch of its own.
    const auto end = std::find(begin + 1, chars.end(), 0x11A7);
    auto count = end - begin;
    if (form.composed) {
      count = utf8proc_normalize_utf32(
          &*begin, count,
          static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE));
    }
    std::for_each_n(begin, count, [&out](int32_t c) { AppendChar(c, out); });
    begin = end;
  }
  return out;
}

std::string ToByteLevel(absl::string_view bytes) {
  std::string spelling;
  for (const char byte : bytes) {
    AppendChar(kByteAlphabet.char_of[static_cast<uint8_t>(byte)], spelling);
  }
  return spelling;
}

std::optional<std::string> FromByteLevel(absl::string_view spelling) {
  std::string bytes;
  for (size_t at = 0; at < spelling.size();) {
    const char32_t c = NextChar(spelling, at);
    if (c >= kByteAlphabet.byte_of.size() || kByteAlphabet.byte_of[c] < 0) {
      return std::nullopt;
    }
    bytes.push_back(static_cast<char>(kByteAlphabet.byte_of[c]));
  }
  return bytes;
}

}  // namespace anyshard::text
