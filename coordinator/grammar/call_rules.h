#ifndef ANYSHARD_COORDINATOR_GRAMMAR_CALL_RULES_H_
#define ANYSHARD_COORDINATOR_GRAMMAR_CALL_RULES_H_

#include "absl/status/statusor.h"
#include "coordinator/grammar/helper.pb.h"
#include "coordinator/grammar/rules.h"

namespace anyshard::grammar {

struct CallRules {
  Expression calls;  // One call or more, in the model's own format.
  // Text in which the parser finds no call, and such text as may lead to one.
  Expression content;
  Expression preamble;
};

// For the tools of `form`, of which there is at least one. In Harmony a call
// begins after the role of its message.
absl::StatusOr<CallRules> WriteCalls(const Form& form, Rules& rules);

}  // namespace anyshard::grammar

#endif  // ANYSHARD_COORDINATOR_GRAMMAR_CALL_RULES_H_
