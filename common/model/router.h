#ifndef ANYSHARD_COMMON_MODEL_ROUTER_H_
#define ANYSHARD_COMMON_MODEL_ROUTER_H_

#include <cstdint>

namespace anyshard::model {

inline constexpr int64_t kMaxExperts = 2048;
inline constexpr int64_t kMaxChosenExperts = 64;

enum class Scoring { kSoftmax, kSigmoid, kRootSoftplus };

// How a token's router logits become its experts and their weights.
struct RouterSpec {
  int64_t chosen = 0;
  // Experts are ranked by score plus bias, and weighted by score.
  Scoring scoring = Scoring::kSoftmax;
  // Experts form equal runs, each rated by the sum of its best two. Only the
  // best `kept_groups` runs are chosen from.
  int64_t groups = 1;
  int64_t kept_groups = 1;
  bool normalize = true;  // Divides the weights by their sum plus 1e-20.
  float scale = 1;        // Then multiplies them.
};

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_ROUTER_H_
