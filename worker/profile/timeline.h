#ifndef ANYSHARD_WORKER_PROFILE_TIMELINE_H_
#define ANYSHARD_WORKER_PROFILE_TIMELINE_H_

#include <array>
#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/clock.h"
#include "worker/profile/options.h"
#include "worker/profile/trace_file.h"

namespace anyshard::profile {

// What a worker's device thread has done when, on its way to a TraceFile. Each
// epoch is a track of its own. For that one thread.
//
// Once the file is full or cannot be written, it warns and records no more.
class Timeline {
 public:
  enum class Kind : uint8_t {
    kSetup,
    kStep,
    kBlock,
    kKernel,
    kTransfer,
    kCollective,
    kWait,
    kProfile,  // The writing of the file.
  };

  // All names are literals that need no escaping in JSON.
  struct Arg {
    const char* name;  // Null in those that are left out.
    int64_t value;
  };
  using Args = std::array<Arg, 4>;

  // Lasts as long as the object. Does nothing if `timeline` is null.
  class Span {
   public:
    Span(Timeline* timeline, Kind kind, const char* name, const Args& args = {})
        : timeline_(timeline), kind_(kind), name_(name), args_(args) {
      if (timeline_ != nullptr) start_ = timeline_->Begin(kind);
    }
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;
    ~Span() {
      if (timeline_ != nullptr) timeline_->Record(kind_, name_, start_, args_);
    }

   private:
    Timeline* const timeline_;
    const Kind kind_;
    const char* const name_;
    const Args args_;
    TimePoint start_;
  };

  // For how long a thread waits for work before it calls Write.
  static constexpr std::chrono::milliseconds kLull{100};

  // Null if no profile is asked for.
  static absl::StatusOr<std::unique_ptr<Timeline>> Open(
      const ProfileOptions& options);

  // Spans belong between these two, both of which write.
  void BeginEpoch(uint64_t epoch, int rank, int stage, int stages,
                  const std::string& worker);
  void EndEpoch();

  // A span from `start` to now, which it returns.
  TimePoint Record(Kind kind, const char* name, TimePoint start,
                   const Args& args = {});

  // Call these between steps. The second writes about once a second, so that
  // few steps feel it.
  void Write();
  void WriteIfDue();

 private:
  struct Event {
    Kind kind;
    const char* name;
    TimePoint start;
    TimePoint end;
    Args args;
  };

  Timeline(std::unique_ptr<TraceFile> file, int64_t max_bytes);

  TimePoint Begin(Kind kind);
  int64_t Microseconds(TimePoint time) const;
  // The start of an event on the current track.
  void Head(char phase, const char* name, TimePoint time,
            std::string& out) const;
  void FormatEvents();
  void GiveUp(absl::string_view reason);

  std::unique_ptr<TraceFile> file_;  // Null after GiveUp.
  const int64_t max_bytes_;
  std::chrono::nanoseconds to_unix_time_{};
  int64_t track_ = 0;
  std::vector<Event> events_;
  std::string lines_;
  std::vector<size_t> step_starts_;  // In `lines_`.
  TimePoint written_;
  bool behind_ = false;
  bool blocked_ = false;  // The last Write found the file taken.
};

}  // namespace anyshard::profile

#endif  // ANYSHARD_WORKER_PROFILE_TIMELINE_H_
