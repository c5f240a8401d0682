#include <algorithm>
#include <cmath>

#include "kernels/reference/reference_ops.h"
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

void Execute(const ops::Route& args) {
  for (int64_t row = 0; row < args.logits.rows; ++row) {
    Vector scores = GetRow(args.logits, row);
    if (args.router.scoring == model::Scoring::kSigmoid) {
      for (double& score : scores) score = Sigmoid(score);
    } else if (args.router.scoring == model::Scoring::kRootSoftplus) {
      for (double& score : scores) score = std::sqrt(Softplus(score));
    } else {
      scores = Softmax(scores);
    }
    // What is equal in F32 is a tie.
    Vector merits = Rounded(scores);
    for (int64_t i = 0; args.bias && i < args.logits.columns; ++i)
      merits[i] += Get(args.bias, 0, i);
    merits = Rounded(merits);

    const std::vector<bool> eligible = Eligible(args.router, merits);
    std::vector<int32_t> order = Ranking(merits);
    std::stable_partition(order.begin(), order.end(),
                          [&](int32_t expert) { return eligible[expert]; });
    if (args.table) {
      int32_t token = args.tokens.Record<int32_t>(row);
      if (token < 0) token = args.last_tokens.Record<int32_t>(-1 - token);
      std::copy_n(args.table.Row<int32_t>(token), args.router.chosen,
                  order.begin());
    }
    double total = 1e-20;
    for (int64_t j = 0; j < args.router.chosen; ++j) total += scores[order[j]];
    for (int64_t j = 0; j < args.router.chosen; ++j) {
      args.experts.Row<int32_t>(row)[j] = order[j];
      Set(args.weights, row, j,
          scores[order[j]] / (args.router.normalize ? total : 1) *
              args.router.scale);
    }
  }
}

}  // namespace anyshard::reference
