#ifndef ANYSHARD_COMMON_HUB_PROGRESS_H_
#define ANYSHARD_COMMON_HUB_PROGRESS_H_

#include <chrono>
#include <cstdint>
#include <string>

namespace anyshard::hub {

// Shows how far a download is, on standard error: as a bar on a terminal, and
// otherwise as a log line now and then. A quick download shows nothing.
class Progress {
 public:
  // `done` of the `total` bytes are there from an earlier attempt.
  Progress(int64_t done, int64_t total, bool visible);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { Clear(); }

  // Counts bytes gained or, if negative, lost.
  void Add(int64_t bytes);

  // Takes the bar off the screen, to make way for a log line.
  void Clear();

 private:
  using Clock = std::chrono::steady_clock;

  const int64_t done_at_start_;
  const int64_t total_;
  const bool visible_;
  const bool terminal_;
  const Clock::time_point start_ = Clock::now();
  Clock::time_point shown_ = start_;
  int64_t done_;
  bool on_screen_ = false;
};

}  // namespace anyshard::hub

#endif  // ANYSHARD_COMMON_HUB_PROGRESS_H_
