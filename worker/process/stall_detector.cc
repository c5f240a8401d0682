#include "worker/process/stall_detector.h"

#include <pthread.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace anyshard::worker {
namespace {

// The threads that it starts, such as the back end's, inherit it.
constexpr char kThreadName[] = "anyshard-rank";

Clock::duration Read(clockid_t clock) {
  timespec time = {};
  clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) +
         std::chrono::nanoseconds(time.tv_nsec);
}

bool AnyIsRunnable() {
  const std::string runnable = absl::StrCat("(", kThreadName, ") R");
  std::error_code error;
  for (std::filesystem::directory_iterator task("/proc/self/task", error), end;
       !error && task != end; task.increment(error)) {
    std::string line;
    std::getline(std::ifstream(task->path() / "stat"), line);
    if (absl::StrContains(line, runnable)) return true;
  }
  return false;
}

Clock::duration Beyond(Clock::duration time, Clock::duration allowed) {
  return std::max(time - allowed, Clock::duration::zero());
}

}  // namespace

void StallDetector::Attach() {
  pthread_setname_np(pthread_self(), kThreadName);
  const std::lock_guard lock(mutex_);
  if (clockid_t clock = 0; pthread_getcpuclockid(pthread_self(), &clock) == 0)
    cpu_clock_ = clock;
}

void StallDetector::Set(const Activity& activity) {
  const std::lock_guard lock(mutex_);
  activity_ = activity;
  // A device has sent its bytes by the time that its work has ended.
  if (!activity.peers.empty())
    last_exchange_bytes_ = limits_.unseen ? 0 : activity.bytes;
  Advance();
}

void StallDetector::SetQueued(const Queued& queued) {
  if (!limits_.unseen) return;
  const std::lock_guard lock(mutex_);
  queued_ = queued;
  if (!queued.peers.empty()) last_exchange_bytes_ = 0;
  Advance();
}

void StallDetector::Offer() {
  const std::lock_guard lock(mutex_);
  if (activity_.awaiting != Awaiting::kWork) return;
  activity_ = {};
  Advance();
}

std::optional<Stall> StallDetector::Sample(Clock::duration elapsed) {
  std::unique_lock lock(mutex_);
  const Awaiting awaiting = activity_.awaiting;
  // A device that waits for a peer looks like one that hangs.
  const std::span<const int> peers =
      awaiting == Awaiting::kNothing && !queued_.peers.empty()
          ? queued_.peers
          : activity_.peers;
  Stall stall = {.waiting_for = {peers.begin(), peers.end()}};
  const Clock::duration longest =
      queued_.longest.value_or(Clock::duration::max());
  const std::optional<int64_t> bytes = last_exchange_bytes_;
  const uint64_t marks = marks_;
  const std::optional<clockid_t> cpu_clock = cpu_clock_;
  lock.unlock();

  const Clock::duration cpu = cpu_clock ? Read(*cpu_clock) : Clock::duration();
  const bool has_run = std::exchange(cpu_seen_, cpu) != cpu;
  if (std::exchange(marks_seen_, marks) != marks) {
    cpu_at_mark_ = cpu;
    since_mark_ = since_running_ = elapsed = {};
  }
  since_mark_ += elapsed;
  const auto transfer = std::chrono::duration_cast<Clock::duration>(
      std::chrono::duration<double>(static_cast<double>(bytes.value_or(0)) /
                                    limits_.least_bytes_per_second));
  if (awaiting == Awaiting::kWork &&
      (!bytes || since_mark_ >= transfer + limits_.echo))
    return std::nullopt;
  if (awaiting != Awaiting::kNothing || since_mark_ == Clock::duration())
    return stall;

  if (limits_.unseen) {
    stall.duration = Beyond(since_mark_, std::min(longest, *limits_.unseen));
  } else if (!stall.waiting_for.empty()) {
    stall.duration = Beyond(since_mark_, transfer);
  } else {
    const bool computes =
        cpu - cpu_at_mark_ < limits_.busy && (has_run || AnyIsRunnable());
    since_running_ = computes ? Clock::duration() : since_running_ + elapsed;
    stall.duration = since_running_;
  }
  return stall;
}

}  // namespace anyshard::worker
