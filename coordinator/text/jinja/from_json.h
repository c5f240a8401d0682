#ifndef ANYSHARD_COORDINATOR_TEXT_JINJA_FROM_JSON_H_
#define ANYSHARD_COORDINATOR_TEXT_JINJA_FROM_JSON_H_

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "coordinator/text/jinja/value.h"

namespace anyshard::jinja {

// Like ParseJson, but objects keep the order of their keys. Errors are
// InvalidArgument, and begin with `name`.
absl::StatusOr<Value> ValueFromJson(absl::string_view text,
                                    absl::string_view name, Arena& arena);

// The same for text that must hold an object.
absl::StatusOr<Value> ObjectFromJson(absl::string_view text,
                                     absl::string_view name, Arena& arena);

// A value from JSON that is neither a list nor an object, as JSON in ASCII.
std::string Spelling(Value value);

// The object that `text` begins, up to where it breaks off or goes wrong.
Value SalvageJsonObject(absl::string_view text, Arena& arena);

}  // namespace anyshard::jinja

#endif  // ANYSHARD_COORDINATOR_TEXT_JINJA_FROM_JSON_H_
