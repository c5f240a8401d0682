#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "tests/kernels/products.h"

namespace anyshard {
namespace {

struct Mode {
  quant::WeightFormat format;
  bool narrow;
};

struct Shape {
  int64_t tokens;
  int64_t outputs;
  int64_t inputs;
};

constexpr Shape kShapes[] = {
    {0, 5, 7},     {3, 0, 7},    {3, 5, 0},    {1, 1, 1},    {1, 65, 129},
    {2, 15, 16},   {3, 16, 17},  {4, 17, 15},  {5, 31, 33},  {6, 32, 31},
    {7, 33, 32},   {8, 63, 65},  {11, 64, 63}, {13, 65, 64}, {19, 3, 259},
    {20, 131, 97}, {2, 581, 130}};

// Calls `check` in each combination of weights and activations.
template <typename Check>
void ForEachMode(Check check) {
  for (const quant::WeightFormat format :
       {quant::WeightFormat::kF32, quant::WeightFormat::kF16,
        quant::WeightFormat::kBF16, quant::WeightFormat::kInt8,
        quant::WeightFormat::kInt4}) {
    for (const bool narrow : {false, true}) {
      SCOPED_TRACE(absl::StrCat(Name(format), narrow ? ", narrow" : ", wide"));
      check(Mode{format, narrow});
    }
  }
}

// The reference gets the weights as loaded; quantization is tested by itself.
//
// In any order, a sum of n products rounds each term at most n times, so it is
// off by at most n u sum |x w|. The scales of a block, the bias and the
// reference's own store add fewer than 8 roundings. Moving the activations by
// `moved` adds sum |moved w|. Each atom is then rounded by half a quantum, on
// both sides.
void ExpectNearReference(Device& tested, Mode mode, const Table& x,
                         const Table& moved, const Table& w,
                         const Table& bias) {
  constexpr int64_t kAtom = 64;
  Device twin = Device::Reference();
  const Table loaded = tested.AsLoaded(w, mode.format);
  const Matrix& weights = tested.Load(w, mode.format);
  const Matrix& plain = twin.Load(loaded);

  const double weight_error = mode.narrow && quant::HasScales(mode.format)
                                  ? BackendTest::GetParam().weight_error
                                  : 0;
  Table slack =
      x.Magnitudes(static_cast<double>(x.columns + 8) * kUnit + weight_error);
  for (size_t i = 0; i < slack.values.size(); ++i)
    slack.values[i] += moved.values[i];
  const Table bounds = Multiply(twin, slack, twin.Load(loaded.Magnitudes()),
                                w.rows, twin.Put(bias.Magnitudes(2 * kUnit)));

  EXPECT_TRUE(Within(Multiply(tested, x, weights, w.rows, tested.Put(bias)),
                     Multiply(twin, x, plain, w.rows, twin.Put(bias)), bounds));
  EXPECT_TRUE(Within(Partial(tested, x, weights, w.rows, kAtom, DType::kF32),
                     Multiply(twin, x, plain, w.rows), bounds));
  const auto atoms = static_cast<double>(CeilDiv(x.columns, kAtom));
  EXPECT_TRUE(Within(Partial(tested, x, weights, w.rows, kAtom),
                     Partial(twin, x, plain, w.rows, kAtom),
                     bounds.Magnitudes(1, atoms * kSumQuantum)));
}

using MatMulTest = BackendTest;
INSTANTIATE_FOR_TARGETS(MatMulTest);

TEST_P(MatMulTest, AgreesWithTheReference) {
  Random random(1);
  ForEachMode([&](Mode mode) {
    Device tested = Tested(1, mode.narrow);
    for (const auto [tokens, outputs, inputs] : kShapes) {
      SCOPED_TRACE(absl::StrCat(inputs, " inputs"));
      const Table w = random.Uniform(outputs, inputs);
      const Table bias = random.Uniform(1, outputs);
      const Table x = random.Uniform(tokens, inputs, 3);
      const Table moved = mode.narrow
                              ? GetParam().narrowing_error(x, mode.format)
                              : Table(tokens, inputs);
      ExpectNearReference(tested, mode, x, moved, w, bias);
      if (!mode.narrow) continue;
      ExpectNearReference(tested, mode, AlreadyNarrow(random, tokens, inputs),
                          Table(tokens, inputs), w, bias);
    }
  });
}

// Sixteen-bit intermediate sums are fullest when every code is extreme.
TEST_P(MatMulTest, ExtremeCodesDoNotSaturate) {
  Table w(4, 64, 1), x(2, 64, 127);
  for (int64_t k = 0; k < 64; ++k) {
    w(1, k) = -1;
    w(2, k) = k % quant::kQuantBlock == 0 ? 1 : -1;
    w(3, k) = -w(2, k);
    x(1, k) = -127;
  }
  ForEachMode([&](Mode mode) {
    Device tested = Tested(1, mode.narrow);
    ExpectNearReference(tested, mode, x, Table(2, 64), w, Table(1, 4));
  });
}

TEST_P(MatMulTest, BitsDependOnNeitherKernelsNorThreadsNorOtherTokens) {
  constexpr int64_t kOutputs = 200, kInputs = 131;
  Random random(2);
  const Table w = random.Uniform(kOutputs, kInputs);
  const Table x = random.Uniform(20, kInputs);
  ForEachMode([&](Mode mode) {
    Device baseline = Baseline(mode.narrow);
    const Matrix& plain = baseline.Load(w, mode.format);
    const Table product = Multiply(baseline, x, plain, kOutputs);
    const Table partial = Partial(baseline, x, plain, kOutputs, 32);
    for (const int threads : {1, 3, 9}) {
      Device tested = Tested(threads, mode.narrow);
      const Matrix& weights = tested.Load(w, mode.format);
      for (int64_t count = 1; count <= x.rows; ++count) {
        const Range tokens = Range{0, count}.Shifted(random.Below(21 - count));
        EXPECT_TRUE(
            SameBits(Multiply(tested, x.Rows(tokens), weights, kOutputs),
                     product.Rows(tokens)));
        EXPECT_TRUE(
            SameBits(Partial(tested, x.Rows(tokens), weights, kOutputs, 32),
                     partial.Rows(tokens)));
      }
    }
  });
}

TEST_P(MatMulTest, OutputsCanBeCutAnywhere) {
  Random random(3);
  const Table w = random.Uniform(150, 45);
  const Table x = random.Uniform(5, 45);
  ForEachMode([&](Mode mode) {
    Device tested = Tested(1, mode.narrow);
    const Table whole =
        Multiply(tested, x, tested.Load(w, mode.format), w.rows);
    for (const Range part : {Range{0, 1}, Range{1, 70}, Range{70, 150}}) {
      const Matrix& weights = tested.Load(w.Rows(part), mode.format);
      EXPECT_TRUE(SameBits(Multiply(tested, x, weights, part.size()),
                           whole.Columns(part)));
    }
  });
}

TEST_P(MatMulTest, PartialSumsAreTheSameOverAnySplitInAnyOrder) {
  constexpr int64_t kOutputs = 21, kInputs = 301;
  Random random(4);
  const Table w = random.Uniform(kOutputs, kInputs);
  // Sums of tiny, ordinary and large size; the last stay below kSumLimit.
  Table x = random.Uniform(3, kInputs);
  for (int64_t k = 0; k < kInputs; ++k) {
    x(0, k) *= 0x1p-26;
    x(2, k) *= k < 100 ? 0x1p18 : 0x1p-12;
  }
  ForEachMode([&](Mode mode) {
    Device tested = Tested(1, mode.narrow);
    for (const int64_t atom :
         {3 * quant::InputGranule(mode.format), int64_t{32}}) {
      const Table whole =
          Partial(tested, x, tested.Load(w, mode.format), kOutputs, atom);
      for (const double sum : whole.values)
        ASSERT_EQ(std::fmod(sum, kSumQuantum), 0);
      for (const int ranks : {2, 3, 7}) {
        std::vector<int64_t> cuts = {0, kInputs};
        for (int i = 1; i < ranks; ++i)
          cuts.push_back(random.Below(CeilDiv(kInputs, atom)) * atom);
        std::sort(cuts.begin(), cuts.end());
        Table total(x.rows, kOutputs);
        for (const int rank : random.Permutation(ranks)) {
          const Range held = {cuts[rank], cuts[rank + 1]};
          const Table part = Partial(tested, x.Columns(held),
                                     tested.Load(w.Columns(held), mode.format),
                                     kOutputs, atom);
          for (size_t i = 0; i < part.values.size(); ++i)
            total.values[i] += part.values[i];
        }
        EXPECT_TRUE(SameBits(total, whole)) << ranks << " ranks, atom " << atom;
      }
    }
  });
}

TEST_P(MatMulTest, PartialSumsRoundTiesToEvenAndStartFromPositiveZero) {
  Device tested = Tested();
  Table w(5, 1);
  w.values = {0.5, 1.5, 2.5, -0.25, -1.5};
  EXPECT_TRUE(SameBits(
      Partial(tested, Table(1, 1, kSumQuantum), tested.Load(w), 5, 1),
      Table::Row({0, 2 * kSumQuantum, 2 * kSumQuantum, 0, -2 * kSumQuantum})));
}

// Expects `spoiled` to equal `clean`, but for no finite value in the box.
void ExpectSpoiledOnly(Table spoiled, const Table& clean, Range tokens,
                       Range outputs) {
  for (int64_t t = tokens.begin; t < tokens.end; ++t) {
    for (int64_t i = outputs.begin; i < outputs.end; ++i) {
      ASSERT_FALSE(std::isfinite(spoiled(t, i))) << t << ", " << i;
      spoiled(t, i) = clean(t, i);
    }
  }
  EXPECT_TRUE(SameBits(spoiled, clean));
}

TEST_P(MatMulTest, InfinityAndNanReachTheirOwnResultsOnly) {
  Random random(5);
  const Table w = random.Uniform(19, 45);
  const Table x = random.Uniform(5, 45);
  ForEachMode([&](Mode mode) {
    Device tested = Tested(1, mode.narrow);
    const auto both = [&](const Table& inputs, const Table& values) {
      const Matrix& weights = tested.Load(values, mode.format);
      return std::pair(Multiply(tested, inputs, weights, w.rows),
                       Partial(tested, inputs, weights, w.rows, 32));
    };
    const auto clean = both(x, w);
    for (const double poison : {kInf, -kInf, kNaN}) {
      for (const int64_t k : {0, 44}) {
        Table bad_x = x, bad_w = w;
        bad_x(2, k) = bad_w(7, k) = poison;
        const auto token = both(bad_x, w);
        ExpectSpoiledOnly(token.first, clean.first, {2, 3}, {0, w.rows});
        ExpectSpoiledOnly(token.second, clean.second, {2, 3}, {0, w.rows});
        const auto output = both(x, bad_w);
        ExpectSpoiledOnly(output.first, clean.first, {0, x.rows}, {7, 8});
        ExpectSpoiledOnly(output.second, clean.second, {0, x.rows}, {7, 8});
      }
    }
  });
}

TEST_P(MatMulTest, DenormalsCountAsZeroWhereTheyAreFlushed) {
  if (!GetParam().flushes_denormals)
    GTEST_SKIP() << "this back end keeps denormals";
  Random random(6);
  // Outputs: ordinary, F16 denormal and F32 denormal weights. Tokens: ordinary,
  // denormal, with products around the smallest normal, and zero.
  Table w = random.Uniform(192, 70), x = random.Uniform(4, 70);
  for (int64_t k = 0; k < 70; ++k) {
    for (int64_t i = 0; i < w.rows; ++i)
      w(i, k) *= i % 3 == 0 ? 1 : i % 3 == 1 ? 0x1p-15 : 0x1p-130;
    x(1, k) *= 0x1p-130;
    x(2, k) *= 0x1p-124;
    x(3, k) = 0;
  }
  ForEachMode([&](Mode mode) {
    Device tested = Tested(3, mode.narrow);
    Device baseline = Baseline(mode.narrow);
    const Table out = Multiply(tested, x, tested.Load(w, mode.format), w.rows);
    EXPECT_TRUE(SameBits(
        out, Multiply(baseline, x, baseline.Load(w, mode.format), w.rows)));
    EXPECT_TRUE(SameBits(out.Rows({1, 2}).Magnitudes(), Table(1, w.rows)));
    EXPECT_NE(out(0, 1), 0) << "an F16 denormal is an ordinary F32";
  });
}

}  // namespace
}  // namespace anyshard
