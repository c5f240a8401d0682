// Inside this folder errors are thrown, since nearly every operation on a value
// can fail. Template's methods catch them, and none leaves the folder.

#ifndef ANYSHARD_COORDINATOR_TEXT_JINJA_ERROR_H_
#define ANYSHARD_COORDINATOR_TEXT_JINJA_ERROR_H_

#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace anyshard::jinja {

struct Error {
  absl::StatusCode code;
  std::string message;
  int line = 0;  // 0 until someone who knows it has seen the error.
};

template <typename... Parts>
[[noreturn, gnu::noinline]] void FailAt(int line, const Parts&... parts) {
  throw Error{absl::StatusCode::kFailedPrecondition, absl::StrCat(parts...),
              line};
}

template <typename... Parts>
[[noreturn]] void Fail(const Parts&... parts) {
  FailAt(0, parts...);
}

}  // namespace anyshard::jinja

#endif  // ANYSHARD_COORDINATOR_TEXT_JINJA_ERROR_H_
