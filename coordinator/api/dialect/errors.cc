#include "coordinator/api/dialect/errors.h"

#include <string>

#include "absl/strings/str_format.h"
#include "coordinator/api/dialect/json_text.h"

namespace anyshard::api {
namespace {

const char* ErrorType(int status, ErrorShape shape) {
  if (status == 401) return "authentication_error";
  if (status == 403) return "permission_error";
  if (status == 404) return "not_found_error";
  if (status == 429) return "rate_limit_error";
  if (status < 500) return "invalid_request_error";
  if (shape == ErrorShape::kOpenAi) return "server_error";
  return status == 503 ? "overloaded_error" : "api_error";
}

std::string ErrorBody(int status, absl::string_view message, ErrorShape shape) {
  const char* type = ErrorType(status, shape);
  if (shape == ErrorShape::kAnthropic) {
    return absl::StrFormat(
        R"({"type":"error","error":{"type":"%s","message":%s}})", type,
        Quoted(message));
  }
  return absl::StrFormat(
      R"({"error":{"message":%s,"type":"%s","param":null,"code":%d}})",
      Quoted(message), type, status);
}

}  // namespace

int HttpStatus(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kOutOfRange:
    case absl::StatusCode::kUnimplemented:  // Clients would retry a 501.
      return 400;
    case absl::StatusCode::kUnauthenticated:
      return 401;
    case absl::StatusCode::kNotFound:
      return 404;
    case absl::StatusCode::kResourceExhausted:
      return 429;
    case absl::StatusCode::kAborted:
    case absl::StatusCode::kCancelled:
    case absl::StatusCode::kUnavailable:
      return 503;
    default:
      return 500;
  }
}

HttpResponse ErrorResponse(int status, absl::string_view message,
                           ErrorShape shape) {
  HttpResponse response{.status = status,
                        .body = ErrorBody(status, message, shape),
                        .refusal = std::string(message)};
  if (status == 401)
    response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (status == 429) response.headers.emplace_back("Retry-After", "1");
  if (status == 503) response.headers.emplace_back("Retry-After", "2");
  return response;
}

HttpResponse ErrorResponse(const absl::Status& error, ErrorShape shape) {
  return ErrorResponse(HttpStatus(error.code()), error.message(), shape);
}

}  // namespace anyshard::api
