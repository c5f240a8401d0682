#include "kernels/cpu/lookahead.h"

#include <algorithm>

#include "kernels/cpu/scratch.h"

namespace anyshard::cpu {
namespace {

constexpr size_t kBytesAtOnce = 4096;
// Far above any model's count, but weight updates keep bringing new addresses.
constexpr size_t kMaxMatrices = 1 << 14;

}  // namespace

void Lookahead::Reading(const std::byte* weights, int64_t bytes) {
  if (bytes == 0) return;
  if (successors_.size() >= kMaxMatrices) successors_.clear();
  successors_[last_] = {weights,
                        static_cast<size_t>(std::min(bytes, kMaxBytes))};
  last_ = weights;
  unfetched_ = successors_[weights];
}

std::span<const std::byte> Lookahead::FetchSome() {
  const auto some = unfetched_.first(std::min(kBytesAtOnce, unfetched_.size()));
  for (size_t i = 0; i < some.size(); i += kCacheLine)
    __builtin_prefetch(some.data() + i, 0, 2);
  unfetched_ = unfetched_.subspan(some.size());
  return some;
}

}  // namespace anyshard::cpu
