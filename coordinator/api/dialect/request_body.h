// Reads the bodies of requests. Types are checked here, and values by the
// frontend. Unknown fields are ignored, and null is absent.
//
// Errors name the field. They are InvalidArgument, or Unimplemented for a known
// parameter that would change the output but has no effect here.

#ifndef ANYSHARD_COORDINATOR_API_DIALECT_REQUEST_BODY_H_
#define ANYSHARD_COORDINATOR_API_DIALECT_REQUEST_BODY_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/base/json_field.h"
#include "common/base/status.h"
#include "coordinator/text/jinja/from_json.h"

namespace anyshard::api {

using RequestField = BasicJsonField<jinja::Value>;

// The fields of a request, which is parsed only once.
struct RequestBody : RequestField {
  std::shared_ptr<jinja::Arena> arena;  // Owns them.
  int64_t bytes;                        // Of their text.
  absl::Status& error;
};

// Unlike Items, this holds no field for each of a million items.
template <typename Visit>
void ForEachItem(const RequestField& list, Visit visit) {
  for (size_t i = 0; i < list.Size() && list.ok(); ++i) visit(list.Item(i));
}

// Parses `text`, and has `read` fill in a call from its fields.
template <typename Call, typename Reader>
absl::StatusOr<Call> ParseBody(const std::string& text, Reader read) {
  const auto arena = std::make_shared<jinja::Arena>();
  ASSIGN_OR_RETURN(const jinja::Value fields,
                   jinja::ObjectFromJson(text, "the body", *arena));
  absl::Status error;
  const RequestBody body = {{fields, error}, arena, std::ssize(text), error};
  Call call;
  read(body, call);
  RETURN_IF_ERROR(error);
  return call;
}

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_DIALECT_REQUEST_BODY_H_
