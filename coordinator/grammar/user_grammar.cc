#include "coordinator/grammar/user_grammar.h"

#include <xgrammar/grammar.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "coordinator/text/unicode.h"

namespace anyshard::grammar {
namespace {

// One alternative of a rule, and the rules that each of its texts goes through.
struct Production {
  absl::string_view rule;
  std::vector<absl::string_view> needs;
};

absl::string_view TakeRuleName(absl::string_view& text) {
  const absl::string_view name = text.substr(
      0, std::ranges::find_if_not(text, [](char c) {
           return absl::ascii_isalnum(c) || absl::StrContains("_-.", c);
         }) - text.begin());
  text.remove_prefix(name.size());
  return name;
}

// In the normal form a rule is a flat choice of sequences on one line, which a
// lookahead may follow. A macro always has a text.
void ReadProductions(absl::string_view rule, absl::string_view body,
                     std::vector<Production>& out) {
  out.push_back({rule});
  while (!body.empty() && !absl::StartsWith(body, "(=")) {
    if (const absl::string_view name = TakeRuleName(body); !name.empty()) {
      const bool is_word = absl::ascii_isdigit(name[0]) || name[0] == '-' ||
                           name == "true" || name == "false";
      const bool is_macro_or_optional = absl::StartsWith(body, "(") ||
                                        absl::StartsWith(body, "=") ||
                                        absl::StartsWith(body, "{0,");
      if (!is_word && !is_macro_or_optional) out.back().needs.push_back(name);
      continue;
    }
    size_t at = 0;
    if (body[0] == '"' || body[0] == '[') {
      const char closer = body[0] == '"' ? '"' : ']';
      for (at = 1; at < body.size() && body[at] != closer; ++at)
        at += body[at] == '\\' ? 1 : 0;
    } else if (body[0] == '|') {
      out.push_back({rule});
    }
    body.remove_prefix(std::min(at + 1, body.size()));
  }
}

bool RootHasText(const std::vector<Production>& productions) {
  absl::flat_hash_set<absl::string_view> done;
  for (size_t before = SIZE_MAX;
       std::exchange(before, done.size()) != done.size();) {
    for (auto next = productions.rbegin(); next != productions.rend(); ++next) {
      if (std::ranges::all_of(next->needs, [&](absl::string_view rule) {
            return done.contains(rule);
          }))
        done.insert(next->rule);
    }
  }
  return done.contains("root");
}

}  // namespace

absl::StatusOr<std::string> ReadUserGrammar(const std::string& grammar) {
  if (text::FindInvalidUtf8(grammar) || absl::StrContains(grammar, '\0'))
    return absl::InvalidArgumentError("it is not UTF-8 text");
  const std::string normal =
      (absl::StrContains(grammar, "::=") ? xgrammar::Grammar::FromEBNF(grammar)
                                         : xgrammar::Grammar::FromLark(grammar))
          .ToString();
  std::vector<Production> productions;
  for (absl::string_view line : absl::StrSplit(normal, '\n')) {
    const absl::string_view rule = TakeRuleName(line);
    if (rule.empty()) continue;  // The arguments of a macro.
    const size_t sign = std::min(line.find("::="), line.size());
    for (const char* option : {"max_tokens", "temperature"}) {
      if (absl::StrContains(line.substr(0, sign), absl::StrCat(option, "=")))
        return absl::InvalidArgumentError(
            absl::StrCat("the option ", option, " of a rule is not supported"));
    }
    ReadProductions(rule, line.substr(sign), productions);
  }
  if (!RootHasText(productions))
    return absl::InvalidArgumentError(
        "it is unsatisfiable: its rules never end");
  return normal;
}

}  // namespace anyshard::grammar
