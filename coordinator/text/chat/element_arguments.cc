#include "coordinator/text/chat/element_arguments.h"

#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "coordinator/text/chat/literal.h"

namespace anyshard::chat {
namespace {

using jinja::Kind;

bool IsOnlySpace(absl::string_view text) {
  return absl::StripLeadingAsciiWhitespace(text).empty();
}

std::string LeafToJson(absl::string_view text, ArgumentType type) {
  if (IsOnlySpace(text) && !type.Allows(Kind::kString)) {
    if (type.Allows(Kind::kList)) return "[]";
    if (type.Allows(Kind::kDict)) return "{}";
    if (type.Allows(Kind::kNone)) return "null";
  }
  return type.ToJson(text, /*python_words=*/false);
}

}  // namespace

ElementArguments::ElementArguments(absl::string_view token,
                                   const ValueSchema& parameters)
    : token_(token), open_({{.schema = parameters, .closer = '}'}}) {}

bool ElementArguments::Takes(absl::string_view unit) const {
  return !is_broken_ && (in_value() || !tag_.empty() || IsOnlySpace(unit) ||
                         absl::StartsWith(unit, token_));
}

std::string ElementArguments::Push(absl::string_view unit) {
  const bool begins_tag = absl::StartsWith(unit, token_);
  if (begins_tag && in_value()) AddText(std::exchange(tag_, ""));
  if (begins_tag || !tag_.empty()) {
    absl::StrAppend(&tag_, unit);
    if (unit.back() == '>') OnTag();
  } else if (in_value()) {
    AddText(unit);
  }
  return std::exchange(json_, "");
}

std::string ElementArguments::Close() {
  if (!tag_.empty() && !in_value()) return Flush();
  AddText(std::exchange(tag_, ""));
  while (open_.size() > 1) CloseElement();
  return std::exchange(json_, "") + '}';
}

std::string ElementArguments::Flush() {
  const std::string held = text_ + tag_;
  if (held.empty()) return "";
  const Element& element = open_.back();
  if (element.children > 0) json_ += ", ";
  if (!in_value() || !element.type.is_only_string()) json_ += '"';
  AppendJsonEscaped(held, json_);
  return std::exchange(json_, "");
}

bool ElementArguments::IsClosedBy(absl::string_view unit) const {
  return open_.size() > 1 && absl::ConsumePrefix(&unit, token_) &&
         absl::ConsumePrefix(&unit, "</") && absl::ConsumeSuffix(&unit, ">") &&
         unit == open_.back().name;
}

void ElementArguments::OnTag() {
  absl::string_view name = absl::StripPrefix(tag_, token_);
  const bool opens = absl::ConsumePrefix(&name, "<") && name[0] != '/';
  if (IsClosedBy(tag_)) {
    CloseElement();
  } else if (opens && IsOnlySpace(text_) &&
             !open_.back().type.is_only_string()) {
    OpenElement(absl::StripSuffix(name, ">"));
  } else if (in_value()) {
    AddText(tag_);
  } else {
    is_broken_ = true;
    return;
  }
  tag_.clear();
}

void ElementArguments::AddText(absl::string_view text) {
  if (open_.back().type.is_only_string()) return AppendJsonEscaped(text, json_);
  absl::StrAppend(&text_, text);
}

void ElementArguments::OpenElement(absl::string_view name) {
  Element& parent = open_.back();
  if (parent.closer == 0) {
    const bool is_array = parent.type.Allows(Kind::kList) &&
                          (name == "item" || !parent.type.Allows(Kind::kDict));
    json_ += is_array ? '[' : '{';
    parent.closer = is_array ? ']' : '}';
    text_.clear();
  }
  const size_t index = parent.children++;
  if (index > 0) json_ += ", ";
  ValueSchema schema;
  if (parent.closer == ']') {
    schema = parent.schema.OfItem(index);
  } else {
    schema = parent.schema.OfEntry(name);
    json_ += '"';
    AppendJsonEscaped(name, json_);
    json_ += "\": ";
  }
  const ArgumentType type = schema.Type();
  if (type.is_only_string()) json_ += '"';
  open_.push_back({std::string(name), std::move(schema), type});
}

void ElementArguments::CloseElement() {
  const Element& element = open_.back();
  if (element.closer != 0) {
    json_ += element.closer;
  } else if (element.type.is_only_string()) {
    json_ += '"';
  } else {
    json_ += LeafToJson(std::exchange(text_, ""), element.type);
  }
  open_.pop_back();
}

}  // namespace anyshard::chat
