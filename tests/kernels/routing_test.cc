#include <array>
#include <cmath>

#include "tests/kernels/device.h"

namespace anyshard {
namespace {

struct Routes {
  Table experts;
  Table weights;
};

Routes Route(Device& device, const model::RouterSpec& router,
             const Table& logits, const Table& bias = {}) {
  const View experts = device.Blank(logits.rows, router.chosen, DType::kI32);
  const View weights = device.Blank(logits.rows, router.chosen);
  device->Run(ops::Route{router, device.Put(logits),
                         bias.rows > 0 ? device.Put(bias) : View{}, experts,
                         weights});
  return {device.Get(experts), device.Get(weights)};
}

struct Case {
  int64_t experts;
  model::RouterSpec router;
};

constexpr Case kCases[] = {
    {1, {.chosen = 1}},
    {8, {.chosen = 2}},
    {7, {.chosen = 7, .normalize = false}},
    {129, {.chosen = 8}},
    {33, {.chosen = 6, .scoring = model::Scoring::kRootSoftplus}},
    {256,
     {.chosen = 8,
      .scoring = model::Scoring::kSigmoid,
      .groups = 8,
      .kept_groups = 4,
      .scale = 2.5}},
    {15,
     {.chosen = 3,
      .scoring = model::Scoring::kSigmoid,
      .groups = 5,
      .kept_groups = 2,
      .normalize = false}},
    {6,
     {.chosen = 2,
      .scoring = model::Scoring::kSigmoid,
      .groups = 6,
      .kept_groups = 3}},
    {model::kMaxExperts, {.chosen = model::kMaxChosenExperts}}};

class RoutingTest : public BackendTest {
 protected:
  void ExpectExperts(const model::RouterSpec& router,
                     const std::vector<double>& logits, const Table& bias,
                     const std::vector<double>& expected) {
    for (Device* device : {&tested_, &twin_})
      EXPECT_TRUE(
          SameBits(Route(*device, router, Table::Row(logits), bias).experts,
                   Table::Row(expected)));
  }

  Device tested_ = Tested();
  Device twin_ = Device::Reference();
  Random random_{1};
};
INSTANTIATE_FOR_TARGETS(RoutingTest);

// A score's exponent is off by 8 u and its power by 4 u, above and below the
// line; sums add a rounding for each term. The seed has no ranks that close.
TEST_P(RoutingTest, AgreesWithTheReference) {
  for (const auto& [experts, router] : kCases) {
    SCOPED_TRACE(experts);
    const Table logits = random_.Uniform(5, experts, 4);
    const Table bias = router.scoring != model::Scoring::kSoftmax
                           ? random_.Uniform(1, experts)
                           : Table();
    const Routes actual = Route(tested_, router, logits, bias);
    const Routes expected = Route(twin_, router, logits, bias);
    EXPECT_TRUE(SameBits(actual.experts, expected.experts));
    const auto roundings = static_cast<double>(30 + experts + router.chosen);
    EXPECT_TRUE(Within(actual.weights, expected.weights,
                       expected.weights.Magnitudes(roundings * kUnit)));
  }
}

TEST_P(RoutingTest, BitsDependOnNeitherKernelsNorThreadsNorOtherTokens) {
  Device baseline = Baseline(), threaded = Tested(3);
  for (const auto& [experts, router] : kCases) {
    Table logits = random_.Uniform(9, experts, 30);
    logits(1, 0) = kNaN;
    logits(2, 0) = kInf;
    const Routes expected = Route(baseline, router, logits);
    for (const Range tokens : {Range{0, 9}, {0, 0}, {3, 4}}) {
      const Routes actual = Route(threaded, router, logits.Rows(tokens));
      EXPECT_TRUE(SameBits(actual.experts, expected.experts.Rows(tokens)));
      EXPECT_TRUE(SameBits(actual.weights, expected.weights.Rows(tokens)));
    }
  }
}

TEST_P(RoutingTest, TiesGoToTheLowerIndexAndNanComesLast) {
  ExpectExperts({.chosen = 3}, {0, 1, 0, 1, 0}, {}, {1, 3, 0});
  ExpectExperts({.chosen = 2}, {5, kNaN, 7}, {}, {0, 1});
  ExpectExperts({.chosen = 4, .scoring = model::Scoring::kSigmoid},
                {kNaN, -kInf, 2, kNaN}, {}, {2, 1, 0, 3});
  ExpectExperts({.chosen = 2,
                 .scoring = model::Scoring::kSigmoid,
                 .groups = 3,
                 .kept_groups = 1},
                {0, 0, 1, 2, 2, 1}, {}, {3, 2});
}

TEST_P(RoutingTest, ATableChoosesByTokenAndTheScoresOnlyWeigh) {
  for (Device* device : {&tested_, &twin_}) {
    const View experts = device->Blank(2, 2, DType::kI32);
    const View weights = device->Blank(2, 2);
    (*device)->Run(ops::Route{
        .router = {.chosen = 2,
                   .scoring = model::Scoring::kSigmoid,
                   .normalize = false},
        .logits = device->Put(Table::Row({0, kInf, -kInf})).Repeated(2),
        .experts = experts,
        .weights = weights,
        .table = device->PutRecords<std::array<int32_t, 2>>(
            {{1, 1}, {2, 0}, {0, 1}}),
        .tokens = device->PutRecords<int32_t>({1, -2}),
        .last_tokens = device->PutRecords<int32_t>({0, 2})});
    EXPECT_EQ(device->Get(experts).values, (std::vector<double>{2, 0, 0, 1}));
    EXPECT_EQ(device->Get(weights).values,
              (std::vector<double>{0, 0.5, 0.5, 1}));
  }
}

// Every score is a half, so the bias decides.
TEST_P(RoutingTest, GroupsAreRatedByTheirBestTwoAndDroppedOnesAreNeverChosen) {
  const model::RouterSpec router = {.chosen = 3,
                                    .scoring = model::Scoring::kSigmoid,
                                    .groups = 2,
                                    .kept_groups = 1,
                                    .scale = 3};
  const Table bias = Table::Row({9, -8, -8, 1, 2, -20});
  ExpectExperts(router, std::vector<double>(6), bias, {4, 3, 5});
  EXPECT_TRUE(Within(Route(tested_, router, Table(1, 6), bias).weights,
                     Table(1, 3, 1), Table(1, 3, 4 * kUnit)));
}

}  // namespace
}  // namespace anyshard
