#include "kernels/cpu/routing.h"

#include <algorithm>
#include <functional>

#include "common/base/status.h"
#include "kernels/cpu/order.h"

namespace anyshard::cpu {
namespace {

// Sorts by being in a kept group, then by merit, then by falling index.
using Key = uint64_t;
constexpr Key kIndexMask = 0xFFFF;
constexpr Key kKept = Key{1} << 48;
static_assert(model::kMaxExperts <= kIndexMask && model::kMaxExperts % 16 == 0);

Key KeyFor(float merit, int64_t index) {
  return Key{OrderOf(merit)} << 16 | (kIndexMask - index);
}
int32_t IndexIn(Key key) {
  return static_cast<int32_t>(kIndexMask - (key & kIndexMask));
}

void BringBestToFront(Key* keys, int64_t count, int64_t best) {
  std::partial_sort(keys, keys + best, keys + count, std::greater());
}

void KeepBestGroups(const model::RouterSpec& router, const float* merits,
                    int64_t count, Key* keys) {
  const int64_t size = count / router.groups;
  Key ratings[model::kMaxExperts];
  for (int64_t group = 0; group < router.groups; ++group) {
    Key* members = keys + group * size;
    BringBestToFront(members, size, std::min<int64_t>(size, 2));
    ratings[group] = KeyFor(merits[IndexIn(members[0])] +
                                (size > 1 ? merits[IndexIn(members[1])] : 0),
                            group);
  }
  BringBestToFront(ratings, router.groups, router.kept_groups);
  for (int64_t i = 0; i < router.kept_groups; ++i) {
    for (int64_t j = 0; j < size; ++j)
      keys[IndexIn(ratings[i]) * size + j] |= kKept;
  }
}

}  // namespace

void RouteToken(const KernelSet& kernels, const model::RouterSpec& router,
                const float* logits, const float* bias, int64_t count,
                int32_t* experts, float* weights) {
  ANYSHARD_CHECK(router.chosen <= count && count <= model::kMaxExperts);
  float scores[model::kMaxExperts];
  if (router.sigmoid) {
    std::fill_n(scores, count, 1.0F);
    kernels.gate(Activation::kSigmoid, logits, /*shared=*/false, count, scores);
  } else {
    std::copy_n(logits, count, scores);
    const float total = kernels.exponentiate(scores, {0, count}, 1).total;
    for (int64_t i = 0; i < count; ++i) scores[i] /= total;
  }

  float merits[model::kMaxExperts];
  Key keys[model::kMaxExperts];
  for (int64_t i = 0; i < count; ++i) {
    merits[i] = scores[i] + (bias != nullptr ? bias[i] : 0);
    keys[i] = KeyFor(merits[i], i);
  }
  if (router.kept_groups < router.groups)
    KeepBestGroups(router, merits, count, keys);
  BringBestToFront(keys, count, router.chosen);

  float total = 0;
  for (int64_t j = 0; j < router.chosen; ++j) {
    experts[j] = IndexIn(keys[j]);
    total += scores[experts[j]];
  }
  const float divisor = router.normalize ? total + 1e-20F : 1;
  for (int64_t j = 0; j < router.chosen; ++j)
    weights[j] = scores[experts[j]] / divisor * router.scale;
}

}  // namespace anyshard::cpu
