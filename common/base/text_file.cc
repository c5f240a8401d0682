#include "common/base/text_file.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/base/file.h"
#include "common/base/status.h"

namespace anyshard {

absl::StatusOr<std::string> DecodeText(std::string bytes,
                                       absl::string_view name) {
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    return absl::InvalidArgumentError(
        absl::StrCat(name, " is UTF-16: save it as UTF-8"));
  }
  if (IsGitLfsPointer(bytes)) {
    return absl::InvalidArgumentError(absl::StrCat(
        name, " is a Git LFS pointer, not the file: run `git lfs pull`"));
  }
  if (bytes.starts_with("\xEF\xBB\xBF")) bytes.erase(0, 3);
  absl::StrReplaceAll({{"\r\n", "\n"}}, &bytes);
  return bytes;
}

absl::StatusOr<std::string> ReadTextFile(const std::string& path,
                                         int64_t max_bytes) {
  ASSIGN_OR_RETURN(std::string bytes, ReadFile(path, max_bytes));
  return DecodeText(std::move(bytes), path);
}

}  // namespace anyshard
