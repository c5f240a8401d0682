#ifndef ANYSHARD_COMMON_MODEL_CACHE_GROUPS_H_
#define ANYSHARD_COMMON_MODEL_CACHE_GROUPS_H_

#include <cstdint>
#include <vector>

#include "common/base/dtype.h"
#include "common/model/scratch.h"

namespace anyshard::model {

// The layers that have one window. They share a pool of pages, and a sequence
// has one page table for them all.
struct CacheGroup {
  int64_t window = 0;  // As in CacheSpec.

  // The first entry of a page table that the token at `position` reads. No
  // kernel looks at the entries before it.
  int64_t FirstPage(int64_t position) const;
  // The most pages that a sequence needs at once.
  int64_t MostPages(StepLimits limits) const;
  // The same, as a share of the pages that its whole context spans.
  double ShareHeld(StepLimits limits) const;
};

// The widest window first. There is always at least one.
std::vector<CacheGroup> CacheGroupsOf(const ModelSpec& model);

// The type of every group's elements, from the fields of v1::Numerics.
constexpr DType CacheDType(bool float32, bool fp8_cache) {
  if (fp8_cache) return DType::kE4M3;
  return float32 ? DType::kF32 : DType::kF16;
}

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_CACHE_GROUPS_H_
