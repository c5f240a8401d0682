#include "coordinator/planner/cost_model.h"

#include <vector>

#include "gtest/gtest.h"
#include "tests/coordinator/planner/shapes.h"
#include "worker/net/ucx/ucx_collective.h"

namespace anyshard::planner {
namespace {

static_assert(CostModel::kOneRoundBytes == ucx::UcxCollective::kOneRoundBytes);
static_assert(CostModel::kPieceBytes == ucx::UcxCollective::kPieceBytes);

constexpr Shape kShape = {.layers = 64,
                          .hidden = 4096,
                          .heads = 32,
                          .kv_heads = 8,
                          .head_dim = 128,
                          .width = 14336};
// Two for each layer, the embedding and the head.
constexpr double kSums = 2 * kShape.layers + 2;
constexpr double kPrompt = 512;
constexpr LinkSpeed kFree = {0, kUnlimited};

Estimate EstimateOf(int depth, int width, LinkSpeed link) {
  const CostModel costs(ModelOf(kShape), {.max_width = width});
  return costs.Of(
      std::vector<StageSpeed>(depth, {.ranks = width,
                                      .total = {1e10 * width, 5e10 * width},
                                      .inner = link,
                                      .onward = link,
                                      .share = 1.0 / depth}));
}

// The seconds that `link` adds to each all-reduce of one stage.
struct Added {
  double decode;
  double prefill;
};

Added AddedBy(LinkSpeed link, int width) {
  const Estimate with = EstimateOf(1, width, link);
  const Estimate without = EstimateOf(1, width, kFree);
  return {
      (1 / with.decode_tokens_per_s - 1 / without.decode_tokens_per_s) / kSums,
      (kPrompt / with.prefill_tokens_per_s -
       kPrompt / without.prefill_tokens_per_s) /
          kSums};
}

TEST(CostModelTest, CountsTheRoundsOfAnAllReduce) {
  constexpr LinkSpeed kASecondARound = {1, kUnlimited};
  // A token's sums take 32 KiB, and a prompt's four pieces.
  EXPECT_NEAR(AddedBy(kASecondARound, 4).decode, 1, 0.01);
  EXPECT_NEAR(AddedBy(kASecondARound, 8).decode, 2, 0.01);
  EXPECT_NEAR(AddedBy(kASecondARound, 4).prefill, 8, 0.01);
}

TEST(CostModelTest, CountsTheBytesOfAnAllReduce) {
  const Added bytes = AddedBy({.bytes_per_second = 1}, 4);
  EXPECT_NEAR(bytes.decode, 3 * 8 * kShape.hidden, 1);
  EXPECT_NEAR(bytes.prefill, 0.75 * (8 + 4) * kPrompt * kShape.hidden, 1);
}

TEST(CostModelTest, StagesOverlapOnOnePromptButNotOnOneToken) {
  const Estimate one = EstimateOf(1, 1, kFree);
  const auto gain = [&](int depth) {
    return EstimateOf(depth, 1, kFree).prefill_tokens_per_s /
           one.prefill_tokens_per_s;
  };
  // Two chunks take three turns of two stages, and four take eleven of eight.
  EXPECT_NEAR(gain(2), 2 * 2 / 3.0, 0.02);
  EXPECT_NEAR(gain(8), 4 * 8 / 11.0, 0.05);
  EXPECT_NEAR(
      EstimateOf(8, 1, kFree).decode_tokens_per_s / one.decode_tokens_per_s, 1,
      0.01);
}

}  // namespace
}  // namespace anyshard::planner
