#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "tests/kernels/device.h"

namespace anyshard {
namespace {

using Tokens = std::vector<int32_t>;

std::vector<Draw> MakeDraws(int64_t count, float temperature,
                            uint64_t first = 0) {
  std::vector<Draw> draws;
  for (int32_t i = 0; i < count; ++i) {
    const uint64_t key = Mix64(first + i);
    draws.push_back(
        {temperature,
         {static_cast<uint32_t>(key), static_cast<uint32_t>(key >> 32)},
         i,
         i});
  }
  return draws;
}

std::vector<Candidate> Find(Device& device, const Table& logits,
                            int64_t first_id, const std::vector<Draw>& draws) {
  const View best = device.Blank(logits.rows, kWordsIn<Candidate>, DType::kI32);
  device->Run(ops::FindCandidates{
      {device.Put(logits), first_id}, device.PutRecords(draws), {}, best});
  return device.GetRecords<Candidate>(best);
}

// Samples as ranks do that hold `shards` of the vocabulary.
Tokens Sample(Device& device, View logits, const std::vector<Draw>& draws,
              const std::vector<Range>& shards) {
  const View on_device = device.PutRecords(draws);
  const View best = device.Blank(logits.rows * std::ssize(shards),
                                 kWordsIn<Candidate>, DType::kI32);
  Range rows = {0, logits.rows};
  for (const Range shard : shards) {
    device->Run(ops::FindCandidates{
        {logits.Columns(shard), shard.begin}, on_device, {}, best.Rows(rows)});
    rows = rows.Shifted(logits.rows);
  }
  const View tokens = device.Blank(logits.rows, 1, DType::kI32);
  device->Run(ops::PickTokens{best,
                              on_device,
                              tokens,
                              device.Blank(logits.rows, 1, DType::kI32),
                              {},
                              {}});
  return device.GetRecords<int32_t>(tokens);
}

// Contiguous, possibly empty and in any order.
std::vector<Range> Split(Random& random, int64_t vocabulary, int ranks) {
  std::vector<int64_t> cuts = {0, vocabulary};
  for (int i = 1; i < ranks; ++i) cuts.push_back(random.Below(vocabulary + 1));
  std::sort(cuts.begin(), cuts.end());
  std::vector<Range> shards;
  for (const int i : random.Permutation(ranks))
    shards.push_back({cuts[i], cuts[i + 1]});
  return shards;
}

class SamplingTest : public BackendTest {
 protected:
  // Of the back end on several splits, and of the reference.
  void ExpectTokens(const Table& logits, float temperature,
                    const Tokens& expected) {
    const std::vector<Draw> draws = MakeDraws(logits.rows, temperature);
    for (Device* device : {&tested_, &twin_}) {
      const View view = device->Put(logits);
      for (const int ranks : {1, 2, 3, 7, 40}) {
        EXPECT_EQ(
            Sample(*device, view, draws, Split(random_, logits.columns, ranks)),
            expected)
            << (*device)->Describe() << ", " << ranks << " ranks";
      }
    }
  }

