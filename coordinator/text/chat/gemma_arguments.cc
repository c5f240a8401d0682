#include "coordinator/text/chat/gemma_arguments.h"

#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "coordinator/text/chat/literal.h"

namespace anyshard::chat {
namespace {

bool IsBlank(absl::string_view unit) { return absl::ascii_isspace(unit[0]); }

void AppendQuoted(absl::string_view text, std::string& json) {
  json += '"';
  AppendJsonEscaped(text, json);
  json += '"';
}

// What stands between two `quote`s, if `text` is just that.
std::optional<absl::string_view> Unquote(absl::string_view text,
                                         absl::string_view quote) {
  if (absl::ConsumePrefix(&text, quote) && absl::ConsumeSuffix(&text, quote))
    return text;
  return std::nullopt;
}

}  // namespace

std::string GemmaArguments::Push(absl::string_view unit) {
  switch (state_) {
    case State::kKey:
      OnKey(unit);
      break;
    case State::kBeforeValue:
      OnBeforeValue(unit);
      break;
    case State::kString:
      OnString(unit);
      break;
    case State::kLiteral:
      OnLiteral(unit);
      break;
    case State::kAfterValue:
      OnAfterValue(unit);
      break;
  }
  return std::exchange(json_, "");
}

std::string GemmaArguments::Flush() {
  if (held_.empty()) return "";
  if (state_ == State::kKey) WriteKey();
  if (state_ == State::kLiteral) WriteLiteral();
  if (state_ == State::kString) json_ += '"';
  held_.clear();
  return std::exchange(json_, "");
}

void GemmaArguments::OnKey(absl::string_view unit) {
  if (held_.empty() && IsBlank(unit)) return;
  if (held_.empty() && Closes(unit)) return OnAfterValue(unit);
  if (unit != ":" ||
      (absl::StartsWith(held_, kGemmaQuote) &&
       !Unquote(absl::StripTrailingAsciiWhitespace(held_), kGemmaQuote)))
    return absl::StrAppend(&held_, unit);
  WriteKey();
  json_ += ": ";
  state_ = State::kBeforeValue;
}

void GemmaArguments::OnBeforeValue(absl::string_view unit) {
  if (IsBlank(unit)) return;
  if (unit == "]" && Closes(unit)) return OnAfterValue(unit);
  WriteComma();
  if (unit == kGemmaQuote) {
    json_ += '"';
    state_ = State::kString;
  } else if (unit == "{" || unit == "[") {
    absl::StrAppend(&json_, unit);
    closers_ += unit == "{" ? '}' : ']';
    state_ = unit == "{" ? State::kKey : State::kBeforeValue;
  } else {
    state_ = State::kLiteral;
    OnLiteral(unit);
  }
}

void GemmaArguments::OnString(absl::string_view unit) {
  if (!held_.empty()) {
    if (IsBlank(unit)) return absl::StrAppend(&held_, unit);
    if (unit == "," || Closes(unit)) {
      held_.clear();
      json_ += '"';
      return OnAfterValue(unit);
    }
    AppendJsonEscaped(std::exchange(held_, ""), json_);
  }
  if (unit != kGemmaQuote) return AppendJsonEscaped(unit, json_);
  if (!quotes_are_tokens_) return absl::StrAppend(&held_, unit);
  json_ += '"';
  state_ = State::kAfterValue;
}

void GemmaArguments::OnLiteral(absl::string_view unit) {
  if (in_json_string_) {
    in_json_string_ = escaped_ || unit != "\"";
    escaped_ = !escaped_ && unit == "\\";
  } else if (unit == "," || Closes(unit)) {
    WriteLiteral();
    return OnAfterValue(unit);
  } else {
    in_json_string_ = held_.empty() && unit == "\"";
  }
  absl::StrAppend(&held_, unit);
}

void GemmaArguments::OnAfterValue(absl::string_view unit) {
  if (IsBlank(unit)) return;
  if (Closes(unit)) {
    absl::StrAppend(&json_, unit);
    closers_.pop_back();
    owes_comma_ = false;
    state_ = State::kAfterValue;
    return;
  }
  // A comma is written only once an item follows, since JSON allows no other.
  owes_comma_ = true;
  const bool in_object = absl::EndsWith(closers_, "}");
  state_ = in_object ? State::kKey : State::kBeforeValue;
  if (unit == ",") return;
  return in_object ? OnKey(unit) : OnBeforeValue(unit);
}

bool GemmaArguments::Closes(absl::string_view unit) const {
  return unit.size() == 1 && absl::EndsWith(closers_, unit);
}

void GemmaArguments::WriteComma() {
  if (std::exchange(owes_comma_, false)) json_ += ", ";
}

void GemmaArguments::WriteKey() {
  WriteComma();
  const absl::string_view key = absl::StripTrailingAsciiWhitespace(held_);
  AppendQuoted(
      Unquote(key, kGemmaQuote).value_or(Unquote(key, "\"").value_or(key)),
      json_);
  held_.clear();
}

void GemmaArguments::WriteLiteral() {
  const absl::string_view text = absl::StripTrailingAsciiWhitespace(held_);
  absl::string_view rest = text;
  const std::optional<std::string> literal = ConsumeLiteral(rest);
  if (literal && rest.empty()) {
    json_ += *literal;
  } else {
    AppendQuoted(text, json_);
  }
  held_.clear();
}

}  // namespace anyshard::chat
