#ifndef ANYSHARD_WORKER_PROFILE_TRACE_FILE_H_
#define ANYSHARD_WORKER_PROFILE_TRACE_FILE_H_

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/base/clock.h"

namespace anyshard::profile {

// A JSON array of trace events, one to a line, to which several processes add.
// It is closed again after every addition, since any of them may be the last.
// What a process leaves that is killed while it writes, the next one cuts off.
// For one thread. Errors name the file.
class TraceFile {
 public:
  // Empties the file if `fresh`. Otherwise it must have been opened so before.
  static absl::StatusOr<std::unique_ptr<TraceFile>> Open(std::string path,
                                                         bool fresh);
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  ~TraceFile();

  const std::string& path() const { return path_; }

  // Adds what `lines` returns, given the file's size: events that each end in
  // ",\n". Unavailable if another process is writing for all of `patience`.
  absl::Status Append(Clock::duration patience,
                      absl::FunctionRef<absl::string_view(int64_t size)> lines);

  // Tells other processes whether this one has steps that it has yet to add.
  void SetBehind(bool behind);
  // Waits until no other process is behind, or for `patience`.
  void AwaitOthers(Clock::duration patience);

  // Lets an addition finish, and prevents further ones for as long as this
  // process lives, or one that it has started since Bequeath.
  // Async-signal-safe.
  void Seal();
  void Bequeath();

 private:
  TraceFile(std::string path, int fd) : path_(std::move(path)), fd_(fd) {}

  absl::Status Failure() const;
  // The offset behind the last whole event.
  absl::StatusOr<int64_t> FindEnd() const;
  absl::Status WriteAt(int64_t offset, absl::string_view text);

  const std::string path_;
  const int fd_;
};

}  // namespace anyshard::profile

#endif  // ANYSHARD_WORKER_PROFILE_TRACE_FILE_H_
