// RopeAndCache and Attention. The order of a cache is a back end's own, so what
// the first stores is seen through the second.

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "tests/kernels/attention_problem.h"

namespace anyshard {
namespace {

constexpr DType kCacheTypes[] = {DType::kF32, DType::kF16, DType::kE4M3};

// With all that a model can ask of attention.
Geometry Unusual(Geometry geometry, int64_t value_dim, float scale = 0.4F) {
  geometry.value_dim = value_dim;
  geometry.scale = scale;
  geometry.has_sinks = geometry.value_norm = true;
  return geometry;
}

using AttentionTest = BackendTest;
INSTANTIATE_FOR_TARGETS(AttentionTest);

// Inputs and norm weights are at most 1, so a query or key has a length of at
// most sqrt(d). The norm moves it by (d / 2 + 5) u of that and the rotation by
// 3 u; the reference's store makes e = (d / 2 + 9) u. With the d roundings of
// the dot product, a score scaled by c is off by s = c d (2 e + d u), and
// taking off the peak and scaling adds 8 u c d. A softmax weight then changes
// by a factor of at most 1 + 2 s, and so does a mean of values that are at
// most 1. The two sums over n positions add 2 n u; exponentials and merges, 32
// u. The v values of a head that has a norm are at most sqrt(v), and off by (v
// / 2 + 9) u of that.
//
// Keys that differ in a last bit could round to different cached values, which
// would swamp all this, so a narrow cache is given exact keys.
TEST_P(AttentionTest, AgreesWithTheReference) {
  const Geometry geometries[] = {
      {2, 1, 1, 0, {1}},
      {16, 7, 7, 0, {15, 16, 17}},
      {18, 6, 3, 5, {33, 2}},
      {30, 4, 2, 16, {50}},
      {64, 9, 3, 0, {20, 3}},
      {66, 2, 1, 1, {19}},
      {128, 4, 2, 0, {40}},
      {model::kMaxHeadDim, 1, 1, 0, {18}},
      {8, 2, 2, 0, {257, 256}},
      {6, 1, 1, 0, {530}},
      {10, 3, 3, 17, {280, 5}},
      {4, 2, 2, 257, {520}},
      {48, 4, 2, 0, {9}, 12},
      {70, 2, 1, 0, {9}, 32, true},
      Unusual({18, 6, 3, 5, {33, 2}}, 7),
      Unusual({4, 3, 3, 0, {270}}, 70),
      Unusual({192, 2, 1, 0, {18}}, 128),
      Unusual({512, 8, 8, 0, {5}}, 512, 1),
      Unusual({2, 1, 1, 0, {17}}, model::kMaxHeadDim)};
  for (const Geometry& geometry : geometries) {
    for (const DType cache : kCacheTypes) {
      SCOPED_TRACE(absl::StrFormat("dim %d, %s", geometry.dim, Name(cache)));
      const Problem problem(geometry, cache, cache != DType::kF32);
      Device tested = Tested(), twin = Device::Reference();
      const Range held = {problem.heads / 4, problem.heads};
      const Result actual = Attend(tested, problem, held, 20);
      const Result expected = Attend(twin, problem, held, 1000);

      const auto d = static_cast<double>(problem.dim);
      const double n =
          *std::max_element(problem.lengths.begin(), problem.lengths.end());
      const double e = (d / 2 + 9) * kUnit;
      const double s = problem.scale * d * (2 * e + (d + 8) * kUnit);
      const auto v = static_cast<double>(problem.value_dim);
      double error = 2 * s + (2 * n + 32) * kUnit;
      if (problem.value_norm)
        error = std::sqrt(v) * (error + (v / 2 + 9) * kUnit);
      EXPECT_TRUE(Within(actual.queries, expected.queries,
                         expected.queries.Magnitudes(0, e * std::sqrt(d))));
      EXPECT_TRUE(
          Within(actual.out, expected.out, expected.out.Magnitudes(0, error)));
    }
  }
}

TEST_P(AttentionTest, BitsDependOnNeitherKernelsNorThreadsNorChunks) {
  for (const Geometry& geometry :
       {Geometry{34, 2, 2, 0, {270, 7}}, Geometry{6, 1, 1, 0, {520}},
        Geometry{18, 3, 3, 21, {290, 40}}, Geometry{80, 2, 1, 3, {35}},
        Unusual({6, 2, 2, 30, {275}}, 19)}) {
    for (const DType cache : kCacheTypes) {
      SCOPED_TRACE(absl::StrFormat("dim %d, %s", geometry.dim, Name(cache)));
      const Problem problem(geometry, cache, false);
      Device baseline = Baseline();
      const Table expected = AttendAll(baseline, problem);
      for (const int32_t chunk : {1, 5, 16, 255}) {
        Device tested = Tested(chunk > 5 ? 3 : 1);
        EXPECT_TRUE(SameBits(AttendAll(tested, problem, chunk), expected))
            << chunk;
      }
    }
  }
}

TEST_P(AttentionTest, HeadsCanBeCutAnywhere) {
  for (const DType cache : kCacheTypes) {
    const Problem problem(Unusual({10, 6, 3, 0, {19, 2}}, 13), cache, false);
    Device tested = Tested();
    const Table whole = AttendAll(tested, problem);
    for (int64_t begin = 0; begin <= problem.heads; ++begin) {
      for (int64_t end = begin; end <= problem.heads; ++end) {
        EXPECT_TRUE(SameBits(
            Attend(tested, problem, {begin, end}, 8).out,
            whole.Columns(Range{begin, end}.Scaled(problem.value_dim))))
            << "heads " << begin << " to " << end;
      }
    }
  }
}

TEST_P(AttentionTest, NanReachesOnlyTheTokensThatSeeIt) {
  constexpr int64_t kBad = 250, kWindow = 9;
  for (const DType cache : kCacheTypes) {
    const Problem problem({18, 2, 1, kWindow, {270, 20}}, cache, false);
    Device tested = Tested();
    const Table clean = AttendAll(tested, problem);
    for (Table Problem::*input :
         {&Problem::queries, &Problem::keys, &Problem::values}) {
      Problem spoiled = problem;
      Table expected = clean;
      const int64_t reach = input == &Problem::queries ? 1 : kWindow;
      for (int64_t i = 0; i < problem.dim; ++i) {
        (spoiled.*input)(kBad, problem.dim + i) = kNaN;
        for (int64_t t = kBad; t < kBad + reach; ++t)
          expected(t, problem.dim + i) = kNaN;
      }
      EXPECT_TRUE(SameBits(AttendAll(tested, spoiled), expected));
    }
  }
}

TEST_P(AttentionTest, ScoresFarApartPickOneValue) {
  Problem problem({4, 1, 1, 0, {300}}, DType::kF32, true);
  problem.angles = Table(300, 2, 1).Beside(Table(300, 2));
  problem.queries = Table(300, 4, 1e15);
  problem.keys(3, 0) = 1e3;
  problem.keys(280, 0) = 1e6;
  Device tested = Tested();
  const Table out = AttendAll(tested, problem);
  EXPECT_TRUE(SameBits(out.Rows({279, 280}), problem.values.Rows({3, 4})));
  EXPECT_TRUE(SameBits(out.Rows({299, 300}), problem.values.Rows({280, 281})));
}

// With one token, the result is the cached value.
TEST_P(AttentionTest, AnF16CacheRoundsAndOverflowsButNotAnF32One) {
  Problem problem({10, 1, 1, 0, {1}}, DType::kF32, true);
  problem.values = Table::Row({65504, 65520, -1e9, kInf, -kInf, kNaN, 0x1p-24,
                               0x1p-26, 1 + 0x1p-11, 1 + 0x3p-11});
  Device tested = Tested(), twin = Device::Reference();
  EXPECT_TRUE(SameBits(AttendAll(tested, problem), problem.values));

  problem.cache = DType::kF16;
  const Table expected = Table::Row(
      {65504, kNaN, kNaN, kNaN, kNaN, kNaN, 0x1p-24, 0, 1, 1 + 0x1p-9});
  EXPECT_TRUE(SameBits(AttendAll(tested, problem), expected));
  EXPECT_TRUE(SameBits(AttendAll(twin, problem), expected));

  for (const double key : {1e9, -1e9}) {
    problem.keys(0, 0) = key;
    EXPECT_TRUE(SameBits(AttendAll(tested, problem), Table(1, 10, kNaN)));
  }
}

TEST_P(AttentionTest, AnE4M3CacheScalesRoundsAndSaturates) {
  Problem problem({2, 1, 1, 0, {1}, 0, false, 12}, DType::kE4M3, true);
  problem.scales.value = 2;
  problem.values = Table::Row({896, 930, -1e9, kInf, -kInf, kNaN, 0x1p-8,
                               0x1p-9, 0x3p-9, 0x1Fp-10, 17, 19});
  const Table expected = Table::Row(
      {896, 896, -896, 896, -896, kNaN, 0x1p-8, 0, 0x1p-7, 0x1p-5, 16, 20});
  Device tested = Tested(), twin = Device::Reference();
  EXPECT_TRUE(SameBits(AttendAll(tested, problem), expected));
  EXPECT_TRUE(SameBits(AttendAll(twin, problem), expected));
}

TEST_P(AttentionTest, EveryE4M3CodeComesBack) {
  Problem problem({2, 1, 1, 0, {1}, 0, false, 256}, DType::kE4M3, true);
  problem.scales = {};
  // A sum does not keep the sign of a zero.
  for (int code = 0; code < 256; ++code)
    problem.values(0, code) = E4M3ToFloat(code) + 0.0;
  Device tested = Tested();
  EXPECT_TRUE(SameBits(AttendAll(tested, problem), problem.values));
}

// All scores are zero and all values 1, so n positions have a share of
// n / (n + e^sink).
TEST_P(AttentionTest, ASinkIsCountedOnce) {
  constexpr int32_t kLength = 530;
  Problem problem({2, 4, 4, 0, {kLength}}, DType::kF16, true);
  problem.has_sinks = true;
  problem.sinks = Table::Row({5, -kInf, 1000, -1000});
  problem.queries = Table(kLength, 8);
  problem.values = Table(kLength, 2, 1);
  Table expected(kLength, 8);
  for (int32_t n = 1; n <= kLength; ++n) {
    for (int i = 0; i < 8; ++i)
      expected(n - 1, i) = n / (n + std::exp(problem.sinks(0, i / 2)));
  }
  Device tested = Tested(3);
  // The last step is one token, whose segments are shared out.
  EXPECT_TRUE(Within(AttendAll(tested, problem, kLength - 1), expected,
                     expected.Magnitudes(16 * kUnit)));
}

}  // namespace
}  // namespace anyshard
