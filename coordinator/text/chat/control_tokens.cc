#include "coordinator/text/chat/control_tokens.h"

#include <algorithm>
#include <random>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "coordinator/text/jinja/limits.h"
#include "coordinator/text/jinja/strings.h"
#include "coordinator/text/tokenizer/tokenizer.h"
#include "coordinator/text/unicode.h"

namespace anyshard::chat {
namespace {

using jinja::Arena;
using jinja::Value;

bool IsControl(absl::string_view token,
               const std::vector<absl::string_view>& sources,
               const std::vector<std::string>& markers) {
  if (absl::StartsWith(token, "<|") || absl::StartsWith(token, "<｜") ||
      std::count(markers.begin(), markers.end(), token) > 0)
    return true;
  const bool is_tag = (token.front() == '<' && token.back() == '>') ||
                      (token.front() == '[' && token.back() == ']');
  return is_tag &&
         std::any_of(sources.begin(), sources.end(), [&](auto source) {
           return absl::StrContains(source, token);
         });
}

absl::Status TooLarge() {
  return absl::InvalidArgumentError(
      "the chat spells too many control tokens to be rendered within the "
      "limits of memory");
}

}  // namespace

ControlTokens::ControlTokens(
    const text::Tokenizer& tokenizer,
    const std::vector<absl::string_view>& template_sources, OutputFormat format)
    : tokenizer_(tokenizer) {
  const std::vector<std::string> markers = OutputMarkers(format);
  std::vector<absl::string_view> all;
  for (const int32_t id : tokenizer.AddedIds()) {
    const absl::string_view token = tokenizer.Spelling(id);
    if (!tokenizer.IsSpecial(id) &&
        !IsControl(token, template_sources, markers))
      continue;
    ids_.push_back(id);
    all.push_back(token);
  }
  std::sort(all.begin(), all.end());
  for (const absl::string_view token : all) {
    if (!spellings_.empty() && absl::StartsWith(token, spellings_.back()))
      continue;
    spellings_.emplace_back(token);
    first_bytes_.set(static_cast<uint8_t>(token[0]));
  }
  const OutputFormat taught =
      DetectOutputFormat(absl::StrJoin(template_sources, ""));
  think_ = MarkersOf(taught.reasoning);
  all_markers_ = UnitMarkers(taught);
  unparsed_with_tools_ = UnparsedMarkers(taught, format);
  unparsed_without_tools_ =
      UnparsedMarkers(taught, {.reasoning = format.reasoning});
}

ControlTokens::Markers ControlTokens::UnparsedMarkers(
    OutputFormat taught, OutputFormat parsed) const {
  if (parsed.reasoning != ReasoningFormat::kNone)
    taught.reasoning = ReasoningFormat::kNone;
  if (parsed.tool_calls != ToolCallFormat::kNone)
    taught.tool_calls = ToolCallFormat::kNone;
  Markers markers = UnitMarkers(taught);
  // Some of these also frame whole messages.
  for (const absl::string_view token : TokenMarkers(taught))
    std::erase(markers, token);
  for (const int32_t id : ids_) {
    if (!tokenizer_.IsSpecial(id)) continue;
    std::erase_if(markers, [&](absl::string_view marker) {
      return absl::StrContains(marker, tokenizer_.Spelling(id));
    });
  }
  return markers;
}

std::string ControlTokens::NewMark() {
  // The first digit occurs only once, so no digits around a mark can shift it.
  std::random_device device;
  uint64_t bits = std::uniform_int_distribution<uint64_t>()(device);
  std::string mark = "9";
  for (int i = 0; i < 20; ++i, bits /= 9)
    mark += static_cast<char>('0' + bits % 9);
  return mark;
}

absl::StatusOr<Value> ControlTokens::Mark(Value value, absl::string_view mark,
                                          Arena& arena) const {
  return MarkAll(value, /*keys_are_tags=*/false, mark, arena);
}

absl::StatusOr<Value> ControlTokens::MarkTools(Value tools,
                                               absl::string_view mark,
                                               Arena& arena) const {
  return MarkAll(tools, /*keys_are_tags=*/true, mark, arena);
}

absl::StatusOr<Value> ControlTokens::MarkAnswer(Value message,
                                                AnswerPlace place,
                                                absl::string_view mark,
                                                Arena& arena) const {
  const Markers& kept = place.is_open    ? all_markers_
                        : place.may_call ? unparsed_with_tools_
                                         : unparsed_without_tools_;
  bool may_have_reasoning =
      !message["reasoning"].is_string() || message["reasoning"].size() == 0;
  const auto mark_text = [&](Value text) {
    return MarkAnswerText(text.text(), kept,
                          std::exchange(may_have_reasoning, false), mark,
                          arena);
  };
  Value content = message["content"];
  if (content.is_string()) {
    ASSIGN_OR_RETURN(content, mark_text(content));
  } else {
    std::vector<Value> parts;
    for (const Value part : content.items()) {
      const absl::string_view key = part["type"].text();
      ASSIGN_OR_RETURN(const Value text, mark_text(part[key]));
      parts.push_back(WithEntry(part, key, text, arena));
    }
    content = arena.NewList(parts);
  }
  ASSIGN_OR_RETURN(message,
                   Mark(WithEntry(message, "content", {}, arena), mark, arena));
  return WithEntry(message, "content", content, arena);
}

absl::StatusOr<Value> ControlTokens::MarkAnswerText(absl::string_view text,
                                                    const Markers& kept,
                                                    bool may_have_reasoning,
                                                    absl::string_view mark,
                                                    Arena& arena) const {
  size_t open = text.npos, close = text.npos;
  if (may_have_reasoning && !think_.open.empty() &&
      absl::StartsWith(absl::StripLeadingAsciiWhitespace(text), think_.open)) {
    open = text.find(think_.open);
    close = text.find(think_.close, open);
  }
  const auto kept_size = [&](size_t at) -> size_t {
    if (at == open) return think_.open.size();
    if (at == close) return think_.close.size();
    for (const absl::string_view marker : kept) {
      if (marker[0] == text[at] && absl::StartsWith(text.substr(at), marker))
        return marker.size();
    }
    return 0;
  };
  std::string marked;
  size_t copied = 0;
  for (size_t at = 0; at < text.size();) {
    const size_t size = kept_size(at);
    if (size == 0) {
      ++at;
      continue;
    }
    ASSIGN_OR_RETURN(const Value before,
                     MarkText(text.substr(copied, at - copied), mark, arena));
    absl::StrAppend(&marked, before.text(), text.substr(at, size));
    copied = at += size;
  }
  ASSIGN_OR_RETURN(const Value rest,
                   MarkText(text.substr(copied), mark, arena));
  return copied == 0 ? rest
                     : arena.NewString(absl::StrCat(marked, rest.text()));
}

absl::StatusOr<Value> ControlTokens::MarkAll(Value value, bool keys_are_tags,
                                             absl::string_view mark,
                                             Arena& arena) const {
  if (value.is_string()) return MarkText(value.text(), mark, arena);
  std::vector<Value> items;
  if (value.is_list()) {
    items.assign(value.items().begin(), value.items().end());
  } else if (value.is_dict()) {
    for (const auto& [key, item] : value.dict().entries())
      items.insert(items.end(), {key, item});
  }
  bool changed = false;
  for (size_t i = 0; i < items.size(); ++i) {
    const Value before = items[i];
    if (before.is_number()) continue;
    ASSIGN_OR_RETURN(items[i], MarkAll(before, keys_are_tags, mark, arena));
    if (keys_are_tags && value.is_dict() && i % 2 == 0)
      items[i] = MarkTagName(items[i], mark, arena);
    changed |= items[i].address() != before.address();
  }
  if (!changed) return value;
  if (value.is_list()) return arena.NewList(items);
  jinja::Dict& dict = arena.NewDict();
  for (size_t i = 0; i < items.size(); i += 2)
    arena.Set(dict, items[i], items[i + 1]);
  return Value::Object(dict);
}

Value ControlTokens::MarkTagName(Value key, absl::string_view mark,
                                 Arena& arena) const {
  // Templates look these up, and write such tags of their own accord.
  for (const char* known : {"type", "function", "name", "description",
                            "parameters", "properties"}) {
    if (key.text() == known) return key;
  }
  if (!BeginsToken(absl::StrCat("<", key.text(), ">")) &&
      !BeginsToken(absl::StrCat("</", key.text(), ">")))
    return key;
  return arena.NewString(absl::StrCat(mark, key.text()));
}

absl::StatusOr<Value> ControlTokens::MarkText(absl::string_view text,
                                              absl::string_view mark,
                                              Arena& arena) const {
  // A template may trim the text, and join it to one that completes a token.
  const absl::string_view solid = jinja::StripSpace(text, jinja::kRight);
  const auto with_marks = [&](auto needs_mark) -> absl::StatusOr<Value> {
    std::string marked;
    size_t copied = 0;
    for (size_t at = 0; at < solid.size();) {
      const absl::string_view rest = solid.substr(at);
      text::NextChar(solid, at);
      if (!needs_mark(rest)) continue;
      absl::StrAppend(&marked, text.substr(copied, at - copied), mark);
      copied = at;
      if (std::ssize(marked) > jinja::kMaxTextBytes) return TooLarge();
    }
    if (marked.empty()) return Value::String(text);
    if (arena.bytes() > jinja::kMaxMemoryBytes) return TooLarge();
    absl::StrAppend(&marked, text.substr(copied));
    return arena.NewString(marked);
  };
  ASSIGN_OR_RETURN(const Value marked, with_marks([&](absl::string_view rest) {
                     return BeginsToken(rest);
                   }));
  if (!HasTokenOnceNormalized(marked.text())) return marked;
  // There is no telling which characters the normalizer makes the token from.
  return with_marks([&](absl::string_view rest) {
    return !absl::ascii_isalnum(rest[0]) || BeginsToken(rest);
  });
}

bool ControlTokens::BeginsToken(absl::string_view text) const {
  if (!first_bytes_[static_cast<uint8_t>(text[0])]) return false;
  const auto next = std::upper_bound(
      spellings_.begin(), spellings_.end(), text,
      [](absl::string_view a, absl::string_view b) { return a < b; });
  if (next != spellings_.begin() && absl::StartsWith(text, next[-1]))
    return true;
  // Words that merely end like the start of a token include roles and keys.
  return next != spellings_.end() && absl::StartsWith(*next, text) &&
         !absl::ascii_isalnum(text[0]);
}

bool ControlTokens::HasTokenOnceNormalized(absl::string_view text) const {
  const std::vector<int32_t> found = tokenizer_.FindNormalizedTokens(text);
  return std::any_of(found.begin(), found.end(), [&](int32_t id) {
    return std::binary_search(ids_.begin(), ids_.end(), id);
  });
}

}  // namespace anyshard::chat
