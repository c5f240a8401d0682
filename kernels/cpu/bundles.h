#ifndef ANYSHARD_KERNELS_CPU_BUNDLES_H_
#define ANYSHARD_KERNELS_CPU_BUNDLES_H_

#include <algorithm>
#include <cstdint>

#include "common/base/range.h"

namespace anyshard::cpu {

struct Bundle {
  int64_t first;
  int64_t step;
  int64_t count;  // May be zero.
};

// Deals panels into bundles of up to `width`. The panels are cut into `shares`
// that are nearly equal, and each of those into `width` runs, from each of
// which a bundle takes one. A thread that goes through the bundles of a share
// thus reads `width` long streams.
class Bundles {
 public:
  Bundles() = default;
  Bundles(int64_t panels, int64_t shares, int64_t width)
      : panels_(panels),
        shares_(std::clamp<int64_t>(panels, 1, shares)),
        in_share_(CeilDiv(CeilDiv(panels, shares_), width)) {}

  int64_t size() const { return shares_ * in_share_; }

  Bundle operator[](int64_t index) const {
    const int64_t share = index / in_share_;
    const int64_t first = panels_ * share / shares_ + index % in_share_;
    const int64_t end = panels_ * (share + 1) / shares_;
    return {first, in_share_, CeilDiv(end - first, in_share_)};
  }

 private:
  int64_t panels_ = 0;
  int64_t shares_ = 1;
  int64_t in_share_ = 0;
};

}  // namespace anyshard::cpu

#endif  // ANYSHARD_KERNELS_CPU_BUNDLES_H_
