#include "common/model/cache_groups.h"

#include <algorithm>
#include <functional>
#include <set>

namespace anyshard::model {

int64_t CacheGroup::FirstPage(int64_t position) const {
  if (window == 0) return 0;
  return std::max<int64_t>(0, position + 1 - window) / kPageTokens;
}

int64_t CacheGroup::MostPages(StepLimits limits) const {
  const int64_t all = CeilDiv(
      std::clamp<int64_t>(limits.context, 1, kMaxPositions), kPageTokens);
  if (window == 0) return all;
  // The first position that a chunk reads may be the last of its page.
  const int64_t positions = window - 1 + limits.tokens;
  return std::min(all, 1 + CeilDiv(positions - 1, kPageTokens));
}

double CacheGroup::ShareHeld(StepLimits limits) const {
  return static_cast<double>(MostPages(limits)) /
         static_cast<double>(CacheGroup().MostPages(limits));
}

std::vector<CacheGroup> CacheGroupsOf(const ModelSpec& model) {
  std::set<int64_t, std::greater<>> windows;
  for (const BlockSpec& block : model.blocks) {
    if (block.cache.width > 0) windows.insert(block.cache.window);
  }
  std::vector<CacheGroup> groups;
  if (windows.erase(0) > 0 || windows.empty()) groups.emplace_back();
  for (const int64_t window : windows) groups.push_back({window});
  return groups;
}

}  // namespace anyshard::model
