#ifndef ANYSHARD_COORDINATOR_GRAMMAR_USER_GRAMMAR_H_
#define ANYSHARD_COORDINATOR_GRAMMAR_USER_GRAMMAR_H_

#include <string>

#include "absl/status/statusor.h"

namespace anyshard::grammar {

// Turns a grammar in EBNF or Lark into XGrammar's normal form, which starts at
// `root`. InvalidArgument if it matches no text, or if a mask would depend on
// more than the text so far. Throws if XGrammar cannot read it.
absl::StatusOr<std::string> ReadUserGrammar(const std::string& grammar);

}  // namespace anyshard::grammar

#endif  // ANYSHARD_COORDINATOR_GRAMMAR_USER_GRAMMAR_H_
