#include "common/checkpoint/readable_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"

namespace anyshard::checkpoint {
namespace {

// Runs of fewer bytes cost less to copy out of one large read than to read
// singly.
constexpr int64_t kShortRun = 512;
constexpr int64_t kPageBytes = 4096;
constexpr int64_t kJoinedReadBytes = 128 * kKiB;

absl::Status CannotRead(int error, const std::string& path) {
  return absl::ErrnoToStatus(error, absl::StrCat("cannot read ", path));
}

}  // namespace

bool Runs::LieWithin(int64_t size) const {
  if (offset < 0 || offset > size || bytes <= 0 || bytes > size - offset ||
      count <= 0)
    return false;
  return count == 1 ||
         (pitch >= bytes && count - 1 <= (size - offset - bytes) / pitch);
}

LocalFile::LocalFile(std::string path, int fd)
    : path_(std::move(path)), fd_(fd) {}

LocalFile::~LocalFile() { close(fd_); }

absl::StatusOr<std::unique_ptr<LocalFile>> LocalFile::Open(std::string path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (fd < 0) return CannotRead(errno, path);
  std::unique_ptr<LocalFile> file(new LocalFile(std::move(path), fd));
  struct stat info = {};
  if (fstat(fd, &info) != 0) return CannotRead(errno, file->path_);
  if (!S_ISREG(info.st_mode)) {
    return absl::InvalidArgumentError(
        absl::StrCat(file->path_, " is not a regular file"));
  }
  file->size_ = info.st_size;
  return file;
}

absl::Status LocalFile::Read(std::span<const Runs> runs, void* out) const {
  auto* next = static_cast<char*>(out);
  for (const Runs& some : runs) {
    RETURN_IF_ERROR(ReadRuns(some.Joined(), next));
    next += some.total();
  }
  return absl::OkStatus();
}

absl::Status LocalFile::ReadRun(int64_t offset, int64_t bytes,
                                char* out) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = pread(fd_, out + done, bytes - done, offset + done);
    if (count > 0) {
      done += count;
    } else if (count == 0) {
      return absl::DataLossError(absl::StrCat(
          path_,
          " was truncated while in use: download or copy the file again"));
    } else if (errno != EINTR) {
      return CannotRead(errno, path_);
    }
  }
  return absl::OkStatus();
}

absl::Status LocalFile::ReadRuns(const Runs& runs, char* out) const {
  const auto [offset, bytes, count, pitch] = runs;
  if (count <= 1 || bytes >= kShortRun || pitch - bytes >= kPageBytes) {
    for (int64_t i = 0; i < count; ++i)
      RETURN_IF_ERROR(ReadRun(offset + i * pitch, bytes, out + i * bytes));
    return absl::OkStatus();
  }
  const int64_t at_once = std::min(count, kJoinedReadBytes / pitch);
  const auto joined = std::make_unique_for_overwrite<char[]>(at_once * pitch);
  for (int64_t first = 0; first < count; first += at_once) {
    const int64_t n = std::min(at_once, count - first);
    RETURN_IF_ERROR(
        ReadRun(offset + first * pitch, (n - 1) * pitch + bytes, joined.get()));
    for (int64_t i = 0; i < n; ++i)
      std::memcpy(out + (first + i) * bytes, &joined[i * pitch], bytes);
  }
  return absl::OkStatus();
}

}  // namespace anyshard::checkpoint
