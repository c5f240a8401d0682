#ifndef ANYSHARD_COMMON_CHECKPOINT_SAFETENSORS_WRITER_H_
#define ANYSHARD_COMMON_CHECKPOINT_SAFETENSORS_WRITER_H_

#include <cstdint>
#include <cstdio>
#include <memory>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace anyshard::checkpoint {

// Writes a safetensors file that holds one F32 matrix, without keeping the
// matrix in memory. Until Finish succeeds, `path` is untouched; a writer that
// is destroyed earlier leaves nothing behind.
class SafetensorsWriter {
 public:
  // Fails at once if `path` cannot be written.
  static absl::StatusOr<std::unique_ptr<SafetensorsWriter>> Create(
      const std::string& path, absl::string_view tensor_name, int64_t columns);

  SafetensorsWriter(const SafetensorsWriter&) = delete;
  SafetensorsWriter& operator=(const SafetensorsWriter&) = delete;
  ~SafetensorsWriter();

  // Appends any number of whole rows.
  absl::Status Append(std::span<const float> rows);

  // Call once, last. Fails if an Append did.
  absl::Status Finish();

 private:
  SafetensorsWriter() = default;

  std::string Header(int64_t rows) const;
  absl::Status WriteError() const;

  std::string path_;
  std::string temporary_path_;  // Empty once there is nothing to remove.
  bool named_ = false;          // Whether the file has that path before Finish.
  std::string quoted_name_;
  std::FILE* file_ = nullptr;
  int64_t columns_ = 0;
  int64_t rows_ = 0;
};

}  // namespace anyshard::checkpoint

#endif  // ANYSHARD_COMMON_CHECKPOINT_SAFETENSORS_WRITER_H_
