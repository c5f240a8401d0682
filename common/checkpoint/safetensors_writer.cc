#include "common/checkpoint/safetensors_writer.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <random>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/json.h"
#include "common/base/range.h"
#include "common/base/status.h"
#include "nlohmann/json.hpp"

namespace anyshard::checkpoint {

namespace fs = std::filesystem;

absl::StatusOr<std::unique_ptr<SafetensorsWriter>> SafetensorsWriter::Create(
    const std::string& path, absl::string_view tensor_name, int64_t columns) {
  ANYSHARD_CHECK(columns > 0);
  // The final rename would replace a device or a link instead of writing to it.
  std::error_code error;
  if (path.empty() ||
      (fs::exists(path, error) && !fs::is_regular_file(path, error))) {
    return absl::InvalidArgumentError(
        absl::StrFormat("cannot write \"%s\": name a regular file", path));
  }
  const fs::path target = fs::canonical(path, error);

  std::unique_ptr<SafetensorsWriter> writer(new SafetensorsWriter);
  writer->path_ = error ? path : target.native();
  writer->quoted_name_ = DumpJson(std::string(tensor_name));
  writer->columns_ = columns;
  writer->temporary_path_ = absl::StrFormat("%s.%08x.incomplete", writer->path_,
                                            std::random_device()());
  // A file without a name is gone even if this process is killed.
  const fs::path folder = fs::absolute(writer->path_, error).parent_path();
  const int fd = open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
  writer->named_ = fd < 0;
  writer->file_ = writer->named_
                      ? std::fopen(writer->temporary_path_.c_str(), "wbxe")
                      : fdopen(fd, "wb");
  if (writer->file_ == nullptr) return writer->WriteError();
  const std::string header = writer->Header(0);
  if (std::fwrite(header.data(), header.size(), 1, writer->file_) != 1)
    return writer->WriteError();
  return writer;
}

SafetensorsWriter::~SafetensorsWriter() {
  if (file_ != nullptr) std::fclose(file_);
  if (!temporary_path_.empty()) unlink(temporary_path_.c_str());
}

absl::Status SafetensorsWriter::Append(std::span<const float> rows) {
  ANYSHARD_CHECK(file_ != nullptr && std::ssize(rows) % columns_ == 0);
  if (!rows.empty() &&
      std::fwrite(rows.data(), rows.size_bytes(), 1, file_) != 1)
    return WriteError();
  rows_ += std::ssize(rows) / columns_;
  return absl::OkStatus();
}

absl::Status SafetensorsWriter::Finish() {
  ANYSHARD_CHECK(file_ != nullptr);
  if (std::ferror(file_) != 0) {
    return absl::DataLossError(
        absl::StrCat("cannot finish ", path_, " after a failed write"));
  }
  const std::string header = Header(rows_);
  if (std::fseek(file_, 0, SEEK_SET) != 0 ||
      std::fwrite(header.data(), header.size(), 1, file_) != 1 ||
      (!named_ &&
       linkat(AT_FDCWD, absl::StrCat("/proc/self/fd/", fileno(file_)).c_str(),
              AT_FDCWD, temporary_path_.c_str(), AT_SYMLINK_FOLLOW) != 0) ||
      std::fclose(std::exchange(file_, nullptr)) != 0 ||
      std::rename(temporary_path_.c_str(), path_.c_str()) != 0) {
    return WriteError();
  }
  temporary_path_.clear();
  return absl::OkStatus();
}

// Padded to one length whatever `rows` is, so that Finish can write over it.
std::string SafetensorsWriter::Header(int64_t rows) const {
  constexpr int64_t kRoomBesideName = 128;
  const int64_t length = RoundUp(std::ssize(quoted_name_) + kRoomBesideName, 8);
  std::string header;
  for (int i = 0; i < 8; ++i) header += static_cast<char>(length >> (8 * i));
  absl::StrAppendFormat(
      &header, R"({%s:{"dtype":"F32","shape":[%d,%d],"data_offsets":[0,%d]}})",
      quoted_name_, rows, columns_, rows * columns_ * 4);
  header.resize(8 + length, ' ');
  return header;
}

absl::Status SafetensorsWriter::WriteError() const {
  return absl::ErrnoToStatus(errno, absl::StrCat("cannot write ", path_));
}

}  // namespace anyshard::checkpoint
