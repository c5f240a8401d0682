// What link monitors say to each other over TCP.
//
// The prober sends a header and `filler_bytes` of zeros. The responder answers
// kDone once it has them all, and kProgress now and then until it does. It
// hangs up on a wrong key.

#ifndef ANYSHARD_WORKER_NET_LINKS_PROBE_H_
#define ANYSHARD_WORKER_NET_LINKS_PROBE_H_

#include <bit>
#include <cstdint>

namespace anyshard::links {

static_assert(std::endian::native == std::endian::little);

struct ProbeHeader {
  uint64_t key = 0;
  uint64_t filler_bytes = 0;
};

inline constexpr char kDone = 'D';
inline constexpr char kProgress = 'P';

inline constexpr int64_t kMaxFillerBytes = int64_t{128} << 20;

}  // namespace anyshard::links

#endif  // ANYSHARD_WORKER_NET_LINKS_PROBE_H_
