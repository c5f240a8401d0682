#include "coordinator/grammar/rules.h"

#include <xgrammar/grammar.h>

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/base/status.h"
#include "coordinator/grammar/regex_parser.h"
#include "coordinator/grammar/user_grammar.h"
#include "coordinator/text/unicode.h"

namespace anyshard::grammar {
namespace {

// Each position of a shorter repetition costs a pass over the vocabulary.
constexpr int64_t kLongRepetition = 32;

// XGrammar 0.2.9 joins automata wrongly unless each has one final state, from
// which nothing leads on: to it `0(\.\d{1,3})?` matches 00, and `a|a{1,2}`
// matches aaa. An empty group gives an automaton such a state.
constexpr absl::string_view kJoint = "()";

constexpr std::pair<char32_t, char> kShortEscapes[] = {
    {'"', '"'},  {'\\', '\\'}, {'\b', 'b'}, {'\f', 'f'},
    {'\n', 'n'}, {'\r', 'r'},  {'\t', 't'}};

CharSet NeedingEscapes() { return {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}}; }

std::string Suffix(Count count) {
  if (count == Pattern::kOnce) return "";
  if (count.is_bounded())
    return absl::StrCat("{", count.least, ",", count.most, "}");
  return count.least > 1    ? absl::StrCat("{", count.least, ",}")
         : count.least == 1 ? "+"
                            : "*";
}

std::string RegexOf(const CharSet& set) {
  std::string regex = "[";
  for (const auto& [first, last] : set.runs())
    absl::StrAppendFormat(&regex, R"(\u{%x}-\u{%x})", uint32_t{first},
                          uint32_t{last});
  return regex + "]";
}

std::string RegexOf(const Pattern& pattern, Rules::Escapes escapes) {
  std::vector<std::string> parts;
  for (const Pattern& part : pattern.parts)
    parts.push_back(RegexOf(part, escapes));
  if (pattern.kind == Pattern::Kind::kCharacter) {
    const bool is_json = escapes == Rules::Escapes::kJson;
    const CharSet plain =
        pattern.characters - (is_json ? NeedingEscapes() : CharSet());
    CharSet letters;
    for (const auto& [c, letter] : kShortEscapes) {
      if (is_json && pattern.characters.Contains(c))
        letters = letters | CharSet::Of(letter);
    }
    if (!plain.empty()) parts.push_back(RegexOf(plain));
    if (!letters.empty()) parts.push_back(R"(\\)" + RegexOf(letters));
  }
  const std::string unit = absl::StrCat(
      "(",
      absl::StrJoin(parts, pattern.kind == Pattern::Kind::kSequence ? "" : "|"),
      ")");
  if (pattern.repeats == Pattern::kOnce) return unit;
  return absl::StrCat("(", kJoint, unit, kJoint, ")", Suffix(pattern.repeats));
}

// The negated class that XGrammar counts quickly.
Expression ClassOf(const CharSet& set) {
  Expression expression = R"([^\ud800-\udfff)";
  const CharSet others = ~set;
  for (const auto& [first, last] : others.runs())
    absl::StrAppendFormat(&expression, R"(\U%08x-\U%08x)", uint32_t{first},
                          uint32_t{last});
  return expression + "]";
}

Expression Counted(const CharSet& set, Count count) {
  return absl::StrCat(ClassOf(set), Suffix(count), " ");
}

// The part with which every match ends.
Pattern& LastPiece(Pattern& pattern) {
  if (pattern.kind != Pattern::Kind::kSequence || pattern.parts.empty() ||
      pattern.repeats != Pattern::kOnce)
    return pattern;
  return LastPiece(pattern.parts.back());
}

}  // namespace

Expression Text(absl::string_view text) {
  Expression literal = "\"";
  for (size_t at = 0; at < text.size();) {
    const char32_t c = text::NextChar(text, at);
    if (c < 0x7F && c >= ' ' && c != '"' && c != '\\') {
      literal += static_cast<char>(c);
    } else {
      absl::StrAppendFormat(&literal, R"(\U%08x)", uint32_t{c});
    }
  }
  return literal + "\" ";
}

Expression AnyOf(const std::vector<Expression>& options) {
  return absl::StrCat("(", absl::StrJoin(options, "| "), ") ");
}

Expression Repeat(const Expression& item, Count count) {
  return count.most == 0 ? Text("")
                         : absl::StrCat("(", item, ")", Suffix(count), " ");
}

Expression Rules::Declare() { return absl::StrCat("anyshard-", count_++, " "); }

void Rules::Define(const Expression& name, const Expression& body) {
  absl::StrAppend(&text_, name, "::= ", body, "\n");
}

Expression Rules::Add(const Expression& body) {
  Expression& name = names_[body];
  if (name.empty()) Define(name = Declare(), body);
  return name;
}

std::string Rules::WithTokens(absl::string_view text) const {
  std::vector<std::pair<std::string, std::string>> marks;
  marks.reserve(tokens_.size());
  for (const std::string& token : tokens_)
    marks.emplace_back(token, absl::StrCat(kTokenPrefix, token));
  return absl::StrReplaceAll(text, marks);
}

Expression Rules::Marker(absl::string_view text) const {
  return Text(WithTokens(text));
}

bool Rules::StartsWithToken(absl::string_view marker) const {
  return absl::StartsWith(WithTokens(marker), kTokenPrefix);
}

