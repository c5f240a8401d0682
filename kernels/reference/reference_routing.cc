#include "kernels/reference/reference_routing.h"

#include <algorithm>

#include "kernels/reference/values.h"

namespace anyshard::reference {
namespace {

// Whether each expert is in one of the best runs.
std::vector<bool> Eligible(const model::RouterSpec& router,
                           const Vector& merits) {
  const int64_t size = std::ssize(merits) / router.groups;
  Vector ratings;
  for (auto first = merits.begin(); first != merits.end(); first += size) {
    const std::vector<int32_t> best = Ranking(Vector(first, first + size));
    ratings.push_back(first[best[0]] + (size > 1 ? first[best[1]] : 0));
  }
  const std::vector<int32_t> runs = Ranking(Rounded(ratings));
  std::vector<bool> eligible(merits.size());
  for (int64_t i = 0; i < router.kept_groups; ++i)
    std::fill_n(eligible.begin() + runs[i] * size, size, true);
  return eligible;
}

}  // namespace

void Route(const model::RouterSpec& router, View logits, View bias,
           View experts, View weights) {
  for (int64_t row = 0; row < logits.rows; ++row) {
    Vector scores = GetRow(logits, row);
    if (router.sigmoid) {
      for (double& score : scores) score = Sigmoid(score);
    } else {
      scores = Softmax(scores);
    }
    // What is equal in F32 is a tie.
    Vector merits = Rounded(scores);
    for (int64_t i = 0; bias && i < logits.columns; ++i)
      merits[i] += Get(bias, 0, i);
    merits = Rounded(merits);

    const std::vector<bool> eligible = Eligible(router, merits);
    std::vector<int32_t> order = Ranking(merits);
    std::stable_partition(order.begin(), order.end(),
                          [&](int32_t expert) { return eligible[expert]; });
    double total = 1e-20;
    for (int64_t j = 0; j < router.chosen; ++j) total += scores[order[j]];
    for (int64_t j = 0; j < router.chosen; ++j) {
      experts.Row<int32_t>(row)[j] = order[j];
      Set(weights, row, j,
          scores[order[j]] / (router.normalize ? total : 1) * router.scale);
    }
  }
}

}  // namespace anyshard::reference
