// Writes a grammar in XGrammar's EBNF.

#ifndef ANYSHARD_COORDINATOR_GRAMMAR_RULES_H_
#define ANYSHARD_COORDINATOR_GRAMMAR_RULES_H_

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "coordinator/grammar/pattern.h"
#include "coordinator/grammar/shape.h"

namespace anyshard::grammar {

// XGrammar sees a marker's token as its text after these bytes, which no other
// token has. So a rule can ask for the token and not its spelling. Their end is
// beyond Unicode, and so no class of characters lets the token into a value.
inline constexpr absl::string_view kTokenPrefix = "\x01\xF4\x90\x80\x80";
// The first of them also ends the root rule, since XGrammar counts characters
// quickly only if a byte follows them.
inline constexpr char kEndOfText = kTokenPrefix[0];

// An expression in EBNF, which can stand in any sequence.
using Expression = std::string;

Expression Text(absl::string_view text);
Expression AnyOf(const std::vector<Expression>& options);  // At least one.
Expression Repeat(const Expression& item, Count count);
inline Expression Optional(const Expression& item) {
  return Repeat(item, {0, 1});
}

class Rules {
 public:
  static constexpr char kRoot[] = "anyshard-root";

  // `tokens` are the texts of the markers that count only as tokens.
  explicit Rules(std::vector<std::string> tokens)
      : tokens_(std::move(tokens)) {}

  // A rule can be named before it is defined, as recursion needs.
  Expression Declare();
  void Define(const Expression& name, const Expression& body);
  // Equal bodies share a rule, and so the masks that XGrammar keeps for it.
  Expression Add(const Expression& body);

  // Text of a format, with its markers as tokens.
  Expression Marker(absl::string_view text) const;
  bool StartsWithToken(absl::string_view marker) const;
  // Any text without these markers, as tokens or spelled out.
  Expression FreeText(std::span<const absl::string_view> markers);
  // One of this program's own, which is valid.
  Expression Regex(absl::string_view regex);
  Expression Digits(const Number& number);

  // The matches of a pattern, followed by `end`. Nothing if none can be
  // written. XGrammar can count many characters only in a plain class, so a
  // long repetition at the end leaves out the first character of `end`, unless
  // JSON can escape it.
  enum class Escapes { kNone, kJson };
  std::optional<Expression> Matches(const Pattern& pattern, Escapes escapes,
                                    absl::string_view end);

  // A user's grammar, at most one. Throws if XGrammar cannot read it.
  absl::StatusOr<Expression> Include(const std::string& grammar);

  // The whole grammar. Every text of `body` must end with kEndOfText.
  std::string Finish(const Expression& body) &&;

 private:
  // From a regex in XGrammar's syntax.
  Expression Automaton(absl::string_view regex);
  Expression LongJsonRun(const Pattern& run, const CharSet& plain,
                         absl::string_view end);
  std::string WithTokens(absl::string_view text) const;

  const std::vector<std::string> tokens_;
  std::string text_;
  int count_ = 0;
  std::map<Expression, Expression> names_;  // By body.
};

}  // namespace anyshard::grammar

#endif  // ANYSHARD_COORDINATOR_GRAMMAR_RULES_H_
