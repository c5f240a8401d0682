#include "coordinator/text/tokenizer/detokenizer.h"

#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "coordinator/text/tokenizer/tokenizer_parts.h"
#include "coordinator/text/unicode.h"

namespace anyshard::text {

Detokenizer::Detokenizer(const Tokenizer& tokenizer,
                         std::span<const int32_t> prompt,
                         bool skip_special_tokens)
    : parts_(tokenizer.parts_.get()),
      skip_special_tokens_(skip_special_tokens),
      strips_left_(parts_->decoder.strip_count()) {
  for (const int32_t id : prompt) Push(id);
}

std::string Detokenizer::Push(int32_t id) {
  std::string text;
  const TokenizerParts::Token* token = parts_->Find(id);
  if (token == nullptr || (token->is_special && skip_special_tokens_)) {
    return text;
  }
  if (in_byte_run_ && !token->is_fallback_byte) Drain(/*last=*/true, text);
  in_byte_run_ = token->is_fallback_byte;
  if (std::exchange(is_first_, false)) {
    pending_ = parts_->Decode(*token, /*is_first=*/true).bytes;
  } else {
    absl::StrAppend(&pending_, parts_->bytes.Get(token->bytes_index));
  }
  Drain(/*last=*/false, text);
  return StripStart(std::move(text));
}

std::string Detokenizer::Finish() {
  std::string text;
  Drain(/*last=*/true, text);
  return StripStart(std::move(text));
}

void Detokenizer::Drain(bool last, std::string& text) {
  constexpr absl::string_view kReplacement = "\uFFFD";
  absl::string_view rest = pending_;
  while (!rest.empty()) {
    Utf8Prefix prefix = ScanUtf8(rest);
    if (byte_run_broken_) prefix.kind = Utf8Prefix::kInvalid;
    if (prefix.kind == Utf8Prefix::kTruncated && !last) break;
    const bool valid = prefix.kind == Utf8Prefix::kCharacter;
    // Byte-level text gets one U+FFFD for a broken character; a broken run of
    // byte tokens gets one for each of its bytes.
    if (!valid && in_byte_run_) {
      byte_run_broken_ = true;
      prefix.size = 1;
    }
    absl::StrAppend(&text, valid ? rest.substr(0, prefix.size) : kReplacement);
    rest.remove_prefix(prefix.size);
  }
  pending_.erase(0, pending_.size() - rest.size());
  if (last) byte_run_broken_ = false;
}

std::string Detokenizer::StripStart(std::string text) {
  const absl::string_view character = parts_->decoder.strip_character();
  size_t at = 0;
  while (strips_left_ > 0 && at < text.size()) {
    if (absl::StartsWith(absl::string_view(text).substr(at), character)) {
      at += character.size();
      --strips_left_;
    } else {
      strips_left_ = 0;
    }
  }
  text.erase(0, at);
  return text;
}

}  // namespace anyshard::text
