#include "coordinator/text/tokenizer/token_decoder.h"

#include <cstdint>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "coordinator/text/tokenizer/normalizer.h"
#include "coordinator/text/tokenizer/pre_tokenizer.h"
#include "coordinator/text/tokenizer/tokenizer_json.h"
#include "coordinator/text/unicode.h"

namespace anyshard::text {
namespace {

bool SpellsByte(absl::string_view token) {
  return token.size() == 6 && absl::StartsWith(token, "<0x") &&
         absl::ascii_isxdigit(token[3]) && absl::ascii_isxdigit(token[4]) &&
         token[5] == '>';
}

}  // namespace

TokenDecoder::TokenDecoder(const JsonField& config)
    : join_with_spaces_(!config.present()) {
  // In any other order, a step would act across tokens or on each one's ends.
  enum Stage { kStart, kSpaces, kBytes, kFused, kStripped };
  Stage stage = kStart;
  for (const JsonField& step : PipelineSteps(config, "decoders")) {
    const absl::string_view type = step["type"].String();
    if (type == "Replace" && stage < kSpaces) {
      space_mark_ = ReadReplacePattern(step);
      if (step["content"].String() != " ") {
        step["content"].Refuse("only a space is");
      }
      stage = kSpaces;
    } else if (type == "Metaspace" && stage < kSpaces) {
      space_mark_ = std::string(OneCharacter(step["replacement"]));
      first_token_has_no_spaces_ =
          ReadPrependScheme(step) != PrependScheme::kNever;
      stage = kSpaces;
    } else if (type == "ByteFallback" && stage < kBytes) {
      byte_fallback_ = true;
      stage = kBytes;
    } else if (type == "ByteLevel" && stage < kBytes) {
      byte_level_ = true;
      stage = kFused;
    } else if (type == "Fuse" && stage <= kFused) {
      stage = kFused;
    } else if (type == "Strip" && stage == kFused) {
      strip_character_ = std::string(OneCharacter(step["content"]));
      strip_count_ = static_cast<int>(step["start"].Int(0, INT32_MAX));
      if (step["stop"].Int(0, INT32_MAX) != 0) step["stop"].Refuse("only 0 is");
      stage = kStripped;
    } else {
      step["type"].Refuse(
          "only Replace or Metaspace, ByteFallback or ByteLevel, Fuse and then "
          "Strip are, in that order");
    }
  }
}

TokenDecoder::Decoded TokenDecoder::Decode(absl::string_view spelling,
                                           bool is_first) const {
  if (join_with_spaces_) return {absl::StrCat(is_first ? "" : " ", spelling)};
  std::string text(spelling);
  if (!space_mark_.empty()) {
    const bool drop = is_first && first_token_has_no_spaces_;
    absl::StrReplaceAll({{space_mark_, drop ? "" : " "}}, &text);
  }
  if (byte_fallback_ && SpellsByte(text)) {
    const int byte = std::stoi(text.substr(3, 2), nullptr, 16);
    return {std::string(1, static_cast<char>(byte)), true};
  }
  // Added tokens are stored as plain text, and may lie outside the alphabet.
  if (byte_level_) return {FromByteLevel(text).value_or(text)};
  return {std::move(text)};
}

}  // namespace anyshard::text
