// The one way that text which people have saved enters the program.

#ifndef ANYSHARD_COMMON_BASE_TEXT_FILE_H_
#define ANYSHARD_COMMON_BASE_TEXT_FILE_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace anyshard {

// Takes out what only some editors write: a UTF-8 byte-order mark, and the CR
// of each CRLF. InvalidArgument, beginning with `name`, for UTF-16 and for a
// Git LFS pointer.
absl::StatusOr<std::string> DecodeText(std::string bytes,
                                       absl::string_view name);

// ReadFile, and then DecodeText.
absl::StatusOr<std::string> ReadTextFile(const std::string& path,
                                         int64_t max_bytes);

}  // namespace anyshard

#endif  // ANYSHARD_COMMON_BASE_TEXT_FILE_H_
