#include "coordinator/grammar/value_rules.h"

#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "coordinator/grammar/regex_parser.h"
#include "coordinator/text/chat/gemma_arguments.h"
#include "coordinator/text/chat/literal.h"
#include "coordinator/text/jinja/from_json.h"

namespace anyshard::grammar {
namespace {

// After its first quote. No escape stands for half of a character.
constexpr absl::string_view kRestOfString =
    R"(([ !#-\[\]-\u{d7ff}\u{e000}-\u{10ffff}]|\\(["\\/bfnrt]|u()"
    R"([0-9a-cA-CefEF][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}|)"
    R"([dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})))*")";

Count OneFewer(Count count) {
  return {std::max<int64_t>(0, count.least - 1),
          count.is_bounded() ? count.most - 1 : count.most};
}

Pattern PatternOf(const String& string) {
  return string.pattern.value_or(Pattern::Of(CharSet::All(), string.length));
}

}  // namespace

std::optional<Expression> SomeMembers(Rules& rules,
                                      std::span<const Member> members,
                                      const Expression& separator) {
  // From the end: what follows a member, and what may come first from there on.
  Expression rest;
  std::optional<Expression> first;
  for (auto member = members.rbegin(); member != members.rend(); ++member) {
    const Expression further = separator + member->text;
    const Expression starting =
        member->text + Repeat(further, OneFewer(member->count)) + rest;
    first = member->count.least == 0 && first
                ? rules.Add(AnyOf({starting, *first}))
                : starting;
    rest = rules.Add(Repeat(further, member->count) + rest);
  }
  return first;
}

std::optional<Expression> SomeItems(
    Rules& rules, const Array& array, const Expression& separator,
    const std::function<Expression(const Shape&)>& item) {
  std::vector<const Shape*> first = array.first;
  if (first.empty() && array.rest == nullptr) return std::nullopt;
  if (first.empty()) first = {array.rest};
  Count more = array.size;
  for (size_t i = 0; i < first.size(); ++i) more = OneFewer(more);
  Expression rest =
      array.rest != nullptr ? Repeat(separator + item(*array.rest), more) : "";
  for (int64_t i = std::ssize(first) - 1; i > 0; --i) {
    const Expression from_here = absl::StrCat(separator, item(*first[i]), rest);
    rest = rules.Add(i < array.size.least ? from_here : Optional(from_here));
  }
  return item(*first[0]) + rest;
}

bool HasFreeKeys(const Object& object) {
  return std::ranges::any_of(object.other_key->alternatives,
                             [](const Alternative& key) {
                               return std::holds_alternative<String>(key) &&
                                      std::get<String>(key).is_free();
                             });
}

Expression ValueRules::Refuse(const Shape& shape, absl::string_view why) {
  status_.Update(
      absl::InvalidArgumentError(absl::StrCat("at ", shape.path, ", ", why)));
  return Text("");
}

Expression ValueRules::Of(const Shape& shape) {
  Expression& name = names_[&shape];
  if (!name.empty()) return name;
  name = rules_.Declare();
  std::vector<Expression> options;
  for (const Alternative& alternative : shape.alternatives)
    options.push_back(Of(shape, alternative));
  rules_.Define(name, AnyOf(options));
  return name;
}

Expression ValueRules::Of(const Shape& shape, const Alternative& alternative) {
  return std::visit([&](const auto& one) { return Write(shape, one); },
                    alternative);
}

Expression ValueRules::Write(const Shape& shape, const Constant& constant) {
  if (!constant.value.is_string()) return Text(jinja::Spelling(constant.value));
  const absl::string_view text = constant.value.text();
  if (is_json()) {
    std::string quoted = "\"";
    chat::AppendJsonEscaped(text, quoted);
    return Text(quoted + '"');
  }
  if (absl::StrContains(text, chat::kGemmaQuote) ||
      absl::StrContains(text, kEndOfText))
    return Refuse(shape, "a constant cannot be written in this model's calls");
  return rules_.Marker(chat::kGemmaQuote) + Text(text) +
         rules_.Marker(chat::kGemmaQuote);
}

Expression ValueRules::Write(const Shape& /*shape*/, const Number& number) {
  return rules_.Digits(number);
}

