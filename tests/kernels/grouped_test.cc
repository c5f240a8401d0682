// GroupedMatMul, whose products must be those of the plain matmuls.

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "tests/kernels/products.h"

namespace anyshard {
namespace {

constexpr int64_t kAtom = 32;

struct Member {
  int64_t rows;  // Negative: no matrix.
  int64_t columns;
  quant::WeightFormat format;
  bool picks = false;
};

struct Usage {
  const char* name;
  std::vector<Member> members;
  int64_t choices;
  int64_t x_step;
  int64_t out_step;
};

std::vector<Usage> Usages() {
  using enum quant::WeightFormat;
  return {{"experts' inputs",
           {{70, 45, kBF16},
            {6, 45, kBF16},
            {-1},
            {64, 45, kInt4},
            {0, 45, kF32},
            {9, 45, kCoded4, true},
            {9, 45, kCoded4, true}},
           3,
           0,
           71},
          {"experts' outputs",
           {{67, 96, kBF16},
            {67, 32, kCoded4},
            {67, 0, kF16},
            {-1},
            {67, 70, kFp8},
            {5, 33, kInt8},
            {67, 64, kCoded8, true}},
           4,
           96,
           0},
          {"inputs of many panels",
           {{581, 128, kCoded4}, {300, 128, kFp8}, {200, 128, kCoded8}},
           2,
           0,
           581},
          {"outputs of many panels",
           {{389, 64, kInt4}, {389, 32, kBF16}, {130, 64, kFp8}},
           2,
           64,
           0},
          {"4-bit floats",
           {{130, 96, kMxFp4},
            {130, 80, kNvFp4},
            {67, 96, kInt4},
            {9, 48, kNvFp4, true}},
           3,
           0,
           0},
          {"heads", {{18, 7, kF32}, {18, 7, kF32}, {18, 7, kF32}}, 3, 7, 18},
          {"adapters' first factors",
           {{16, 131, kBF16},
            {1, 131, kBF16},
            {-1},
            {8, 131, kF32},
            {33, 131, kBF16}},
           1,
           0,
           0},
          {"adapters' second factors",
           {{130, 16, kBF16}, {130, 1, kBF16}, {130, 9, kF32}},
           2,
           16,
           130}};
}

// The same on each device.
class Problem {
 public:
  Problem(Device& device, const Usage& usage, int64_t tokens)
      : device_(device), usage_(usage), choices_(tokens, usage.choices) {
    Random random(usage.choices);
    int64_t rows = 0, columns = 0;
    for (const Member& member : usage.members) {
      matrices_.push_back(member.rows < 0 ? nullptr : &Load(random, member));
      rows = std::max(rows, member.rows);
      columns = std::max(columns, member.columns);
    }
    x_ = random.Uniform(tokens, (usage.choices - 1) * usage.x_step + columns);
    before_ =
        random.Uniform(tokens, (usage.choices - 1) * usage.out_step + rows);
    for (double& value : before_.values) value = std::round(value * 64) / 64;
    for (double& choice : choices_.values)
      choice = static_cast<double>(random.Below(std::ssize(matrices_) + 1) - 1);
  }

  Table Grouped(DType dtype, Range tokens) {
    const View out = device_.Put(before_.Rows(tokens), dtype);
    device_->Run(ops::GroupedMatMul{
        .x = device_.Put(x_.Rows(tokens)),
        .x_step = usage_.x_step,
        .weights = &device_.Set(matrices_, usage_.choices),
        .choices = device_.PutDense(choices_.Rows(tokens), DType::kI32),
        .atom = kAtom,
        .out = out,
        .out_step = usage_.out_step});
    return device_.Get(out);
  }

  Table Apart(DType dtype) {
    Table out = before_;
    for (int64_t j = 0; j < usage_.choices; ++j) {
      for (int64_t m = 0; m < std::ssize(matrices_); ++m) {
        if (matrices_[m] == nullptr) continue;
        const Member& member = usage_.members[m];
        const Table product = Partial(
            device_,
            x_.Columns(Range{0, member.columns}.Shifted(j * usage_.x_step)),
            *matrices_[m], member.rows, kAtom, dtype);
        for (int64_t t = 0; t < out.rows; ++t) {
          for (int64_t i = 0;
               choices_(t, j) == static_cast<double>(m) && i < member.rows;
               ++i) {
            double& sum = out(t, j * usage_.out_step + i);
            sum = dtype == DType::kF64
                      ? sum + product(t, i)
                      : static_cast<float>(sum + product(t, i));
          }
        }
      }
    }
    return out;
  }

