#ifndef ANYSHARD_COORDINATOR_GRAMMAR_REPLY_RULES_H_
#define ANYSHARD_COORDINATOR_GRAMMAR_REPLY_RULES_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/grammar/helper.pb.h"

namespace anyshard::grammar {

// The grammar of a whole reply, with its reasoning and its calls, for
// Rules::kRoot. `tokens` are as for Rules. Errors are InvalidArgument, but
// XGrammar throws its own.
absl::StatusOr<std::string> WriteGrammar(const Form& form,
                                         std::vector<std::string> tokens);

}  // namespace anyshard::grammar

#endif  // ANYSHARD_COORDINATOR_GRAMMAR_REPLY_RULES_H_
