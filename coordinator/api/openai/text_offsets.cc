#include "coordinator/api/openai/text_offsets.h"

#include <algorithm>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "coordinator/text/unicode.h"

namespace anyshard::api {
namespace {

// The most characters that normalization is taken to join into one.
constexpr int kMaxComposed = 4;

// How many tokens the tokenizer puts before a text.
size_t CountAddedBefore(const text::Tokenizer& tokenizer) {
  const auto with = tokenizer.Encode("a", /*add_special_tokens=*/true);
  const auto without = tokenizer.Encode("a", /*add_special_tokens=*/false);
  if (!with.ok() || !without.ok()) return 0;
  return std::ranges::search(*with, *without).begin() - with->begin();
}

size_t CountSpaces(absl::string_view text) {
  return std::min(text.find_first_not_of(' '), text.size());
}

// Some bytes at the start of a text, and those of its decoded form that stand
// for them.
struct Match {
  size_t given;
  size_t decoded;
};

// Neither text is empty, and so nor is the match.
Match NextMatch(absl::string_view given, absl::string_view decoded) {
  size_t first = 0;
  const char32_t c = text::NextChar(given, first);
  if (absl::StartsWith(decoded, given.substr(0, first))) return {first, first};
  size_t end = 0;
  for (int count = 0; count < kMaxComposed && end < given.size(); ++count) {
    text::NextChar(given, end);
    for (const bool compatibility : {false, true}) {
      const std::string normal = text::ToNormalForm(
          given.substr(0, end),
          {.composed = true, .compatibility = compatibility});
      if (absl::StartsWith(decoded, normal)) return {end, normal.size()};
    }
  }
  if (text::IsWhiteSpace(c)) return {first, 0};
  if (decoded.front() == ' ') return {0, 1};
  return {first, text::ScanUtf8(decoded).size};
}

}  // namespace

int64_t CountCharacters(absl::string_view text) {
  return std::ranges::count_if(text,
                               [](char byte) { return (byte & 0xC0) != 0x80; });
}

int64_t DecodedOffsets::Push(int32_t id) {
  const std::string piece = detokenizer_.Push(id);
  const int64_t begin = end_;
  end_ += CountCharacters(piece);
  // The piece may begin with U+FFFD for a character that others left open.
  const absl::string_view own = tokenizer_.Bytes(id);
  const bool whole =
      !own.empty() && absl::EndsWith(piece, own) && !text::FindInvalidUtf8(own);
  return whole ? end_ - CountCharacters(own) : begin;
}

std::vector<int64_t> EncodedOffsets(const text::Tokenizer& tokenizer,
                                    absl::string_view text,
                                    std::span<const int32_t> ids,
                                    bool add_special_tokens) {
  const size_t added = add_special_tokens
                           ? std::min(CountAddedBefore(tokenizer), ids.size())
                           : 0;
  std::string decoded;
  std::vector<size_t> starts;  // In `decoded`.
  for (const int32_t id : ids.subspan(added)) {
    starts.push_back(decoded.size());
    absl::StrAppend(&decoded, tokenizer.Bytes(id));
  }

  std::vector<int64_t> offsets(added, 0);
  int64_t offset = 0;
  size_t at = 0;
  for (const size_t start : starts) {
    while (!text.empty() && at < decoded.size()) {
      const absl::string_view rest = absl::string_view(decoded).substr(at);
      // SentencePiece adds its space before those that the text has.
      const bool added_space = (at == 0 || decoded[at - 1] != ' ') &&
                               rest.front() == ' ' &&
                               CountSpaces(rest) > CountSpaces(text);
      const Match match = added_space ? Match{0, 1} : NextMatch(text, rest);
      if (at + match.decoded > start) break;
      offset += CountCharacters(text.substr(0, match.given));
      text.remove_prefix(match.given);
      at += match.decoded;
    }
    offsets.push_back(offset);
  }
  return offsets;
}

}  // namespace anyshard::api
