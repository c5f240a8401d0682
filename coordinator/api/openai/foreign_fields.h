// The fields of other servers' requests. One that would change the output is
// either put into our words or refused.

#ifndef ANYSHARD_COORDINATOR_API_OPENAI_FOREIGN_FIELDS_H_
#define ANYSHARD_COORDINATOR_API_OPENAI_FOREIGN_FIELDS_H_

#include "absl/status/statusor.h"
#include "common/base/json_field.h"
#include "coordinator/text/jinja/from_json.h"

namespace anyshard::api {

using RequestField = BasicJsonField<jinja::Value>;

// Returns the object `request` with the fields that others stand for. Errors
// name the field. They are InvalidArgument, or Unimplemented for one that has
// no equal here.
absl::StatusOr<jinja::Value> TranslateForeignFields(jinja::Value request,
                                                    jinja::Arena& arena);

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_OPENAI_FOREIGN_FIELDS_H_
