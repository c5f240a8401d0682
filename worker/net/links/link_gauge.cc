#include "worker/net/links/link_gauge.h"

#include <algorithm>

#include "worker/net/links/probe.h"

namespace anyshard::links {
namespace {

constexpr int kRoundTrips = 8;
constexpr int kMaxBursts = 16;
constexpr double kMinBurstBytes = 4 << 10;
constexpr double kMaxGrowth = 8;

}  // namespace

double LinkGauge::latency_seconds() const {
  return round_trips_ < kRoundTrips ? 0 : least_round_trip_ / 2;
}

void LinkGauge::Record(int64_t filler_bytes, double seconds) {
  if (filler_bytes > 0) {
    RecordBurst(filler_bytes, seconds);
  } else if (round_trips_ < kRoundTrips) {
    least_round_trip_ =
        round_trips_++ == 0 ? seconds : std::min(least_round_trip_, seconds);
  }
}

// Bursts grow until they outlast a shaper's allowance and TCP's slow start. The
// better of two long ones in a row counts, as either end may have been held up.
void LinkGauge::RecordBurst(int64_t bytes, double seconds) {
  const double aim = std::clamp(4 * least_round_trip_, 0.04, 0.4);
  const double flowing = std::max(seconds - least_round_trip_, seconds / 8);
  const auto size = static_cast<double>(bytes);
  const double rate = size / flowing;
  const bool telling = flowing >= aim / 2 || bytes == kMaxFillerBytes;
  const bool steady = telling && rate < 1.5 * last_rate_;
  if (++bursts_ == kMaxBursts || steady) {
    bytes_per_second_ = std::max(rate, last_rate_);
  }
  last_rate_ = telling ? rate : 0;
  burst_bytes_ = std::min(kMaxFillerBytes,
                          static_cast<int64_t>(std::clamp(
                              rate * aim, kMinBurstBytes, kMaxGrowth * size)));
}

}  // namespace anyshard::links
