#include "common/hub/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "common/base/log.h"
#include "common/base/units.h"

namespace anyshard::hub {
namespace {

constexpr std::chrono::milliseconds kBarInterval(100);
constexpr std::chrono::milliseconds kLogInterval(10'000);
constexpr int kBarWidth = 24;

}  // namespace

Progress::Progress(int64_t done, int64_t total, bool visible)
    : done_at_start_(done),
      total_(total),
      visible_(visible && total > 0),
      terminal_(isatty(STDERR_FILENO) == 1),
      done_(done) {}

void Progress::Add(int64_t bytes) {
  done_ += bytes;
  const Clock::time_point now = Clock::now();
  if (!visible_ || now - shown_ < (terminal_ ? kBarInterval : kLogInterval))
    return;
  shown_ = now;

  const int64_t done = std::clamp<int64_t>(done_, 0, total_);
  const auto rate =
      static_cast<int64_t>(static_cast<double>(done - done_at_start_) /
                           std::chrono::duration<double>(now - start_).count());
  std::string text = absl::StrFormat("%d%%, %s of %s", done * 100 / total_,
                                     FormatBytes(done), FormatBytes(total_));
  if (rate > 0) {
    absl::StrAppend(
        &text, ", ", FormatBytes(rate), "/s, ",
        absl::FormatDuration(absl::Seconds((total_ - done) / rate + 1)),
        " left");
  }
  if (!terminal_) {
    LogInfo("downloaded %s", text);
    return;
  }
  text = absl::StrFormat("[%-*s] %s", kBarWidth,
                         std::string(done * kBarWidth / total_, '='), text);
  // A line that wraps could not be drawn over.
  winsize window = {};
  if (ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0) {
    text.resize(std::min<size_t>(text.size(), window.ws_col - 1));
  }
  std::fprintf(stderr, "\r%s\x1b[K", text.c_str());
  on_screen_ = true;
}

void Progress::Clear() {
  if (on_screen_) std::fputs("\r\x1b[K", stderr);
  on_screen_ = false;
}

}  // namespace anyshard::hub
