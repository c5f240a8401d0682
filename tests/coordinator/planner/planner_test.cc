#include "coordinator/planner/planner.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

#include "common/base/units.h"
#include "common/model/architectures.h"
#include "common/model/slicing.h"
#include "tests/coordinator/planner/shapes.h"
#include "tests/support/status_matchers.h"

namespace anyshard::planner {
namespace {

using ::testing::AllOf;
using ::testing::AnyOf;
using ::testing::Contains;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Ge;
using ::testing::Le;
using ::testing::UnorderedElementsAre;

// The sizes of published models, as dense decoders.
constexpr Shape kMixtral = {.layers = 56,
                            .hidden = 6144,
                            .heads = 48,
                            .kv_heads = 8,
                            .head_dim = 128,
                            .width = 16384,
                            .vocabulary = 32768};
constexpr Shape kGlm = {.layers = 61,
                        .hidden = 6144,
                        .heads = 48,
                        .kv_heads = 2,
                        .head_dim = 128,
                        .width = 23040,
                        .vocabulary = 151552};
// 59.2 GiB of weights, and 248 KiB of cache per token.
constexpr Shape kLarge = {.layers = 62,
                          .hidden = 5120,
                          .heads = 40,
                          .kv_heads = 8,
                          .head_dim = 128,
                          .width = 27648,
                          .vocabulary = 152064};

constexpr int kFirstAttention = 1;
constexpr int kFirstMlp = 2;

// The units of `block` at each rank of its stage.
std::vector<int64_t> Counts(const Plan& plan, int block) {
  std::vector<int64_t> counts;
  for (const RankPlan& rank : plan.ranks) {
    for (const Shard& shard : rank.shards) {
      if (shard.block == block) counts.push_back(shard.owned.size());
    }
  }
  return counts;
}

std::vector<int64_t> LayerCounts(const Plan& plan) {
  std::vector<int64_t> counts;
  for (const Range stage : plan.stages)
    counts.push_back(plan.ranks[stage.begin].layers.size());
  return counts;
}

double Total(const Plan& plan, int64_t RankPlan::*field) {
  double total = 0;
  for (const RankPlan& rank : plan.ranks) total += rank.*field;
  return total;
}

double FullestOverMean(const Plan& plan, int64_t RankPlan::*field) {
  int64_t fullest = 0;
  for (const RankPlan& rank : plan.ranks)
    fullest = std::max(fullest, rank.*field);
  return fullest * plan.ranks.size() / Total(plan, field);
}

PlanRequest WithGiB(const std::vector<int>& widths,
                    const std::vector<double>& memory, int64_t wanted_context) {
  PlanRequest request = Layout(widths);
  for (size_t r = 0; r < memory.size(); ++r)
    request.ranks[r].memory_bytes = memory[r] * kGiB;
  request.wanted_context = wanted_context;
  return request;
}

// The context if `gib` were the memory of a single rank: no plan can beat it.
double PooledContext(const model::ModelSpec& model, double gib) {
  return *AuditedPlan(model, WithGiB({1}, {gib}, 0)).context_tokens;
}

TEST(PlannerTest, MixtralSizesEvenOutOnThreeFiveAndSevenRanks) {
  const Shape primes = {.layers = 56,
                        .hidden = 6144,
                        .heads = 47,
                        .kv_heads = 47,
                        .head_dim = 128,
                        .width = 16381,
                        .vocabulary = 32771};
  for (const Shape& shape : {kMixtral, primes}) {
    for (const int ranks : {3, 5, 7}) {
      SCOPED_TRACE(testing::Message() << shape.heads << " heads on " << ranks);
      const Plan plan = AuditedPlan(ModelOf(shape), Layout({ranks}));
      EXPECT_LT(FullestOverMean(plan, &RankPlan::weight_bytes), 1.03);
      EXPECT_LT(FullestOverMean(plan, &RankPlan::kv_bytes_per_token), 1.03);
    }
  }
}

TEST(PlannerTest, KeepsGroupsWholeOnlyWhereTheyBalanceNearlyAsWell) {
  const model::ModelSpec model = ModelOf(kMixtral);
  const Plan on_three = AuditedPlan(model, Layout({3}));
  EXPECT_THAT(Counts(on_three, kFirstAttention),
              UnorderedElementsAre(18, 18, 12));
  EXPECT_EQ(Total(on_three, &RankPlan::kv_bytes_per_token),
            56 * 8 * 2 * 128 * 2);
  // Whole groups would give one rank 12 heads.
  EXPECT_THAT(Counts(AuditedPlan(model, Layout({7})), kFirstAttention),
              Each(AnyOf(6, 7)));
}

TEST(PlannerTest, CopiesKvHeadsWhenRanksOutnumberThem) {
  const model::ModelSpec model = ModelOf(kGlm);
  for (const int ranks : {4, 8}) {
    const Plan plan = AuditedPlan(model, Layout({ranks}));
    EXPECT_THAT(Counts(plan, kFirstAttention), Each(48 / ranks));
    for (const RankPlan& rank : plan.ranks)
      EXPECT_EQ(rank.kv_bytes_per_token, 61 * 2 * 128 * 2);
  }
}

TEST(PlannerTest, UnevenHeadsStillNeedOneKvHeadEach) {
  const Plan plan = AuditedPlan(
      ModelOf({.layers = 28, .heads = 28, .kv_heads = 4}), Layout({8}));
  for (int layer = 0; layer < 28; ++layer) {
    EXPECT_THAT(Counts(plan, kFirstAttention + 2 * layer), Each(AnyOf(3, 4)));
  }
  for (const RankPlan& rank : plan.ranks)
    EXPECT_EQ(rank.kv_bytes_per_token, 28 * 2 * 16 * 2);
}

TEST(PlannerTest, RanksMayHoldNoHead) {
  const Plan plan =
      AuditedPlan(ModelOf({.heads = 2, .kv_heads = 1}), Layout({4}));
  EXPECT_THAT(Counts(plan, kFirstAttention), UnorderedElementsAre(1, 1, 0, 0));
  EXPECT_EQ(FullestOverMean(plan, &RankPlan::kv_bytes_per_token), 1);
}

TEST(PlannerTest, InventsNoRowsOrChannels) {
  model::ModelSpec model = ModelOf({.width = 29568, .vocabulary = 32001});
  model::Quantize(model, quant::WeightFormat::kInt4);
  const Plan plan = AuditedPlan(model, Layout({2}));
  EXPECT_THAT(Counts(plan, 0), UnorderedElementsAre(16000, 16001));
  EXPECT_THAT(Counts(plan, kFirstMlp),
              UnorderedElementsAre(116 * 128, 115 * 128));
}

TEST(PlannerTest, VocabularyShardsAreAlignedForCublas) {
  const model::ModelSpec model = ModelOf({.vocabulary = 151936});
  const Plan plan = AuditedPlan(model, Layout({3}));
  EXPECT_THAT(Counts(plan, static_cast<int>(model.blocks.size()) - 1),
              UnorderedElementsAre(791 * 64, 791 * 64, 792 * 64));
}

TEST(PlannerTest, ShortAtomChangesHands) {
  const Plan plan = AuditedPlan(ModelOf({.width = 130}), Layout({2}));
  EXPECT_THAT(Counts(plan, kFirstMlp), UnorderedElementsAre(128, 2));
  EXPECT_EQ(plan.ranks[0].weight_bytes, plan.ranks[1].weight_bytes);
}

TEST(PlannerTest, TenLayersOnThreeStages) {
  EXPECT_THAT(
      LayerCounts(AuditedPlan(ModelOf({.layers = 10}), Layout({1, 1, 1}))),
      UnorderedElementsAre(4, 3, 3));
}

TEST(PlannerTest, HeadTakesTimeAndEmbeddingNone) {
  // A layer has 1728 rows of 64 weights and reads 1024 cached tokens of the
  // same size as a row, so either end is as large as four layers.
  const model::ModelSpec model = ModelOf({.layers = 12, .vocabulary = 11008});
  EXPECT_THAT(LayerCounts(AuditedPlan(model, Layout({1, 1}))),
              ElementsAre(8, 4));
}

TEST(PlannerTest, LayersFollowTheWidthAndSpeedOfStages) {
  const model::ModelSpec model = ModelOf({.layers = 20});
  PlanRequest request = Layout({3, 2});
  EXPECT_THAT(LayerCounts(AuditedPlan(model, request)), ElementsAre(12, 8));
  request.ranks[4].speed = 6;
  EXPECT_THAT(LayerCounts(AuditedPlan(model, request)), ElementsAre(6, 14));
}

TEST(PlannerTest, SharesFollowSpeed) {
  PlanRequest request = Layout({2});
  request.ranks[0].speed = 3;
  const Plan plan = AuditedPlan(ModelOf(kMixtral), request);
  EXPECT_THAT(Counts(plan, kFirstAttention), ElementsAre(36, 12));
  EXPECT_THAT(Counts(plan, kFirstMlp), ElementsAre(12288, 4096));
}

TEST(PlannerTest, VerySlowRankHoldsNoLayerUp) {
  PlanRequest request = Layout({3});
  request.ranks[2].speed = 0.05;
  const Plan plan =
      AuditedPlan(ModelOf({.layers = 30, .heads = 9, .kv_heads = 9}), request);
  EXPECT_EQ(plan.ranks[2].kv_bytes_per_token, 0);
}

TEST(PlannerTest, TiedMatrixIsHeldOncePerStage) {
  const model::ModelSpec model = ModelOf({.vocabulary = 101, .tied = true});
  const double one_stage =
      Total(AuditedPlan(model, Layout({1})), &RankPlan::weight_bytes);
  EXPECT_EQ(Total(AuditedPlan(model, Layout({1, 1})), &RankPlan::weight_bytes),
            one_stage + 101 * 64 * 2);
}

TEST(PlannerTest, UnequalMemoryIsUsedAlmostAsIfPooled) {
  const model::ModelSpec model = ModelOf(kLarge);
  for (const std::vector<int>& widths : {std::vector{3}, {2, 1}, {1, 2}}) {
    SCOPED_TRACE(testing::PrintToString(widths));
    const Plan tight =
        AuditedPlan(model, WithGiB(widths, {24, 24, 12}, 1 << 20));
    EXPECT_GT(Total(tight, &RankPlan::weight_bytes), 59 * kGiB);
    EXPECT_TRUE(tight.fits());
    // A stage's memory can be a whole layer from even.
    const Plan roomy =
        AuditedPlan(model, WithGiB(widths, {48, 48, 24}, 1 << 20));
    EXPECT_GT(*roomy.context_tokens, 0.95 * PooledContext(model, 120));
  }
  EXPECT_GT(
      *AuditedPlan(model, WithGiB({3}, {24, 24, 12}, 1 << 20)).context_tokens,
      0.9 * PooledContext(model, 60));
}

TEST(PlannerTest, SharesShiftNoFurtherThanTheWantedContextNeeds) {
  const model::ModelSpec model = ModelOf(kLarge);
  const Plan plan = AuditedPlan(model, WithGiB({3}, {80, 80, 16}, 8192));
  EXPECT_THAT(*plan.context_tokens, AllOf(Ge(8192), Le(2 * 8192)));
  const Plan ample = AuditedPlan(model, WithGiB({2}, {80, 40}, 8192));
  EXPECT_EQ(ample.ranks[0].weight_bytes, ample.ranks[1].weight_bytes);
}

TEST(PlannerTest, GivesUpCopiesWhenContextIsShort) {
  const model::ModelSpec model = ModelOf(kMixtral);
  const Plan plan =
      AuditedPlan(model, WithGiB({7}, std::vector<double>(7, 8), 1 << 20));
  EXPECT_THAT(Counts(plan, kFirstAttention), Contains(12));
  EXPECT_GT(*plan.context_tokens, 0.97 * PooledContext(model, 56));
}

TEST(PlannerTest, ShortageIsSpreadWhenNothingFits) {
  const Plan plan = AuditedPlan(ModelOf(kLarge), WithGiB({2}, {40, 10}, 0));
  EXPECT_FALSE(plan.fits());
  // 9.2 GiB are missing in all. Halves would leave one rank 19.6 GiB short.
  for (const RankPlan& rank : plan.ranks)
    EXPECT_LT(MissingBytes(rank), 9.2 * kGiB);
}

TEST(PlannerTest, RefusesImpossibleRequests) {
  const model::ModelSpec model = ModelOf({.layers = 2});
  EXPECT_THAT(MakePlan(model, Layout({})), FailsWith("at least one stage"));
  EXPECT_THAT(MakePlan(model, Layout({2, 0})), FailsWith("at least one rank"));
  EXPECT_THAT(MakePlan(model, Layout({1, 1, 1})),
              FailsWith("the model's 2 layers"));
  PlanRequest request = Layout({2});
  for (const double speed : {0.0, -1.0, std::nan(""), HUGE_VAL}) {
    request.ranks[1].speed = speed;
    EXPECT_THAT(MakePlan(model, request), FailsWith("rank 1 has speed"));
  }
  request.ranks[1] = {.memory_bytes = -1};
  EXPECT_THAT(MakePlan(model, request), FailsWith("rank 1 has a negative"));
  request.ranks.pop_back();
  EXPECT_THAT(MakePlan(model, request), FailsWith("has 2 ranks"));
}

TEST(PlannerTest, TakesExtremeResources) {
  PlanRequest request = Layout({3, 1});
  request.wanted_context = std::numeric_limits<int64_t>::max();
  request.ranks = {{.memory_bytes = 0, .speed = 1e300},
                   {.speed = 1e-300},
                   {.memory_bytes = request.wanted_context},
                   {.memory_bytes = 1}};
  EXPECT_FALSE(AuditedPlan(ModelOf({}), request).fits());
}

TEST(CheckOwnershipTest, FindsGapsOverlapsAndCutAtoms) {
  const model::ModelSpec model = ModelOf({.width = 512});
  const auto check = [&](Range first, Range second) {
    Plan plan = AuditedPlan(model, Layout({2}));
    plan.ranks[0].shards[kFirstMlp].owned = first;
    plan.ranks[1].shards[kFirstMlp].owned = second;
    return CheckOwnership(model, plan);
  };
  EXPECT_OK(check({128, 512}, {0, 128}));
  EXPECT_THAT(check({0, 128}, {256, 512}), FailsWith("layer 0 MLP"));
  EXPECT_THAT(check({0, 256}, {128, 512}), FailsWith("layer 0 MLP"));
  EXPECT_THAT(check({0, 100}, {100, 512}), FailsWith("layer 0 MLP"));
  EXPECT_THAT(check({0, 256}, {256, 384}), FailsWith("layer 0 MLP"));
}

class PlannerPropertyTest : public testing::Test {
 protected:
  int Between(int least, int most) {
    return least + static_cast<int>(random_() % (most - least + 1));
  }