Expression ValueRules::Write(const Shape& shape, const String& string) {
  if (!is_json()) {
    return rules_.Marker(chat::kGemmaQuote) +
           BareString(shape, string, chat::kGemmaQuote,
                      {&chat::kGemmaQuote, 1});
  }
  if (string.is_free()) return Text("\"") + rules_.Regex(kRestOfString);
  const std::optional<Expression> rest =
      rules_.Matches(PatternOf(string), Rules::Escapes::kJson, "\"");
  return rest ? Text("\"") + *rest
              : Refuse(shape,
                       "pattern cannot be enforced, since it needs a control "
                       "character");
}

Expression ValueRules::BareString(const Shape& shape, const String& string,
                                  absl::string_view end,
                                  std::span<const absl::string_view> markers) {
  const absl::string_view tag = absl::StripLeadingAsciiWhitespace(end);
  const CharSet tag_start =
      rules_.StartsWithToken(tag) ? CharSet() : CharSet::Of(tag[0]);
  std::optional<Expression> text;
  if (string.is_free()) {
    text = rules_.FreeText(markers) + rules_.Marker(end);
  } else if (!string.pattern && !string.length.is_bounded()) {
    // Each of these is a character or two, and none begins a closing tag.
    Pattern start = *ParseRegex(tag[0] == '<' ? "[^<]|<[^</|]" : "[^\\]]");
    start.repeats = {string.length.least, string.length.least};
    text = *rules_.Matches(start, Rules::Escapes::kNone, "") +
           rules_.FreeText(markers) + rules_.Marker(end);
  } else if (const std::optional<Pattern> pattern =
                 PatternOf(string).Without(tag_start)) {
    text = rules_.Matches(*pattern, Rules::Escapes::kNone, end);
  }
  return text ? *text
              : Refuse(shape,
                       "pattern cannot be enforced in this model's calls, "
                       "since it needs the start of a tag");
}

Expression ValueRules::Write(const Shape& /*shape*/, const Array& array) {
  return Enclose("[]",
                 SomeItems(rules_, array, Text(",") + Space(),
                           [this](const Shape& item) { return Of(item); }),
                 array.size.least == 0);
}

Expression ValueRules::Write(const Shape& shape, const Object& object) {
  std::vector<Object::Property> properties = object.properties;
  if (!is_json()) {
    // Gemma's template sorts them, in declarations and in calls.
    std::ranges::stable_sort(properties, {},
                             [](const Object::Property& property) {
                               return absl::AsciiStrToLower(property.name);
                             });
  }
  const Expression colon = Text(":") + (is_json() ? Optional(Text(" ")) : "");
  std::vector<Member> members;
  for (const auto& [name, value, required] : properties) {
    if (value != nullptr)
      members.push_back(
          {Key(shape, name) + colon + Of(*value), {required ? 1 : 0, 1}});
  }
  if (object.other_value != nullptr && (is_json() || properties.empty()))
    members.push_back(
        {OtherKey(shape, object) + colon + Of(*object.other_value),
         object.others});
  return Enclose("{}", SomeMembers(rules_, members, Text(",") + Space()),
                 std::ranges::all_of(members, [](const Member& member) {
                   return member.count.least == 0;
                 }));
}

Expression ValueRules::Key(const Shape& shape, absl::string_view name) {
  const bool is_plain = !name.empty() && std::ranges::all_of(name, [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("_-.$", c);
  });
  return !is_json() && is_plain
             ? Text(name)
             : Write(shape, Constant{jinja::Value::String(name)});
}

Expression ValueRules::OtherKey(const Shape& shape, const Object& object) {
  if (!is_json() && HasFreeKeys(object)) return rules_.Regex(kPlainKeyRegex);
  if (object.properties.empty()) return Of(*object.other_key);
  // A second entry with a listed name would take the place of the first.
  std::vector<absl::string_view> listed;
  for (const Object::Property& property : object.properties)
    listed.push_back(property.name);
  return Write(shape, String{.pattern = Pattern::AnyBut(listed)});
}

Expression ValueRules::Enclose(absl::string_view brackets,
                               std::optional<Expression> inside,
                               bool may_be_empty) {
  if (!inside) return Text(brackets);
  const Expression full = Space() + *inside + Space();
  return Text(brackets.substr(0, 1)) + (may_be_empty ? Optional(full) : full) +
         Text(brackets.substr(1));
}

// As much as any pretty-printer writes, and too little to run on in.
Expression ValueRules::Space() {
  return is_json() ? rules_.Regex(R"(( |\n[ \t]{0,32})?)") : "";
}

}  // namespace anyshard::grammar
