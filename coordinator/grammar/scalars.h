// Numbers and strings that satisfy several schemas at once. The schemas have
// passed CheckKeywords.

#ifndef ANYSHARD_COORDINATOR_GRAMMAR_SCALARS_H_
#define ANYSHARD_COORDINATOR_GRAMMAR_SCALARS_H_

#include <span>
#include <vector>

#include "absl/status/status.h"
#include "coordinator/grammar/shape.h"
#include "coordinator/text/jinja/value.h"

namespace anyshard::grammar {

using Schemas = std::span<const jinja::Value>;

// What both of these keywords allow, in all the schemas.
Count CountOf(Schemas schemas, absl::string_view least, absl::string_view most);

// Each appends what it finds, which may be nothing. An error is Unimplemented
// for a keyword that cannot be enforced, and the rest is then appended without
// regard to it. Or it is InvalidArgument.
absl::Status AddNumbers(Schemas schemas, bool only_integers,
                        std::vector<Alternative>& out);
absl::Status AddStrings(Schemas schemas, std::vector<Alternative>& out);
// Appends a number or a string if it keeps to the schemas' bounds.
absl::Status AddIfWithinBounds(Schemas schemas, jinja::Value value,
                               std::vector<Alternative>& out);

}  // namespace anyshard::grammar

#endif  // ANYSHARD_COORDINATOR_GRAMMAR_SCALARS_H_
