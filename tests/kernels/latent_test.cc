#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "tests/kernels/latent_problem.h"

namespace anyshard {
namespace {

constexpr DType kCacheTypes[] = {DType::kF32, DType::kF16, DType::kE4M3};

class LatentTest : public BackendTest {
 protected:
  Device tested_ = Tested(3);
  Device baseline_ = Baseline();
  Device twin_ = Device::Reference();
  Random random_{1};
};
INSTANTIATE_FOR_TARGETS(LatentTest);

// Inputs are 4 and at most 1 more or less, so the mean is off by 5 n u. The
// epsilon keeps what is left from growing more than twofold, to at most 4.
TEST_P(LatentTest, LayerNormAgreesWithTheReference) {
  for (const int64_t width : {1, 15, 17, 128}) {
    Table x = random_.Uniform(5, width);
    for (double& value : x.values) value = static_cast<float>(value + 4);
    const Table weight = random_.Uniform(1, width),
                bias = random_.Uniform(1, width);
    const auto run = [&](Device& device) {
      const View rows = device.Put(x);
      device->Run(ops::LayerNorm{rows, device.Put(weight), device.Put(bias),
                                 0.25F, rows});
      return device.Get(rows);
    };
    EXPECT_TRUE(
        Within(run(tested_), run(twin_),
               Table(5, width, static_cast<double>(22 * width + 40) * kUnit)));
    EXPECT_TRUE(SameBits(run(tested_), run(baseline_)));
  }
}

// Two products below 1 and their sum are rounded, and the reference's store.
TEST_P(LatentTest, RotateAgreesWithTheReference) {
  for (const auto& [dim, turned] :
       {std::pair<int64_t, int64_t>(2, 2), {64, 64}, {128, 64}, {41, 38}}) {
    for (const bool interleaved : {false, true}) {
      const Table x = random_.Uniform(4, 3 * dim),
                  angles = random_.Uniform(4, turned);
      const auto run = [&, size = dim](Device& device) {
        const View rows = device.Put(x);
        device->Run(ops::Rotate{rows, size, device.Put(angles), interleaved});
        return device.Get(rows);
      };
      EXPECT_TRUE(Within(run(tested_), run(twin_),
                         Table(x.rows, x.columns, 6 * kUnit)));
      EXPECT_TRUE(SameBits(run(tested_), run(baseline_)));
    }
  }
}

TEST_P(LatentTest, AQuarterTurnShowsWhichChannelsArePaired) {
  for (Device* device : {&tested_, &twin_}) {
    for (const bool interleaved : {false, true}) {
      const View x = device->Put(Table::Row({1, 2, 3, 4, 5}));
      (*device)->Run(ops::Rotate{x, 5, device->Put(Table::Row({0, 0, 1, 1})),
                                 interleaved});
      EXPECT_TRUE(SameBits(device->Get(x),
                           interleaved ? Table::Row({-2, 1, -4, 3, 5})
                                       : Table::Row({-3, -4, 1, 2, 5})));
      const View y = device->Put(Table::Row({1, 2, 3, 4, 5}));
      (*device)->Run(ops::Rotate{y, 5, device->Put(Table::Row({0, 1})),
                                 interleaved, /*first=*/3});
      EXPECT_TRUE(SameBits(device->Get(y), Table::Row({1, 2, 3, -5, 4})));
    }
  }
}

// Inputs are at most 1, and both sides cache the same values. Each of d terms
// of a score is rounded at most d times, and taking off the peak and scaling
// adds 8 more, so a scaled score is off by s. A softmax weight then changes by
// a factor of at most 1 + 2 s, and so does a mean of values that are at most 1.
// The two sums over n positions add 2 n u; exponentials and merges, 32 u.
TEST_P(LatentTest, AgreesWithTheReference) {
  const LatentGeometry geometries[] = {{1, 1, 2, {1}},
                                       {5, 33, 6, {15, 16, 17}},
                                       {2, 512, 64, {9}},
                                       {70, 9, 2, {8, 3}},
                                       {1, 6, 2, {260, 2}},
                                       {3, 16, 8, {40, 3}, 7},
                                       {1, 4, 2, {12}, 1, 67, 18},
                                       {1, 2, 2, {266}, 259, 1, 2}};
  for (const LatentGeometry& geometry : geometries) {
    for (const DType cache : kCacheTypes) {
      SCOPED_TRACE(absl::StrFormat("rank %d, %s", geometry.rank, Name(cache)));
      const LatentProblem problem(geometry, cache);
      const LatentResult actual =
          AttendLatent(tested_, problem, {0, problem.heads}, 20);
      const LatentResult expected =
          AttendLatent(twin_, problem, {0, problem.heads}, 1000);
      const auto d = static_cast<double>(problem.rank + problem.rope);
      const double n =
          *std::max_element(problem.lengths.begin(), problem.lengths.end());
      const double s = problem.scale * d * (d + 8) * kUnit;
      EXPECT_TRUE(SameBits(actual.selected, expected.selected));
      EXPECT_TRUE(Within(actual.out, expected.out,
                         Table(actual.out.rows, actual.out.columns,
                               2 * s + (2 * n + 32) * kUnit)));
    }
  }
}

TEST_P(LatentTest, BitsDependOnNeitherKernelsNorThreadsNorChunksNorHeads) {
  for (const LatentGeometry& geometry : {LatentGeometry{35, 70, 4, {9, 2}},
                                         {2, 5, 2, {262}},
                                         {3, 18, 2, {37, 4}, 6, 19, 3}}) {
    for (const DType cache : kCacheTypes) {
      LatentProblem problem(geometry, cache);
      problem.index_weights =
          random_.Uniform(problem.entries.rows, problem.index_heads);
      const LatentResult whole =
          AttendLatent(baseline_, problem, {0, problem.heads}, 1000);
      for (const auto& [held, chunk] : {std::pair(Range{0, problem.heads}, 1),
                                        {{1, 2}, 5},
                                        {{1, 1}, 255}}) {
        const LatentResult part = AttendLatent(tested_, problem, held, chunk);
        EXPECT_TRUE(SameBits(part.selected, whole.selected));
        EXPECT_TRUE(
            SameBits(part.out, whole.out.Columns(held.Scaled(problem.rank))));
      }
    }
  }
}

TEST_P(LatentTest, PoolsAreSelectedAsTheReferenceDoes) {
  for (const int64_t pool : {2, 4, 16}) {
    for (const DType cache : kCacheTypes) {
      const LatentProblem problem(
          {2, 8, 0, {71, 3, 50}, 3 * pool - 1, 3, 16, pool}, cache);
      const LatentResult expected = AttendLatent(twin_, problem, {0, 2}, 100);
      const LatentResult actual = AttendLatent(tested_, problem, {0, 2}, 7);
      EXPECT_TRUE(SameBits(actual.selected, expected.selected)) << pool;
      EXPECT_TRUE(SameBits(actual.out,
                           AttendLatent(baseline_, problem, {0, 2}, 100).out));
    }
  }
}

// An average of values below 1, whose weights are each within about 12 u.
TEST_P(LatentTest, PoolKeysAgreesWithTheReferenceInAnyChunks) {
  enum Kind { kMean, kGated, kOverlapping };
  for (const auto& [pool, dim] :
       {std::pair<int64_t, int64_t>(2, 2), {4, 74}, {16, 128}, {32, 6}}) {
    const Table keys = random_.Uniform(93, dim),
                gates = random_.Uniform(93, dim, 3);
    const Table bias = random_.Uniform(pool, dim);
    for (const Kind kind : {kMean, kGated, kOverlapping}) {
      const auto run = [&](Device& device, int32_t chunk) {
        const Steps steps(device, {75, 1, 17}, chunk);
        const View pooled = steps.Put(keys), logits = steps.Put(gates);
        const View state =
            device.Blank(steps.state_slots(), model::kPoolState * keys.columns);
        const View biases = kind == kMean ? View() : device.Put(bias);
        for (const auto& [rows, chunks] : steps)
          device->Run(ops::PoolKeys{
              pooled.Rows(rows), kind == kMean ? View() : logits.Rows(rows),
              biases, chunks, state, bias.rows, kind == kOverlapping});
        return steps.Get(pooled).Columns(
            {kind == kOverlapping ? keys.columns / 2 : 0, keys.columns});
      };
      const Table whole = run(baseline_, 75);
      EXPECT_TRUE(
          Within(whole, run(twin_, 5), Table(93, whole.columns, 64 * kUnit)));
      for (const int32_t chunk : {1, 3})
        EXPECT_TRUE(SameBits(run(tested_, chunk), whole));
    }
  }
}

TEST_P(LatentTest, SelectingEveryPositionChangesNoBit) {
  LatentProblem problem({2, 5, 2, {262}}, DType::kF16);
  const Table dense = AttendLatent(tested_, problem, {0, 2}, 100).out;
  problem.top_k = 270;
  EXPECT_TRUE(SameBits(AttendLatent(tested_, problem, {0, 2}, 100).out, dense));
}

// One token at the end of a context that is too long for one thread or block.
// Scores are the keys' negatives, or zero.
TEST_P(LatentTest, SelectBreaksTiesByPositionAndPutsNanLast) {
  constexpr int32_t kLength = 2100;
  Table keys(kLength, 1, 5);
  keys(0, 0) = kNaN;
  keys(1500, 0) = keys(1024, 0) = 1;
  keys(2099, 0) = -3;
  keys(1023, 0) = 0;
  for (Device* device : {&tested_, &twin_}) {
    const Steps steps(*device, {kLength}, kLength);
    const CacheView cache =
        device->BlankCache(steps.pages().rows, 1, DType::kF16);
    (*device)->Run(ops::Store{steps.Put(keys), steps.slots(), cache});
    const auto select = [&](int64_t count) {
      const View out = device->Blank(1, count, DType::kI32);
      (*device)->Run(ops::Select{
          device->Put(Table(1, 1, 1)), device->Put(Table(1, 1, -1)), cache,
          device->PutRecords<ChunkInfo>(
              {{.tokens = 1, .position = kLength - 1}}),
          steps.pages(), device->Blank(1, kLength), out});
      return device->Get(out);
    };
    EXPECT_TRUE(SameBits(select(1), Table::Row({1023})));
    EXPECT_TRUE(SameBits(select(3), Table::Row({1023, 1024, 2099})));
    EXPECT_TRUE(
        SameBits(select(6), Table::Row({1, 2, 1023, 1024, 1500, 2099})));
  }
}

// With one token, the result is the cached latent.
TEST_P(LatentTest, AnF16CacheRoundsAndOverflows) {
  LatentProblem problem({1, 4, 2, {1}}, DType::kF16);
  problem.entries = Table::Row({65504, -65504, 0x1p-24, 1 + 0x3p-11, 0, 0});
  EXPECT_TRUE(SameBits(AttendLatent(tested_, problem, {0, 1}, 1).out,
                       Table::Row({65504, -65504, 0x1p-24, 1 + 0x1p-9})));
  problem.entries(0, 1) = -65520;
  EXPECT_TRUE(SameBits(AttendLatent(tested_, problem, {0, 1}, 1).out,
                       Table(1, 4, kNaN)));
}

TEST_P(LatentTest, AnE4M3CacheScalesRoundsAndSaturates) {
  LatentProblem problem({1, 4, 2, {1}}, DType::kE4M3);
  problem.cache_scale = 0.5F;
  problem.entries = Table::Row({kInf, -300, 0x1p-10, 19, 0, 0});
  EXPECT_TRUE(SameBits(AttendLatent(tested_, problem, {0, 1}, 1).out,
                       Table::Row({224, -224, 0x1p-10, 20})));
  problem.entries(0, 5) = kNaN;
  EXPECT_TRUE(SameBits(AttendLatent(tested_, problem, {0, 1}, 1).out,
                       Table(1, 4, kNaN)));
}

}  // namespace
}  // namespace anyshard