  model::ModelSpec RandomModel() {
    constexpr const char* kFamilies[] = {"llama", "mistral", "qwen2", "qwen3"};
    constexpr quant::WeightFormat kFormats[] = {
        quant::WeightFormat::kF32, quant::WeightFormat::kF16,
        quant::WeightFormat::kBF16, quant::WeightFormat::kInt8,
        quant::WeightFormat::kInt4};
    const int64_t kv_heads = Between(1, 13);
    model::ModelSpec model = ModelOf({.layers = Between(1, 24),
                                      .hidden = Between(1, 700),
                                      .heads = kv_heads * Between(1, 9),
                                      .kv_heads = kv_heads,
                                      .head_dim = int64_t{2} * Between(1, 64),
                                      .width = Between(1, 9000),
                                      .vocabulary = Between(1, 3000),
                                      .tied = Between(0, 1) == 1,
                                      .family = kFamilies[Between(0, 3)]});
    model::Quantize(model, kFormats[Between(0, 4)]);
    return model;
  }

  PlanRequest RandomLayout(const model::ModelSpec& model, int ranks) {
    std::vector<int> widths(Between(1, std::min({ranks, model.layers, 5})), 1);
    for (size_t r = widths.size(); r < static_cast<size_t>(ranks); ++r)
      ++widths[random_() % widths.size()];
    return Layout(widths);
  }

