#ifndef ANYSHARD_COORDINATOR_GRAMMAR_SCHEMA_H_
#define ANYSHARD_COORDINATOR_GRAMMAR_SCHEMA_H_

#include "absl/status/statusor.h"
#include "coordinator/grammar/shape.h"
#include "coordinator/text/jinja/value.h"

namespace anyshard::grammar {

struct SchemaOptions {
  bool only_objects = false;  // At the root, as a tool's arguments are.
  bool lenient = false;       // What cannot be enforced is passed over.
};

// Reads a schema of draft 2020-12, or the older spellings of what it enforces.
// The result refers to `schema`. InvalidArgument, with the keyword and its
// place, if that is malformed, cannot be enforced, or allows no value.
//
// Time and stack are not bounded, so this is for a process that has limits.
absl::StatusOr<Shapes> ReadSchema(jinja::Value schema,
                                  SchemaOptions options = {});

}  // namespace anyshard::grammar

#endif  // ANYSHARD_COORDINATOR_GRAMMAR_SCHEMA_H_
