#ifndef ANYSHARD_COORDINATOR_GRAMMAR_REGEX_PARSER_H_
#define ANYSHARD_COORDINATOR_GRAMMAR_REGEX_PARSER_H_

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "coordinator/grammar/pattern.h"

namespace anyshard::grammar {

enum class Anchoring {
  kWhole,
  // As a schema's patterns are: one that has only ^ or only $ lets any text
  // follow or precede it. One that has neither is taken as if it had ^, since
  // an answer could run on for ever before it matches.
  kAsWritten,
};

// Reads ECMAScript's syntax. What a finite automaton cannot do, and what other
// dialects would read differently, is InvalidArgument and is named.
absl::StatusOr<Pattern> ParseRegex(absl::string_view regex,
                                   Anchoring anchoring = Anchoring::kWhole);

}  // namespace anyshard::grammar

#endif  // ANYSHARD_COORDINATOR_GRAMMAR_REGEX_PARSER_H_
