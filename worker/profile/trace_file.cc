#include "worker/profile/trace_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <ctime>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/base/units.h"

namespace anyshard::profile {
namespace {

constexpr absl::string_view kLineEnd = ",\n";
constexpr absl::string_view kOpening =
    R"([{"ph":"M","name":"anyshard_profile","pid":0,"args":{"version":1}},)"
    "\n";
// JSON allows no comma before the bracket.
constexpr absl::string_view kClosing =
    R"({"ph":"M","name":"end","pid":0,"args":{}}])"
    "\n";
constexpr int64_t kLongestLine = 4 * kKiB;

// Locks on these two bytes belong to the open file, and end with its process.
constexpr off_t kWriting = 0;
constexpr off_t kBehind = 1;

// False if the lock was another's for all of `patience`. A file system without
// locks has to do without them. Async-signal-safe.
bool Lock(int fd, off_t byte, int16_t type, Clock::duration patience = {}) {
  struct flock lock = {};
  lock.l_type = type;
  lock.l_start = byte;
  lock.l_len = 1;
  const TimePoint deadline = Clock::now() + patience;
  while (fcntl(fd, F_OFD_SETLK, &lock) != 0 &&
         (errno == EAGAIN || errno == EACCES)) {
    if (Clock::now() >= deadline) return false;
    constexpr timespec kPause = {.tv_sec = 0, .tv_nsec = 100'000};
    nanosleep(&kPause, nullptr);
  }
  return true;
}

}  // namespace

absl::StatusOr<std::unique_ptr<TraceFile>> TraceFile::Open(std::string path,
                                                           bool fresh) {
  const int fd = open(
      path.c_str(),
      O_RDWR | O_CLOEXEC | O_NONBLOCK | (fresh ? O_CREAT | O_TRUNC : 0), 0666);
  std::unique_ptr<TraceFile> file(new TraceFile(std::move(path), fd));
  struct stat status = {};
  if (fd < 0 || fstat(fd, &status) != 0) return file->Failure();
  if (!S_ISREG(status.st_mode)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--profile: cannot write ", file->path_, ": not a regular file"));
  }
  if (fresh)
    RETURN_IF_ERROR(file->WriteAt(0, absl::StrCat(kOpening, kClosing)));
  return file;
}

TraceFile::~TraceFile() {
  if (fd_ >= 0) close(fd_);
}

absl::Status TraceFile::Failure() const {
  const int error = errno;
  // Not by the error's own code, some of which have a worker try again.
  return absl::FailedPreconditionError(
      absl::ErrnoToStatus(error, "--profile: cannot write " + path_).message());
}

absl::StatusOr<int64_t> TraceFile::FindEnd() const {
  const int64_t size = lseek(fd_, 0, SEEK_END);
  if (size < 0) return Failure();
  std::string tail(std::min(size, kLongestLine), '\0');
  const int64_t first = size - std::ssize(tail);
  if (pread(fd_, tail.data(), tail.size(), first) < 0) return Failure();
  const size_t last = absl::string_view(tail).rfind(kLineEnd);
  if (last == absl::string_view::npos) {
    return absl::FailedPreconditionError(
        absl::StrCat("--profile: another program has changed ", path_));
  }
  return first + static_cast<int64_t>(last + kLineEnd.size());
}

absl::Status TraceFile::WriteAt(int64_t offset, absl::string_view text) {
  while (!text.empty()) {
    const ssize_t written = pwrite(fd_, text.data(), text.size(), offset);
    if (written < 0) return Failure();
    text.remove_prefix(written);
    offset += written;
  }
  return absl::OkStatus();
}

absl::Status TraceFile::Append(
    Clock::duration patience,
    absl::FunctionRef<absl::string_view(int64_t size)> lines) {
  if (!Lock(fd_, kWriting, F_WRLCK, patience))
    return absl::UnavailableError("--profile: another process holds " + path_);
  const absl::Cleanup unlock = [this] { Lock(fd_, kWriting, F_UNLCK); };
  ASSIGN_OR_RETURN(int64_t end, FindEnd());
  const absl::string_view text = lines(end + std::ssize(kClosing));
  // On a full disk the closing still fits where it was.
  absl::Status status = WriteAt(end, absl::StrCat(text, kClosing));
  if (status.ok()) {
    end += std::ssize(text);
  } else {
    status.Update(WriteAt(end, kClosing));
  }
  if (ftruncate(fd_, end + std::ssize(kClosing)) != 0) status.Update(Failure());
  return status;
}

void TraceFile::SetBehind(bool behind) {
  Lock(fd_, kBehind, behind ? F_RDLCK : F_UNLCK);
}

void TraceFile::AwaitOthers(Clock::duration patience) {
  Lock(fd_, kBehind, F_WRLCK, patience);
  Lock(fd_, kBehind, F_UNLCK);
}

void TraceFile::Seal() {
  Lock(fd_, kWriting, F_WRLCK, std::chrono::seconds(2));
}

void TraceFile::Bequeath() { fcntl(fd_, F_SETFD, 0); }

}  // namespace anyshard::profile
