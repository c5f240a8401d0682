// Sampling from a vocabulary of real size, whose rows many blocks share.

#include <cmath>
#include <vector>

#include "kernels/cuda/cuda_backend.h"
#include "tests/kernels/device.h"

namespace anyshard {
namespace {

constexpr int64_t kVocabulary = 150001;
constexpr int32_t kAsked = 140000;

struct Outcome {
  std::vector<TokenKey> lists;
  Tally tally = {};
  std::vector<TokenKey> cuts;
  std::vector<int32_t> tokens;
};

// Aligned for records with 64-bit fields.
View DenseWords(Device& device, int64_t rows, int64_t words) {
  return View::Dense(
      device.PutDense(Table(rows, words / 2), DType::kF64).address, DType::kI32,
      rows, words);
}

// Does what ranks do that hold `shards` of one row of logits.
Outcome Sample(Device device, const Table& row,
               const std::vector<Range>& shards) {
  const View logits = device.Put(row);
  const auto gather = [&](int64_t rows, int64_t words, auto fill) {
    const View all = DenseWords(device, rows * std::ssize(shards), words);
    for (int64_t i = 0; i < std::ssize(shards); ++i)
      fill(LogitShard{logits.Columns(shards[i]), shards[i].begin, kVocabulary},
           all.Rows(Range{i, i + 1}.Scaled(rows)));
    return all;
  };
  Outcome outcome;

  const View queries =
      device.PutRecords<ListQuery>({{0, kMaxListed, kAsked}, {0, 5, 0}});
  const View lists =
      DenseWords(device, 2, (1 + kMaxListed) * kWordsIn<TokenKey>);
  device->Run(ops::MergeLists{
      gather(2, lists.columns,
             [&](const LogitShard& shard, View own) {
               device->Run(ops::FindLists{shard, queries, {}, own});
             }),
      lists});
  outcome.lists = device.GetRecords<TokenKey>(
      View::Dense(lists.address, DType::kI32, 2 + 2 * kMaxListed, 2));
  // Ranks list five each, so only that many of the merged list are certain.
  outcome.lists.resize(1 + kMaxListed + 1 + 5);

  for (const Tally part : device.GetRecords<Tally>(
           gather(1, kWordsIn<Tally>, [&](const LogitShard&shard, View own) {
             device->Run(ops::TallyUp{shard, queries.Rows({0, 1}), lists, own});
           })))
    outcome.tally = {outcome.tally.mass + part.mass,
                     outcome.tally.ahead + part.ahead};

  const Filter wanted[] = {{0, 0.9F, INFINITY, 20000, 0.5F},
                           {0, 1, INFINITY, 5, 0.7F}};
  const View filters = DenseWords(device, 2, kWordsIn<Filter>);
  device->Upload(wanted, filters);
  device->Run(ops::StartFilters{lists, filters});
  for (const Weight weight : {Weight::kCount, Weight::kMass}) {
    for (int digit = 0; digit < kDigits; ++digit) {
      const auto fill = [&](const LogitShard& shard, View own) {
        device->Run(ops::FillHistograms{shard, filters.Rows({0, 1}), weight,
                                        digit, own});
      };
      device->Run(ops::ChooseDigits{gather(1, kWordsIn<Histogram>, fill),
                                    weight, digit, filters.Rows({0, 1})});
    }
  }
  for (const Filter& filter : device.GetRecords<Filter>(filters))
    outcome.cuts.push_back(filter.cut);

  const View draws = device.PutRecords<Draw>(
      {{0, {}, 0}, {5, {1, 2}, 1}, {0.9F, {3, 4}, 2, 0, 0}});
  const View tokens = device.Blank(draws.rows, 1, DType::kI32);
  device->Run(ops::PickTokens{
      gather(draws.rows, kWordsIn<Candidate>,
             [&](const LogitShard& shard, View own) {
               device->Run(ops::FindCandidates{shard, draws, filters, own});
             }),
      draws,
      tokens,
      device.Blank(draws.rows, 1, DType::kI32),
      {},
      {}});
  outcome.tokens = device.GetRecords<int32_t>(tokens);
  return outcome;
}

Device Gpu() { return Device(cuda::MakeBackend({}).value()); }

TEST(VocabularyTest, AnySplitAgreesWithTheReference) {
  // Many logits are tied, and the best of them all fall to one thread.
  Table row = Random(7).Uniform(1, kVocabulary, 12);
  for (double& logit : row.values) logit = std::round(logit * 64) / 64;
  for (int64_t i = 0; i < 8; ++i) row(0, 69635 + 256 * i) = 13;
  row(0, kVocabulary - 1) = 13;
  row(0, 0) = kNaN;

  const Outcome expected = Sample(Device::Reference(), row, {{0, kVocabulary}});
  const Outcome whole = Sample(Gpu(), row, {{0, kVocabulary}});
  const Outcome split = Sample(
      Gpu(), row, {{70001, kVocabulary}, {5, 5}, {0, 2048}, {2048, 70001}});
  for (const Outcome* actual : {&whole, &split}) {
    EXPECT_EQ(actual->lists, expected.lists);
    EXPECT_EQ(actual->tally.ahead, expected.tally.ahead);
    EXPECT_EQ(actual->cuts, expected.cuts);
    EXPECT_EQ(actual->tokens, expected.tokens);
  }
  // An exponential is off by 4 u, and each side rounds each mass.
  EXPECT_NEAR(whole.tally.mass, expected.tally.mass,
              4 * kUnit * expected.tally.mass + kVocabulary);
  EXPECT_EQ(split.tally.mass, whole.tally.mass);
}

TEST(VocabularyTest, AdjustmentsReachEveryStrip) {
  constexpr int32_t kWidth = 5000;
  const auto adjust = [](Device device) {
    Table logits(2, kWidth, -3);
    std::vector<Bias> biases;
    std::vector<int32_t> marks(kWidth);
    for (int32_t i = 0; i < kWidth; ++i) {
      if (i % 8 == 0 || i % 8 == 7)
        biases.push_back({i, static_cast<float>(i)});
      marks[i] = i % 5;
    }
    const View rows = device.Put(logits),
               seen = device.Blank(1, kWidth, DType::kI32);
    device->Upload(marks.data(), seen);
    device->Run(ops::Adjust{rows,
                            device.PutRecords<Adjustment>(
                                {{0, 1, 0, static_cast<int32_t>(biases.size()),
                                  0, 2, 0.25F, 0.5F}}),
                            device.PutRecords(biases), seen});
    return device.Get(rows);
  };
  EXPECT_TRUE(SameBits(adjust(Gpu()), adjust(Device::Reference())));
}

}  // namespace
}  // namespace anyshard