 private:
  std::mt19937 random_{20240607};
};

TEST_F(PlannerPropertyTest, EveryAtomIsOwnedOnce) {
  int rescued = 0;
  for (int trial = 0; trial < 256 && !HasFailure(); ++trial) {
    SCOPED_TRACE(trial);
    const model::ModelSpec model = RandomModel();
    const int ranks = 1 + trial % 64;
    PlanRequest request = RandomLayout(model, ranks);
    request.cache_dtype = Between(0, 1) == 0 ? DType::kF16 : DType::kF32;
    request.wanted_context = Between(0, 2000);
    for (RankResources& rank : request.ranks) rank.speed = Between(1, 100);
    const Plan by_speed = AuditedPlan(model, request);

    const double mean = Total(by_speed, &RankPlan::weight_bytes) / ranks;
    bool fit_by_speed = true;
    for (RankPlan rank : by_speed.ranks) {
      if (Between(0, 9) > 0) rank.memory_bytes = mean * Between(30, 300) / 100;
      request.ranks[rank.rank].memory_bytes = rank.memory_bytes;
      fit_by_speed = fit_by_speed && MissingBytes(rank) == 0;
    }
    const bool fits = AuditedPlan(model, request).fits();
    EXPECT_TRUE(fits || !fit_by_speed);
    rescued += fits && !fit_by_speed;
  }
  EXPECT_GT(rescued, 128);
}

TEST_F(PlannerPropertyTest, EqualRanksGetEqualSharesOfEachBlockAndOfTheWhole) {
  for (int trial = 0; trial < 256 && !HasFailure(); ++trial) {
    SCOPED_TRACE(trial);
    const model::ModelSpec model = RandomModel();
    const Plan plan = AuditedPlan(model, Layout({1 + trial % 64}));
    int64_t largest_piece = 0;
    for (int b = 0; b < std::ssize(model.blocks); ++b) {
      const model::BlockSpec& block = model.blocks[b];
      const int64_t group =
          block.shared.units == 0 ? 1 : block.owned.units / block.shared.units;
      const int64_t piece =
          std::min(block.owned.units, std::lcm(model::AtomUnits(block), group));
      const std::vector<int64_t> counts = Counts(plan, b);
      const auto [least, most] =
          std::minmax_element(counts.begin(), counts.end());
      EXPECT_LE(*most - *least, piece) << model::Describe(block);
      largest_piece =
          std::max(largest_piece,
                   model::WeightBytes(block, {0, piece}, /*tie_held=*/false));
    }
    // However many layers there are, the excess does not add up.
    const double mean =
        Total(plan, &RankPlan::weight_bytes) / plan.ranks.size();
    for (const RankPlan& rank : plan.ranks)
      EXPECT_LE(rank.weight_bytes, mean + 2 * largest_piece);
  }
}

}  // namespace
}  // namespace anyshard::planner
