#ifndef ANYSHARD_KERNELS_CPU_LOOKAHEAD_H_
#define ANYSHARD_KERNELS_CPU_LOOKAHEAD_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <unordered_map>

namespace anyshard::cpu {

// Brings the next matrix into the cache while a rank waits for its peers, which
// in decoding is time that memory would stand idle. Steps repeat themselves, so
// the next is the one that followed last time. Addresses are only hints: they
// are never read, and may have been freed. One thread at a time may call it.
class Lookahead {
 public:
  // More would push its own start out of the cache.
  static constexpr int64_t kMaxBytes = 1 << 20;

  void Reading(const std::byte* weights, int64_t bytes);
  // Takes a fraction of a microsecond. Returns what it asked for.
  std::span<const std::byte> FetchSome();

 private:
  std::unordered_map<const std::byte*, std::span<const std::byte>> successors_;
  const std::byte* last_ = nullptr;
  std::span<const std::byte> unfetched_;
};

}  // namespace anyshard::cpu

#endif  // ANYSHARD_KERNELS_CPU_LOOKAHEAD_H_
