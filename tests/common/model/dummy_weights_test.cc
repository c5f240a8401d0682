#include "common/model/dummy_weights.h"

#include <algorithm>
#include <numeric>

#include "common/base/random.h"
#include "tests/common/model/small_model.h"
#include "tests/support/status_matchers.h"

namespace anyshard::model {
namespace {

using ::testing::Each;
using ::testing::FloatNear;

constexpr char kUp[] = "model.layers.1.mlp.up_proj.weight";
constexpr Range kRows = {0, 37}, kColumns = {0, 48};

// Each call has a source of its own, as each rank does.
template <typename T = float>
std::vector<T> Read(const char* name, Range rows, Range columns,
                    DType dtype = DType::kF32) {
  std::vector<T> out(rows.size() * columns.size());
  EXPECT_OK(MakeDummyWeights(SmallModel(R"("mlp_bias": true)").value())
                ->Read(name, rows, columns, dtype, out.data()));
  return out;
}

TEST(DummyWeightsTest, AnySliceEqualsThatPartOfTheWhole) {
  const std::vector<float> whole = Read(kUp, kRows, kColumns);
  uint64_t draws = 0;
  const auto within = [&](Range all) {
    const auto a = static_cast<int64_t>(Mix64(++draws) % (all.end + 1));
    const auto b = static_cast<int64_t>(Mix64(++draws) % (all.end + 1));
    return Range{std::min(a, b), std::max(a, b)};
  };
  for (int round = 0; round < 50; ++round) {
    const Range rows = within(kRows), columns = within(kColumns);
    std::vector<float> expected;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const float* first = &whole[row * kColumns.end];
      expected.insert(expected.end(), first + columns.begin,
                      first + columns.end);
    }
    ASSERT_EQ(Read(kUp, rows, columns), expected);
  }
}

TEST(DummyWeightsTest, NarrowTypesAreTheSameValuesRounded) {
  const std::vector<float> wide = Read(kUp, kRows, kColumns);
  const auto f16 = Read<uint16_t>(kUp, kRows, kColumns, DType::kF16);
  const auto bf16 = Read<uint16_t>(kUp, kRows, kColumns, DType::kBF16);
  for (size_t i = 0; i < wide.size(); ++i) {
    ASSERT_EQ(f16[i], FloatToF16(wide[i]));
    ASSERT_EQ(bf16[i], FloatToBf16(wide[i]));
  }
}

TEST(DummyWeightsTest, TensorsAndRowsDiffer) {
  EXPECT_NE(Read(kUp, kRows, kColumns),
            Read("model.layers.2.mlp.up_proj.weight", kRows, kColumns));
  EXPECT_NE(Read(kUp, {0, 1}, kColumns), Read(kUp, {1, 2}, kColumns));
}

TEST(DummyWeightsTest, KeepActivationsNearUnitSize) {
  const std::vector<float> up = Read(kUp, kRows, kColumns);
  // The mean square of 1776 uniform values has a relative deviation of 2%.
  EXPECT_NEAR(
      std::inner_product(up.begin(), up.end(), up.begin(), 0.0) / kRows.end, 1,
      0.1);
  EXPECT_THAT(Read("model.norm.weight", kColumns, {0, 1}),
              Each(FloatNear(1, 0.11F)));
  EXPECT_THAT(Read("model.layers.0.mlp.up_proj.bias", kRows, {0, 1}),
              Each(FloatNear(0, 0.11F)));
}

TEST(DummyWeightsTest, AnEmbeddingHasUnitValuesUnlessItIsTheHeadToo) {
  const auto mean_square = [](const char* config) {
    std::vector<float> rows(kRows.size() * kColumns.size());
    EXPECT_OK(MakeDummyWeights(SmallModel(config).value())
                  ->Read("model.embed_tokens.weight", kRows, kColumns,
                         DType::kF32, rows.data()));
    return std::inner_product(rows.begin(), rows.end(), rows.begin(), 0.0) /
           static_cast<double>(rows.size());
  };
  EXPECT_NEAR(mean_square(R"("tie_word_embeddings": false)"), 1, 0.1);
  EXPECT_NEAR(mean_square(R"("tie_word_embeddings": true)") * kColumns.end, 1,
              0.1);
}

TEST(DummyWeightsTest, RefusesAnUnknownTensor) {
  EXPECT_THAT(MakeDummyWeights(SmallModel().value())
                  ->Read("other", {}, {}, DType::kF32, nullptr),
              FailsWith("no tensor other"));
}

}  // namespace
}  // namespace anyshard::model