  Device tested_ = Tested();
  Device twin_ = Device::Reference();
  Random random_{1};
};
INSTANTIATE_FOR_TARGETS(SamplingTest);

TEST_P(SamplingTest, DenormalScoreOfAnotherRankTiesWithZero) {
  if (!GetParam().flushes_denormals)
    GTEST_SKIP() << "this back end keeps denormals";
  const View token = tested_.Blank(1, 1, DType::kI32);
  tested_->Run(ops::PickTokens{
      tested_.PutRecords(std::vector<Candidate>{{1e-42F, 9}, {0, 3}}),
      tested_.PutRecords(MakeDraws(1, 0)),
      token,
      tested_.Blank(1, 1, DType::kI32),
      {},
      {}});
  EXPECT_EQ(tested_.GetRecords<int32_t>(token), Tokens{3});
}

// A logarithm is off by 8 u at most. The inner one thus moves the variate by
// 8 u, and the outer by 8 u of its size, which is below 17. The score is then
// rounded by both sides. The seed has no two best scores that close.
TEST_P(SamplingTest, CandidatesAgreeWithTheReference) {
  for (const int64_t width : {0, 1, 15, 16, 17, 33, 64, 1001}) {
    for (const float temperature : {0.0F, 0.6F, 2.0F}) {
      const Table logits = random_.Uniform(20, width, 4);
      const std::vector<Draw> draws = MakeDraws(20, temperature, width);
      const auto actual = Find(tested_, logits, 32000, draws);
      const auto expected = Find(twin_, logits, 32000, draws);
      for (size_t i = 0; i < draws.size(); ++i) {
        if (width == 0) {
          EXPECT_LT(actual[i].token, 0);
          continue;
        }
        EXPECT_EQ(actual[i].token, expected[i].token);
        EXPECT_NEAR(
            actual[i].score, expected[i].score,
            (8 * 18 * temperature + 2 * std::fabs(expected[i].score)) * kUnit);
      }
    }
  }
}

TEST_P(SamplingTest, BitsDependOnNeitherKernelsNorThreadsNorOtherTokens) {
  const Table logits = random_.Uniform(20, 1001, 4);
  std::vector<Draw> draws = MakeDraws(20, 0.9F);
  draws[4].temperature = 0;
  Device baseline = Baseline(), threaded = Tested(3);
  const auto together = Find(threaded, logits, 5, draws);
  for (int64_t t = 0; t < logits.rows; ++t) {
    draws[t].row = 0;
    const Candidate alone =
        Find(baseline, logits.Rows({t, t + 1}), 5, {draws[t]})[0];
    EXPECT_EQ(together[t].token, alone.token);
    EXPECT_EQ(together[t].score, alone.score);
  }
}

TEST_P(SamplingTest, AnySplitOfTheVocabularyGivesTheSameToken) {
  const Table logits = random_.Uniform(20, 211, 3);
  for (const float temperature : {0.0F, 1.0F}) {
    ExpectTokens(logits, temperature,
                 Sample(tested_, tested_.Put(logits),
                        MakeDraws(20, temperature), {{0, 211}}));
  }
}

TEST_P(SamplingTest, TiesGoToTheLowerId) {
  Table logits(5, 70, -1);
  logits(1, 5) = logits(1, 21) = 2;   // In one lane.
  logits(2, 15) = logits(2, 16) = 2;  // The lower id is in the higher lane.
  logits(3, 68) = logits(3, 69) = 2;
  logits(4, 7) = -0.0;
  logits(4, 32) = 0;
  ExpectTokens(logits, 0, {0, 5, 15, 68, 7});
}

TEST_P(SamplingTest, NanAndMinusInfinityNeverWin) {
  Table logits(5, 37, -kInf);
  for (int64_t i = 0; i < 37; ++i) logits(1, i) = logits(2, i) = kNaN;
  logits(2, 20) = logits(3, 36) = -1e30;
  logits(4, 3) = 1e30;
  logits(4, 9) = logits(4, 30) = kInf;
  for (const float temperature : {0.0F, 1.0F})
    ExpectTokens(logits, temperature, {0, 0, 20, 36, 9});
}

TEST_P(SamplingTest, ATinyTemperatureIsGreedy) {
  ExpectTokens(Table::Row({20, 30, 29.5, -4}), 1e-38F, {1});
}

TEST_P(SamplingTest, WinnersGoToTheirSlotsAndAreCountedWhereAsked) {
  using Pair = std::array<int32_t, 2>;
  for (Device* device : {&tested_, &twin_}) {
    const View last = device->PutRecords<int32_t>({100, 101, 102, 103});
    const View tokens = device->Blank(3, 1, DType::kI32);
    const View seen = device->PutRecords(std::vector<Pair>(4, {0, kInPrompt}));
    (*device)->Run(
        ops::PickTokens{device->PutRecords<Candidate>(
                            {{1, 7}, {9, -1}, {0, 7}, {2, 8}, {-3, 5}, {0, 9}}),
                        device->PutRecords<Draw>({{.slot = 3, .counted = 1},
                                                  {.slot = 1, .counted = 1},
                                                  {.slot = 0}}),
                        tokens,
                        last,
                        {7, 9},
                        seen});
    EXPECT_EQ(device->GetRecords<int32_t>(tokens), (Tokens{8, 5, 7}));
    EXPECT_EQ(device->GetRecords<int32_t>(last), (Tokens{7, 5, 102, 8}));
    std::vector<Pair> expected(4, {0, kInPrompt});
    expected[3][1] += kInOutput;
    EXPECT_EQ(device->GetRecords<Pair>(seen), expected);
  }
}

TEST_P(SamplingTest, DrawsAfterAWrongGuessDoNotStand) {
  using Marks = std::array<int32_t, 4>;
  for (Device* device : {&tested_, &twin_}) {
    const View last = device->PutRecords<int32_t>({100, 101});
    const View tokens = device->Blank(7, 1, DType::kI32);
    const View seen = device->PutRecords(std::vector<Marks>(2));
    const auto draw = [](int32_t slot, int32_t follows) {
      return Draw{.slot = slot, .counted = 1, .follows = follows};
    };
    (*device)->Run(ops::PickTokens{
        device->PutRecords<Candidate>(
            {{0, 1}, {0, 1}, {0, 2}, {0, 3}, {0, 0}, {0, 3}, {0, 0}}),
        device->PutRecords<Draw>({draw(0, -1), draw(0, 1), draw(0, 1),
                                  draw(0, 0), draw(0, 3), draw(1, -1),
                                  draw(1, 3)}),
        tokens,
        last,
        {0, 4},
        seen});
    EXPECT_EQ(device->GetRecords<int32_t>(tokens),
              (Tokens{1, 1, 2, 3, 0, 3, 0}));
    EXPECT_EQ(device->GetRecords<int32_t>(last), (Tokens{2, 0}));
    EXPECT_EQ(device->GetRecords<Marks>(seen),
              (std::vector<Marks>{{0, 2 * kInOutput, kInOutput, 0},
                                  {kInOutput, 0, 0, kInOutput}}));
  }
}

TEST_P(SamplingTest, FrequenciesFollowTheSoftmax) {
  constexpr int64_t kVocabulary = 37, kBatch = 500, kDraws = 40000;
  // Chi-square with 36 degrees of freedom exceeds this once in a thousand.
  constexpr double kCritical = 67.99;
  const Table row = random_.Uniform(1, kVocabulary, 1.5F);
  Table logits(kBatch, kVocabulary);
  for (size_t i = 0; i < logits.values.size(); ++i)
    logits.values[i] = row.values[i % kVocabulary];
  const View view = tested_.Put(logits);
  for (const float temperature : {0.7F, 1.6F}) {
    std::vector<double> counts(kVocabulary), weights;
    for (int64_t first = 0; first < kDraws; first += kBatch) {
      for (const int32_t token :
           Sample(tested_, view, MakeDraws(kBatch, temperature, first),
                  {{0, kVocabulary}}))
        ++counts.at(token);
    }
    for (const double logit : row.values)
      weights.push_back(std::exp(logit / temperature));
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    double chi_square = 0;
    for (int64_t i = 0; i < kVocabulary; ++i) {
      const double expected = kDraws * weights[i] / total;
      chi_square += std::pow(counts[i] - expected, 2) / expected;
    }
    EXPECT_LT(chi_square, kCritical) << "temperature " << temperature;
  }
}

}  // namespace
}  // namespace anyshard