 private:
  const Matrix& Load(Random& random, const Member& member) {
    if (!quant::IsCoded(member.format)) {
      // Values that every format keeps: the first of a block is its peak.
      Table w(member.rows, member.columns);
      const double peak =
          member.format == quant::WeightFormat::kInt8 ? -127 : -8;
      for (int64_t i = 0; i < std::ssize(w.values); ++i)
        w.values[i] = (i % w.columns % quant::kQuantBlock == 0
                           ? peak
                           : static_cast<double>(random.Below(15) - 7)) /
                      128;
      return device_.Load(w, member.format);
    }
    const bool zeros = member.format != quant::WeightFormat::kFp8 &&
                       !quant::IsFp4(member.format);
    const CodedTable w(
        random, member.rows, member.columns, member.format,
        {quant::InputGranule(member.format), DType::kF16, zeros});
    if (!member.picks) return device_.Load(w);
    return device_.Load(
        w, device_
               ->LoadTransform({.columns = member.columns,
                                .picks = random.Permutation(member.columns)})
               .value());
  }

  Device& device_;
  const Usage& usage_;
  std::vector<const Matrix*> matrices_;
  Table x_, before_, choices_;
};

template <typename Check>
void ForEachUsage(Check check) {
  for (const Usage& usage : Usages()) {
    for (const DType dtype : {DType::kF32, DType::kF64}) {
      SCOPED_TRACE(absl::StrFormat("%s, %s", usage.name, Name(dtype)));
      check(usage, dtype);
    }
  }
}

using GroupedTest = BackendTest;
INSTANTIATE_FOR_TARGETS(GroupedTest);

// Inputs and weights are at most 1, and at most 400 meet in one result. Each
// term is rounded at most 140 times, which is far below the size of one.
TEST_P(GroupedTest, AgreesWithTheReference) {
  ForEachUsage([&](const Usage& usage, DType dtype) {
    Device tested = Tested(1, false), twin = Device::Reference();
    const Table expected = Problem(twin, usage, 9).Grouped(dtype, {0, 9});
    EXPECT_TRUE(
        Within(Problem(tested, usage, 9).Grouped(dtype, {0, 9}), expected,
               Table(expected.rows, expected.columns, 400 * 140 * kUnit)));
  });
}

TEST_P(GroupedTest, HasTheBitsOfSeparateProductsInAnyBatch) {
  constexpr int64_t kTokens = 21;
  ForEachUsage([&](const Usage& usage, DType dtype) {
    for (const bool narrow : {false, true}) {
      Device baseline = Baseline(narrow), tested = Tested(3, narrow);
      const Table expected = Problem(baseline, usage, kTokens).Apart(dtype);
      Problem problem(tested, usage, kTokens);
      for (const Range tokens : {Range{0, 0}, {0, 1}, {1, 9}, {0, kTokens}})
        EXPECT_TRUE(
            SameBits(problem.Grouped(dtype, tokens), expected.Rows(tokens)));
    }
  });
}

// More products than a back end is likely to take at once, of one small matrix
// that has two places in the set.
TEST_P(GroupedTest, TakesManyTokensAndLeavesThoseWithoutAChoice) {
  constexpr int64_t kTokens = 2300, kChoices = 8;
  Device tested = Tested(3);
  const Matrix* twice = &tested.Load(Table(1, 1, 2));
  Table x(kTokens, kChoices), choices(kTokens, kChoices),
      expected(kTokens, 1, -0.0);
  for (int64_t t = 0; t < kTokens; ++t) {
    for (int64_t j = 0; j < kChoices; ++j) {
      x(t, j) = static_cast<double>(t + j);
      choices(t, j) = t % 100 == 0 ? -1 : static_cast<double>(j % 2);
      if (choices(t, j) >= 0) expected(t, 0) += 2 * x(t, j);
    }
  }
  for (const DType dtype : {DType::kF32, DType::kF64}) {
    const View out = tested.Put(Table(kTokens, 1, -0.0), dtype);
    tested->Run(
        ops::GroupedMatMul{.x = tested.Put(x),
                           .x_step = 1,
                           .weights = &tested.Set({twice, twice}, kChoices),
                           .choices = tested.PutDense(choices, DType::kI32),
                           .atom = kAtom,
                           .out = out});
    EXPECT_TRUE(SameBits(tested.Get(out), expected));
  }
}

}  // namespace
}  // namespace anyshard
