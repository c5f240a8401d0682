#include "worker/profile/timeline.h"

#include <unistd.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/json.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/units.h"

namespace anyshard::profile {
namespace {

constexpr const char* kCategories[] = {"setup",  "step",     "block",
                                       "kernel", "transfer", "collective",
                                       "wait",   "profile"};
constexpr std::chrono::seconds kWriteInterval{1};
constexpr std::chrono::seconds kLockPatience{2};
// Events are written between steps from the first number on, and in any place
// at the second.
constexpr size_t kManyEvents = 1 << 14;
constexpr size_t kMostEvents = 1 << 16;
// Of text that waits for a frozen process to let go of the file.
constexpr size_t kMostWaitingBytes = 32 * kMiB;
// A track's number reads as the epoch, then four digits of rank.
constexpr int64_t kTracksInEpoch = 10'000;
constexpr uint64_t kEpochsApart = 100'000;
constexpr size_t kLongestName = 256;

// As the inside of a JSON string.
std::string Escaped(absl::string_view text) {
  std::string out;
  for (const unsigned char c : ToValidUtf8(text.substr(0, kLongestName))) {
    if (c < ' ' || c == '"' || c == '\\') {
      absl::StrAppendFormat(&out, "\\u%04x", c);
    } else {
      out.push_back(static_cast<char>(c));
    }
  }
  return out;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Timeline>> Timeline::Open(
    const ProfileOptions& options) {
  if (options.path.empty()) return nullptr;
  ASSIGN_OR_RETURN(std::unique_ptr<TraceFile> file,
                   TraceFile::Open(options.path, /*fresh=*/false));
  return std::unique_ptr<Timeline>(
      new Timeline(std::move(file), options.max_bytes));
}

Timeline::Timeline(std::unique_ptr<TraceFile> file, int64_t max_bytes)
    : file_(std::move(file)), max_bytes_(max_bytes) {
  events_.reserve(kMostEvents);
  // The closest of a few readings, since the thread may be preempted in one.
  for (auto [tries, best] = std::pair(5, Clock::duration::max()); tries > 0;
       --tries) {
    const TimePoint before = Clock::now();
    const auto unix_time = std::chrono::system_clock::now().time_since_epoch();
    const Clock::duration took = Clock::now() - before;
    if (took < best) to_unix_time_ = unix_time - before.time_since_epoch();
    best = std::min(best, took);
  }
}

// Whole ones: readers parse a double, which has no room for a fraction here.
int64_t Timeline::Microseconds(TimePoint time) const {
  return std::chrono::floor<std::chrono::microseconds>(time.time_since_epoch() +
                                                       to_unix_time_)
      .count();
}

void Timeline::Head(char phase, const char* name, TimePoint time,
                    std::string& out) const {
  absl::StrAppend(&out, R"({"ph":")", absl::string_view(&phase, 1),
                  R"(","name":")", name, R"(","pid":)", track_, R"(,"tid":)",
                  track_, R"(,"ts":)", Microseconds(time));
}

void Timeline::BeginEpoch(uint64_t epoch, int rank, int stage, int stages,
                          const std::string& worker) {
  if (file_ == nullptr) return;
  track_ = static_cast<int64_t>(epoch % kEpochsApart) * kTracksInEpoch + rank;
  const TimePoint now = Clock::now();
  const auto name = [&](const char* what, const std::string& text) {
    Head('M', what, now, lines_);
    absl::StrAppend(&lines_, R"(,"args":{"name":")", text, "\"}},\n");
  };
  name("process_name", absl::StrFormat("rank %d, stage %d, %s, epoch %d", rank,
                                       stage, Escaped(worker), epoch));
  name("thread_name", absl::StrCat("process ", getpid()));
  Head('B', "epoch", now, lines_);
  absl::StrAppendFormat(&lines_,
                        R"(,"cat":"epoch","args":{"epoch":%d,"rank":%d,)"
                        R"("stage":%d,"stages":%d}},%c)",
                        epoch, rank, stage, stages, '\n');
  Write();
}

void Timeline::EndEpoch() {
  if (file_ == nullptr) return;
  FormatEvents();
  Head('E', "epoch", Clock::now(), lines_);
  lines_ += ",\"cat\":\"epoch\"},\n";
  Write();
  events_.clear();  // That of the writing, which has no track to go on.
}

TimePoint Timeline::Begin(Kind kind) {
  if (kind == Kind::kStep && file_ != nullptr && !std::exchange(behind_, true))
    file_->SetBehind(true);
  return Clock::now();
}

TimePoint Timeline::Record(Kind kind, const char* name, TimePoint start,
                           const Args& args) {
  const TimePoint end = Clock::now();
  if (file_ != nullptr) events_.push_back({kind, name, start, end, args});
  if (events_.size() >= kMostEvents) Write();
  return end;
}

void Timeline::FormatEvents() {
  // Each ahead of those within it, which rounded times would leave in doubt.
  std::sort(events_.begin(), events_.end(), [](const Event& a, const Event& b) {
    return std::tie(a.start, b.end, a.kind) < std::tie(b.start, a.end, b.kind);
  });
  for (const Event& event : events_) {
    if (event.kind == Kind::kStep) step_starts_.push_back(lines_.size());
    Head('X', event.name, event.start, lines_);
    absl::StrAppend(&lines_, R"(,"dur":)",
                    Microseconds(event.end) - Microseconds(event.start),
                    R"(,"cat":")", kCategories[static_cast<int>(event.kind)],
                    R"(","args":{)");
    const char* comma = "";
    for (const Arg& arg : event.args) {
      if (arg.name == nullptr) break;
      absl::StrAppend(&lines_, std::exchange(comma, ","), "\"", arg.name,
                      "\":", arg.value);
    }
    lines_ += "}},\n";
  }
  events_.clear();
}

void Timeline::WriteIfDue() {
  if (events_.size() >= kManyEvents ||
      Clock::now() - written_ >= kWriteInterval)
    Write();
}

void Timeline::Write() {
  if (file_ == nullptr) return;
  const TimePoint start = Clock::now();
  FormatEvents();
  bool full = false;
  const auto what_fits = [&](int64_t size) -> absl::string_view {
    const auto room = static_cast<size_t>(std::max(max_bytes_, size) - size);
    full = lines_.size() > room;
    if (full) {
      const auto beyond = std::ranges::upper_bound(step_starts_, room);
      lines_.resize(beyond == step_starts_.begin() ? 0 : beyond[-1]);
    }
    return lines_;
  };
  const absl::Status status =
      file_->Append(blocked_ ? Clock::duration() : kLockPatience, what_fits);
  blocked_ = absl::IsUnavailable(status) && lines_.size() < kMostWaitingBytes;
  if (!blocked_) {
    if (!status.ok()) return GiveUp(status.message());
    if (full) {
      return GiveUp(absl::StrFormat("%s has reached its --profile-limit of %s",
                                    file_->path(), FormatBytes(max_bytes_)));
    }
    lines_.clear();
    step_starts_.clear();
    if (std::exchange(behind_, false)) file_->SetBehind(false);
  }
  written_ = Record(Kind::kProfile, "write the profile", start);
}

void Timeline::GiveUp(absl::string_view reason) {
  LogWarning("%s; this worker's timeline ends here", reason);
  file_.reset();
  std::vector<Event>().swap(events_);
  std::string().swap(lines_);
}

}  // namespace anyshard::profile
