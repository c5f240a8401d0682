#include "coordinator/text/tokenizer/tokenizer_parts.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "coordinator/text/tokenizer/tokenizer.h"

namespace anyshard::text {
namespace {

constexpr size_t kMaxTemplateTokens = 1024;
constexpr size_t kMaxAddedTokensBytes = 16 * kMiB;  // Of all together.

TokenizerParts::Token& Define(int32_t id, absl::string_view spelling,
                              TokenizerParts& parts) {
  if (static_cast<size_t>(id) >= parts.tokens.size()) {
    parts.tokens.resize(id + 1);
  }
  TokenizerParts::Token& token = parts.tokens[id];
  token.spelling = spelling;
  token.exists = true;
  return token;
}

void ReadAddedTokens(const JsonField& list, TokenizerParts& parts) {
  // Like `tokenizers`, this numbers new tokens in order after the vocabulary,
  // whatever their "id" fields say.
  auto next_id = static_cast<int32_t>(parts.model.size());
  size_t total_bytes = 0;
  for (const JsonField& item : list.Items()) {
    const absl::string_view content = item["content"].String();
    if (content.empty()) continue;
    const bool special = item["special"].Bool(false);
    const bool normalized = item["normalized"].Bool(!special);
    const std::string pattern =
        normalized ? parts.normalizer.Apply(content) : std::string(content);
    total_bytes += pattern.size();
    if (pattern.size() > kMaxAddedTokenBytes) {
      item["content"].Fail(absl::StrCat("is longer than the limit of ",
                                        kMaxAddedTokenBytes, " bytes"));
    } else if (total_bytes > kMaxAddedTokensBytes || next_id > kMaxTokenId) {
      list.Fail(absl::StrCat("exceeds the limit of ",
                             FormatBytes(kMaxAddedTokensBytes), " or of id ",
                             kMaxTokenId));
    }
    if (!list.ok()) return;

    const auto entry =
        parts.added_ids
            .try_emplace(content, parts.model.IdOf(content).value_or(next_id))
            .first;
    const int32_t id = entry->second;
    if (id == next_id) ++next_id;
    TokenizerParts::Token& token = Define(id, entry->first, parts);
    token.is_special |= special;
    token.is_normalized = normalized;
    (normalized ? parts.normalized_tokens : parts.raw_tokens)
        .Add(pattern, {.id = id,
                       .lstrip = item["lstrip"].Bool(false),
                       .rstrip = item["rstrip"].Bool(false),
                       .single_word = item["single_word"].Bool(false)});
  }
}

void ReadTemplate(const JsonField& step, TokenizerParts& parts) {
  int texts = 0;
  for (const JsonField& piece : step["single"].Items()) {
    if (piece["Sequence"].present()) {
      ++texts;
      continue;
    }
    const absl::string_view name = piece["SpecialToken"]["id"].String();
    const JsonField ids = step["special_tokens"][name]["ids"];
    if (!ids.present()) ids.Fail("is missing");
    std::vector<int32_t>& side = texts == 0 ? parts.prefix : parts.suffix;
    for (const JsonField& id : ids.Items()) {
      side.push_back(static_cast<int32_t>(id.Int(0, kMaxTokenId)));
    }
    if (side.size() > kMaxTemplateTokens) {
      step["single"].Fail(absl::StrCat("adds more than the limit of ",
                                       kMaxTemplateTokens, " tokens"));
      return;
    }
  }
  if (texts != 1) step["single"].Fail("must hold the text exactly once");
}

void ReadPostProcessor(const JsonField& config, TokenizerParts& parts) {
  bool has_template = false;
  for (const JsonField& step : PipelineSteps(config, "processors")) {
    const absl::string_view type = step["type"].String();
    if (type == "TemplateProcessing" && !std::exchange(has_template, true)) {
      ReadTemplate(step, parts);
    } else if (type != "ByteLevel") {  // That one only adjusts offsets.
      step["type"].Refuse("only ByteLevel and one TemplateProcessing are");
    }
  }
}

}  // namespace

TokenizerParts::TokenizerParts(const JsonField& settings, TokenizerJson& file)
    : model(settings["model"], file),
      normalizer(settings["normalizer"]),
      pre_tokenizer(settings["pre_tokenizer"]),
      decoder(settings["decoder"]) {
  ReadPostProcessor(settings["post_processor"], *this);
  if (!settings.ok()) return;

  for (size_t i = 0; i < file.ids.size(); ++i) {
    Define(file.ids[i], model.tokens().Get(i), *this);
  }
  ReadAddedTokens(settings["added_tokens"], *this);
  for (Token& token : tokens) {
    if (!token.exists) continue;
    const TokenDecoder::Decoded decoded = Decode(token, /*is_first=*/false);
    token.is_fallback_byte = decoded.is_fallback_byte;
    token.bytes_index = bytes.size();
    bytes.Add(decoded.bytes);
    max_token_bytes =
        std::max(max_token_bytes, static_cast<int64_t>(decoded.bytes.size()));
  }
}

const TokenizerParts::Token* TokenizerParts::Find(int32_t id) const {
  const auto index = static_cast<size_t>(id);
  return index < tokens.size() && tokens[index].exists ? &tokens[index]
                                                       : nullptr;
}

TokenDecoder::Decoded TokenizerParts::Decode(const Token& token,
                                             bool is_first) const {
  // A token that is matched in normalized text stands for that text.
  return token.is_normalized
             ? decoder.Decode(normalizer.Apply(token.spelling), is_first)
             : decoder.Decode(token.spelling, is_first);
}

}  // namespace anyshard::text
