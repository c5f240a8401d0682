#include "worker/model/cache_reserve.h"

#include <algorithm>

namespace anyshard::runner {

CacheReserve::CacheReserve(Backend& backend, const Capacity& capacity,
                           std::span<const loader::LoadedBlock> blocks)
    : backend_(backend), used_(capacity.pools.size()) {
  for (const loader::LoadedBlock& block : blocks) {
    if (!block.fills_cache || block.cache.size() == 0) continue;
    const auto pool = std::ranges::find(
        capacity.pools, block.spec->cache.window,
        [](const CachePool& other) { return other.group.window; });
    caches_.push_back({block.cache, pool - capacity.pools.begin()});
  }
  while (Refill()) continue;
}

void CacheReserve::NoteUse(const Step& step) {
  for (const Chunk& chunk : step.chunks) {
    for (const PageRun& run : chunk.pages) {
      for (const int32_t page : run.pages)
        used_[run.group] = std::max<int64_t>(used_[run.group], page + 1);
    }
  }
}

bool CacheReserve::Refill() {
  for (Cache& cache : caches_) {
    const int64_t used = used_[cache.group];
    const Range missing = {std::max(cache.committed, used),
                           std::min(cache.pages.rows, used + kPages)};
    if (missing.begin >= missing.end) continue;
    backend_.Commit(cache.pages.Rows(missing));
    cache.committed = missing.end;
    return true;
  }
  return false;
}

}  // namespace anyshard::runner
