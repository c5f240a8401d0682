#ifndef ANYSHARD_COORDINATOR_API_DIALECT_ERRORS_H_
#define ANYSHARD_COORDINATOR_API_DIALECT_ERRORS_H_

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "coordinator/api/http/message.h"

namespace anyshard::api {

enum class ErrorShape { kOpenAi, kAnthropic };

int HttpStatus(absl::StatusCode code);

// The reply has Retry-After if the status is worth retrying.
HttpResponse ErrorResponse(int status, absl::string_view message,
                           ErrorShape shape = ErrorShape::kOpenAi);
HttpResponse ErrorResponse(const absl::Status& error,
                           ErrorShape shape = ErrorShape::kOpenAi);

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_DIALECT_ERRORS_H_
