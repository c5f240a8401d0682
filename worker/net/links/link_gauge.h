#ifndef ANYSHARD_WORKER_NET_LINKS_LINK_GAUGE_H_
#define ANYSHARD_WORKER_NET_LINKS_LINK_GAUGE_H_

#include <cstdint>

namespace anyshard::links {

// Turns the times of probes into a link's figures. Does no I/O.
class LinkGauge {
 public:
  // Zero until measured.
  double latency_seconds() const;
  double bytes_per_second() const { return bytes_per_second_; }

  // The size of the next probe for bandwidth, which follows latency.
  int64_t burst_bytes() const { return burst_bytes_; }

  // A probe with this much filler was answered `seconds` after it began.
  void Record(int64_t filler_bytes, double seconds);

 private:
  void RecordBurst(int64_t bytes, double seconds);

  int round_trips_ = 0;
  double least_round_trip_ = 0;
  int bursts_ = 0;
  int64_t burst_bytes_ = 16 << 10;
  double last_rate_ = 0;  // Zero if the last burst was too short to tell.
  double bytes_per_second_ = 0;
};

}  // namespace anyshard::links

#endif  // ANYSHARD_WORKER_NET_LINKS_LINK_GAUGE_H_
