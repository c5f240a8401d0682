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

void ChooseExperts(const ops::Route& args, const float* scores,
                   int32_t* experts) {
  const model::RouterSpec& router = args.router;
  const int64_t count = args.logits.columns;
  float merits[model::kMaxExperts];
  Key keys[model::kMaxExperts];
  for (int64_t i = 0; i < count; ++i) {
    merits[i] = scores[i] + (args.bias ? args.bias.Row<float>(0)[i] : 0);
    keys[i] = KeyFor(merits[i], i);
  }
  if (router.kept_groups < router.groups)
    KeepBestGroups(router, merits, count, keys);
  BringBestToFront(keys, count, router.chosen);
  std::transform(keys, keys + router.chosen, experts, IndexIn);
}

}  // namespace

void RouteToken(const KernelSet& kernels, const ops::Route& args, int64_t row) {
  const model::RouterSpec& router = args.router;
  const int64_t count = args.logits.columns;
  const float* logits = args.logits.Row<float>(row);
  ANYSHARD_CHECK(router.chosen <= count && count <= model::kMaxExperts);
  float scores[model::kMaxExperts];
  if (router.scoring == model::Scoring::kSoftmax) {
    std::copy_n(logits, count, scores);
    const float total = kernels.exponentiate(scores, {0, count}, 1).total;
    for (int64_t i = 0; i < count; ++i) scores[i] /= total;
  } else {
    std::fill_n(scores, count, 1.0F);
    kernels.gate(router.scoring == model::Scoring::kSigmoid
                     ? Activation::kSigmoid
                     : Activation::kRootSoftplus,
                 logits, /*shared=*/false, count, scores);
  }

  int32_t* experts = args.experts.Row<int32_t>(row);
  if (args.table) {
    int32_t token = *args.tokens.Row<int32_t>(row);
    if (token < 0) token = *args.last_tokens.Row<int32_t>(-1 - token);
    std::copy_n(args.table.Row<int32_t>(token), router.chosen, experts);
  } else {
    ChooseExperts(args, scores, experts);
  }

  float total = 0;
  for (int64_t j = 0; j < router.chosen; ++j) total += scores[experts[j]];
  float* weights = args.weights.Row<float>(row);
  const float divisor = router.normalize ? total + 1e-20F : 1;
  for (int64_t j = 0; j < router.chosen; ++j)
    weights[j] = scores[experts[j]] / divisor * router.scale;
}

}  // namespace anyshard::cpu
