#include "common/base/log.h"

#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <ctime>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/base/json.h"
#include "common/base/units.h"
#include "nlohmann/json.hpp"

namespace anyshard {
namespace {

// Of lines that wait to be written. Those about requests leave the rest room.
constexpr int64_t kMaxRequestBacklog = kMiB;
constexpr int64_t kMaxBacklog = 2 * kMiB;
constexpr std::chrono::seconds kExitGrace{2};

struct LevelStyle {
  const char* name;
  const char* letter;
  const char* color;
};
// By LogLevel.
constexpr LevelStyle kLevelStyles[] = {{"debug", "D", "\033[36m"},
                                       {"info", "I", "\033[32m"},
                                       {"warning", "W", "\033[1;33m"},
                                       {"error", "E", "\033[1;31m"}};

// Date and time in UTC, or the local time of day, with milliseconds.
std::string Timestamp(bool utc) {
  timespec now = {};
  clock_gettime(CLOCK_REALTIME, &now);
  tm parts = {};
  char text[32];
  strftime(
      text, sizeof(text), utc ? "%FT%T" : "%T",
      utc ? gmtime_r(&now.tv_sec, &parts) : localtime_r(&now.tv_sec, &parts));
  return absl::StrFormat("%s.%03d", text, now.tv_nsec / 1'000'000);
}

std::string Quoted(absl::string_view text) {
  return DumpJson(std::string(text));
}

// Not through stdio: exit would wait for the lock of a write that is stuck.
void WriteToStderr(absl::string_view text) {
  while (!text.empty()) {
    const ssize_t count = write(STDERR_FILENO, text.data(), text.size());
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return;
    text.remove_prefix(count);
  }
}

// Callers write their own lines, so that a crash loses none, until the first
// line about a request. Requests can fill a pipe that nobody reads, so from
// then on all lines go through a bounded backlog to a thread that may wait.
class Logger {
 public:
  // Never destroyed: threads may log while the process exits.
  static Logger& Get() {
    static auto* const logger = new Logger;
    return *logger;
  }

  void Configure(const LogOptions& options) {
    const std::lock_guard lock(mutex_);
    options_ = options;
    const char* term = std::getenv("TERM");
    colored_ = isatty(STDERR_FILENO) == 1 && term != nullptr &&
               absl::string_view(term) != "dumb";
  }

  void Write(LogLevel level, absl::string_view request_id,
             absl::string_view message) {
    if (level < options_.level) return;
    std::unique_lock lock(mutex_);
    std::string line = Format(level, request_id, message);
    if (!has_thread_ && request_id.empty()) {
      lock.unlock();
      return WriteToStderr(line);
    }
    if (!std::exchange(has_thread_, true)) {
      std::thread(&Logger::Main, this).detach();
      std::atexit([] { Get().Flush(); });
    }
    if (backlog_bytes_ >=
        (request_id.empty() ? kMaxBacklog : kMaxRequestBacklog)) {
      ++dropped_;
    } else {
      Append(std::move(line));
    }
  }

 private:
  Logger() { Configure({.process = "anyshard"}); }

  // These two need the lock.
  std::string Format(LogLevel level, absl::string_view request_id,
                     absl::string_view message) {
    const LevelStyle& style = kLevelStyles[static_cast<int>(level)];
    const std::string time = Timestamp(/*utc=*/options_.json);
    if (options_.json) {
      return absl::StrFormat(
          R"({"time":"%sZ","level":"%s","process":%s,"message":%s%s})"
          "\n",
          time, style.name, Quoted(options_.process), Quoted(message),
          request_id.empty() ? "" : ",\"request_id\":" + Quoted(request_id));
    }
    const std::string text =
        Printable(request_id.empty()
                      ? std::string(message)
                      : absl::StrCat("request ", request_id, ": ", message));
    return absl::StrCat(time, " ", colored_ ? style.color : "", style.letter,
                        colored_ ? "\033[m " : " ", options_.process, ": ",
                        absl::StrReplaceAll(text, {{"\n", "\\n"}}), "\n");
  }

  void Append(std::string line) {
    backlog_bytes_ += std::ssize(line);
    backlog_.push_back(std::move(line));
    changed_.notify_all();
  }

  void Main() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [this] { return !backlog_.empty(); });
      // One write for each, so that other processes' lines cannot split them.
      for (const std::string& line : std::exchange(backlog_, {})) {
        lock.unlock();
        WriteToStderr(line);
        lock.lock();
        backlog_bytes_ -= std::ssize(line);
      }
      if (dropped_ > 0) {
        Append(Format(LogLevel::kWarning, "",
                      absl::StrCat(std::exchange(dropped_, 0),
                                   " log lines were dropped, since standard "
                                   "error is read too slowly")));
      }
      changed_.notify_all();
    }
  }

  void Flush() {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kExitGrace, [this] { return backlog_bytes_ == 0; });
  }

  LogOptions options_;
  bool colored_ = false;

  std::mutex mutex_;  // Never held during a write.
  std::condition_variable changed_;
  bool has_thread_ = false;
  std::vector<std::string> backlog_;
  int64_t backlog_bytes_ = 0;  // With the lines that the thread has taken.
  int64_t dropped_ = 0;
};

}  // namespace

void ConfigureLogging(const LogOptions& options) {
  Logger::Get().Configure(options);
}

void Log(LogLevel level, absl::string_view message) {
  Logger::Get().Write(level, "", message);
}

void LogRequest(absl::string_view request_id, absl::string_view message) {
  Logger::Get().Write(LogLevel::kInfo, request_id, message);
}

std::string Printable(absl::string_view text) {
  std::string out;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c != '\n' && absl::ascii_iscntrl(c)) {
      absl::StrAppendFormat(&out, "\\x%02x", c);
    } else if (c == '\xC2' && i + 1 < text.size() &&
               (text[i + 1] & 0xE0) == 0x80) {
      // Terminals obey U+0080 to U+009F too: U+009B does what ESC [ does.
      absl::StrAppendFormat(&out, "\\u%04x", text[++i] & 0xFF);
    } else {
      out += c;
    }
  }
  return out;
}

}  // namespace anyshard
