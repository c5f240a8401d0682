// Memory, loading and quantization.

#include <algorithm>
#include <cmath>

#include "tests/kernels/device.h"
#include "tests/support/status_matchers.h"

namespace anyshard {
namespace {

constexpr quant::WeightFormat kQuantized[] = {quant::WeightFormat::kInt8,
                                              quant::WeightFormat::kInt4};

// Rounds to the nearest multiple of an F16 scale that takes the value of
// largest magnitude in each block to `peak_code`.
Table RoundToNearest(Table w, double peak_code, double highest) {
  for (int64_t row = 0; row < w.rows; ++row) {
    for (int64_t first = 0; first < w.columns; first += quant::kQuantBlock) {
      double* begin = &w(row, first);
      double* end =
          begin + std::min<int64_t>(quant::kQuantBlock, w.columns - first);
      const double peak = *std::max_element(begin, end, [](double a, double b) {
        return std::fabs(a) < std::fabs(b);
      });
      const double scale =
          F16ToFloat(FloatToF16(static_cast<float>(peak / peak_code)));
      for (double* x = begin; x < end; ++x)
        *x = std::min(std::nearbyint(*x / scale), highest) * scale;
    }
  }
  return w;
}

double SquaredError(const Table& a, const Table& b) {
  double sum = 0;
  for (size_t i = 0; i < a.values.size(); ++i)
    sum += std::pow(a.values[i] - b.values[i], 2);
  return sum;
}

using LoadingTest = BackendTest;
INSTANTIATE_FOR_TARGETS(LoadingTest);

TEST_P(LoadingTest, QuantizationIsNoWorseThanRoundingToNearest) {
  Random random(1);
  Device tested = Tested();
  // Higher powers of a uniform variable have heavier tails.
  for (const int power : {1, 3, 9}) {
    for (const double radius : {0.02, 1.0, 300.0}) {
      SCOPED_TRACE(testing::Message()
                   << "power " << power << ", radius " << radius);
      Table w = random.Uniform(70, 205);
      for (double& x : w.values)
        x = static_cast<float>(radius * std::pow(x, power));
      EXPECT_LE(SquaredError(tested.AsLoaded(w, quant::WeightFormat::kInt8), w),
                SquaredError(RoundToNearest(w, 127, 127), w));
      const double int4 =
          SquaredError(tested.AsLoaded(w, quant::WeightFormat::kInt4), w);
      EXPECT_LE(int4, SquaredError(RoundToNearest(w, 7, 7), w));
      EXPECT_LE(int4, SquaredError(RoundToNearest(w, -8, 7), w));
    }
  }
}

TEST_P(LoadingTest, QuantizationKeepsZeros) {
  Device tested = Tested();
  for (const quant::WeightFormat format : kQuantized)
    EXPECT_TRUE(SameBits(tested.AsLoaded(Table(3, 40), format).Magnitudes(),
                         Table(3, 40)));
}

TEST_P(LoadingTest, QuantizationDependsOnValuesAndNotOnTheirStoredType) {
  Device tested = Tested();
  Table w = Random(2).Uniform(3, 45);
  for (double& x : w.values) x = std::round(x * 128) / 128;
  for (const quant::WeightFormat format : kQuantized) {
    for (const DType stored : {DType::kF16, DType::kBF16}) {
      const View out = tested.Blank(w.rows, w.columns);
      tested->Run(ops::Embed{tested.Load(w, format, stored),
                             {0, 3},
                             tested.PutRecords<int32_t>({0, 1, 2}),
                             {},
                             out});
      EXPECT_TRUE(SameBits(tested.Get(out), tested.AsLoaded(w, format)));
    }
  }
}

// There are enough rows for several threads, and for several strips on a GPU.
TEST_P(LoadingTest, EachRowOfFp4KeepsItsOwnScales) {
  constexpr int64_t kRows = 1100, kColumns = 496;
  Random random(3);
  Device tested = Tested(3), twin = Device::Reference();
  for (const quant::WeightFormat format :
       {quant::WeightFormat::kMxFp4, quant::WeightFormat::kNvFp4}) {
    const CodedTable w(random, kRows, kColumns, format,
                       {quant::InputGranule(format)});
    EXPECT_TRUE(SameBits(tested.ValuesOf(tested.Load(w), kRows, kColumns),
                         twin.ValuesOf(twin.Load(w), kRows, kColumns)));
  }
}

TEST_P(LoadingTest, ReportsAFailedReadFromAnyThread) {
  Device tested = Tested(3);
  for (const int64_t bad_row : {0, 500, 999}) {
    const auto read = [&](Range rows, void* /*out*/) {
      return rows.Contains(bad_row) ? absl::DataLossError("cut short")
                                    : absl::OkStatus();
    };
    EXPECT_THAT(tested->Load({.rows = 1000, .columns = 64, .read = read}),
                FailsWith("cut short"));
  }
}

TEST_P(LoadingTest, AllocateGivesZerosAfterOtherMemoryWasFreed) {
  Device tested = Tested();
  for (int round = 0; round < 3; ++round) {
    ASSERT_OK_AND_ASSIGN(const auto buffer, tested->Allocate(4000));
    const View view = View::Dense(buffer->address(), DType::kF32, 1, 1000);
    EXPECT_TRUE(SameBits(tested.Get(view), Table(1, 1000)));
    tested->Upload(std::vector<float>(1000, 1).data(), view);
  }
}

TEST_P(LoadingTest, ZeroClearsItsViewOnly) {
  Device tested = Tested();
  const View view = tested.Put(Table::Row({1, 2, 3, 4}), DType::kF64);
  tested->Zero(View::Dense(view.Columns({1, 3}).address, DType::kF64, 2, 1));
  EXPECT_TRUE(SameBits(tested.Get(view), Table::Row({1, 0, 0, 4})));
}

}  // namespace
}  // namespace anyshard