Expression Rules::FreeText(std::span<const absl::string_view> markers) {
  std::string excludes;
  for (const absl::string_view marker : markers) {
    if (marker.empty()) continue;
    absl::StrAppend(&excludes, Text(marker), ",");
    // A token at its start is ruled out by its text already.
    const std::string marked = WithTokens(marker);
    const absl::string_view rest = absl::StripPrefix(marked, kTokenPrefix);
    if (rest != marker) absl::StrAppend(&excludes, Text(rest), ",");
  }
  return Add(absl::StrCat("TagDispatch(excludes=(", excludes, "))"));
}

Expression Rules::Regex(absl::string_view regex) {
  return Automaton(RegexOf(ParseRegex(regex).value(), Escapes::kNone));
}

Expression Rules::Automaton(absl::string_view regex) {
  return Add(absl::StrCat("Regex(", Text(absl::StrCat(regex, kJoint)), ")"));
}

Expression Rules::Digits(const Number& number) {
  if (number.is_free()) {
    // So many digits that no parser overflows, and no answer runs on in them.
    return Regex(number.is_integer
                     ? R"(0|-?[1-9]\d{0,38})"
                     : R"(-?(0|[1-9]\d{0,38})(\.\d{1,24})?([eE][+-]?\d\d?)?)");
  }
  std::string schema = absl::StrCat(
      R"({"type":")", number.is_integer ? "integer" : "number", "\"");
  const int decimals = number.is_integer ? 0 : 6;
  if (number.least)
    absl::StrAppendFormat(&schema, R"(,"minimum":%.*f)", decimals,
                          *number.least + 0.0);
  if (number.most)
    absl::StrAppendFormat(&schema, R"(,"maximum":%.*f)", decimals,
                          *number.most + 0.0);
  if (number.multiple_of != 0)
    absl::StrAppend(&schema, R"(,"multipleOf":)", number.multiple_of);
  Expression& name = names_[schema += "}"];
  if (!name.empty()) return name;
  // The names of all its rules begin with one of these words, and no text does.
  name = Declare();
  const absl::string_view stem = absl::StripSuffix(name, " ");
  text_ += absl::StrReplaceAll(
      xgrammar::Grammar::FromJSONSchema(schema).ToString(),
      {{"root", stem}, {"basic", absl::StrCat(stem, "-basic")}});
  return name;
}

// Only the plain parts between escapes can be counted quickly, and each by
// itself. So what is allowed is shared out equally, among few parts or among
// many.
Expression Rules::LongJsonRun(const Pattern& run, const CharSet& plain,
                              absl::string_view end) {
  constexpr int64_t kShortestPart = 15;
  const auto [least, most] = run.repeats;
  std::vector<Expression> options = {Counted(plain, run.repeats) + Marker(end)};
  std::vector<Expression> letters;
  for (const auto& [c, letter] : kShortEscapes) {
    if (run.characters.Contains(c)) letters.push_back(Text({&letter, 1}));
  }
  if (letters.empty()) return options.front();
  const Expression escape = Text("\\") + AnyOf(letters);
  if (!run.repeats.is_bounded()) {
    options.push_back(
        Counted(plain, run.repeats) + escape +
        Automaton(RegexOf(Pattern::Of(run.characters, {}), Escapes::kJson) +
                  RegexOf(Pattern::Literal(end), Escapes::kNone)));
  }
  for (const int64_t parts : {3, 12, 48, 192}) {
    const int64_t each = (most - least + 1) / parts - 1;
    if (!run.repeats.is_bounded() || each < kShortestPart) break;
    const Expression part = Counted(plain, {0, each});
    options.push_back(Counted(plain, {least, least + each}) + escape +
                      Repeat(Add(part + escape), {0, parts - 2}) + part +
                      Marker(end));
  }
  return Add(AnyOf(options));
}

std::optional<Expression> Rules::Matches(const Pattern& pattern,
                                         Escapes escapes,
                                         absl::string_view end) {
  const bool is_json = escapes == Escapes::kJson;
  const CharSet unwritable = is_json
                                 ? CharSet{{0, 7}, {'\v', '\v'}, {0xE, 0x1F}}
                                 : CharSet::Of(kEndOfText);
  std::optional<Pattern> head = pattern.Without(unwritable);
  if (!head) return std::nullopt;
  Expression tail;
  if (Pattern& last = LastPiece(*head);
      last.kind == Pattern::Kind::kCharacter &&
      (last.repeats.is_bounded() ? last.repeats.most : last.repeats.least) >
          kLongRepetition) {
    CharSet plain = last.characters - (is_json ? NeedingEscapes() : CharSet());
    if (!end.empty()) plain = plain - CharSet::Of(WithTokens(end)[0]);
    if (!plain.empty()) {
      tail = is_json ? LongJsonRun(last, plain, end)
                     : Counted(plain, last.repeats) + Marker(end);
      last = {};
    }
  }
  const std::string regex = RegexOf(*head, escapes);
  if (!tail.empty()) return Automaton(regex) + tail;
  // With its end in the automaton, fewer tokens are left to be tried each time.
  if (is_json)
    return Automaton(regex + RegexOf(Pattern::Literal(end), Escapes::kNone));
  return Automaton(regex) + Marker(end);
}

absl::StatusOr<Expression> Rules::Include(const std::string& grammar) {
  ASSIGN_OR_RETURN(const std::string rules, ReadUserGrammar(grammar));
  text_ += rules;
  return "root ";
}

std::string Rules::Finish(const Expression& body) && {
  Define(absl::StrCat(kRoot, " "), body);
  return std::move(text_);
}

}  // namespace anyshard::grammar
