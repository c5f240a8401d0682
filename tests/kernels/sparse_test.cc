// Attention to what an indexer has picked: summaries beside a window, and
// blocks of positions. The indexer's inputs are small integers, so scores are
// exact.

#include <cmath>

#include "absl/strings/str_format.h"
#include "tests/kernels/latent_problem.h"

namespace anyshard {
namespace {

constexpr DType kCacheTypes[] = {DType::kF32, DType::kF16, DType::kE4M3};
constexpr int64_t kWindow = 19;

// Each token has its window, and the summaries that it picks: all if top_k is
// zero, and otherwise the best within `candidates` blocks of three, if not
// zero.
LatentResult AttendToSummaries(Device& device, const LatentProblem& problem,
                               int64_t candidates, Range held, int32_t chunk) {
  const Steps steps(device, problem.lengths, chunk);
  const int64_t room = RoomOfPool(problem.pool);
  const View entries = steps.Put(problem.entries);
  const View summaries =
      steps.Put(Random(2).Uniform(entries.rows, problem.rank));
  const View queries =
      steps.Put(problem.queries.Columns(held.Scaled(problem.rank)));
  const View keys = steps.Put(problem.index_keys);
  const View index_queries = steps.Put(problem.index_queries);
  const View weights = steps.Put(problem.index_weights);
  const View sinks =
      device.Put(Random(3).Uniform(1, problem.heads, 3).Columns(held));
  const auto blank = [&](int64_t width) {
    return device.BlankCache(steps.pages().rows, width, problem.cache);
  };
  const CacheView window = blank(problem.rank),
                  far = blank(problem.rank / room),
                  index = blank(problem.index_dim / room);
  const View scores = device.Blank(7, problem.lengths.front() / problem.pool);
  const View blocks = device.Blank(entries.rows, candidates, DType::kI32);
  const View selected = device.Blank(entries.rows, problem.top_k, DType::kI32);
  const View out = device.Blank(queries.rows, queries.columns);
  for (const auto& [rows, chunks] : steps) {
    const View slots = steps.slots().Rows(rows);
    device->Run(ops::Store{entries.Rows(rows), slots, window});
    device->Run(ops::Store{summaries.Rows(rows), slots, far, 1, problem.pool});
    device->Run(ops::Store{keys.Rows(rows), slots, index, 1, problem.pool});
    ops::Select select{index_queries.Rows(rows),
                       weights.Rows(rows),
                       index,
                       chunks,
                       steps.pages(),
                       scores,
                       blocks.Rows(rows),
                       problem.pool,
                       /*block=*/3,
                       /*lists_positions=*/false};
    if (candidates > 0) {
      device->Run(select);
      select.among = select.out;
      select.among_block = select.block;
    }
    select.block = 1;
    select.out = problem.top_k > 0 ? selected.Rows(rows) : View();
    if (select.out) device->Run(select);
    device->Run(
        ops::LatentAttention{.heads = held.size(),
                             .queries = queries.Rows(rows),
                             .rope_queries = queries.Rows(rows).Columns({0, 0}),
                             .cache = window,
                             .chunks = chunks,
                             .pages = steps.pages(),
                             .selected = select.out,
                             .scale = problem.scale,
                             .out = out.Rows(rows),
                             .window = kWindow,
                             .sinks = sinks,
                             .summaries = {far, steps.pages(), problem.pool}});
  }
  return {steps.Get(selected), steps.Get(out)};
}

struct BlockProblem {
  int64_t dim;
  int64_t block;
  int64_t chosen;  // Blocks.
  std::vector<int32_t> lengths;
  DType cache;
};

// Six query heads, of which each three have a KV head and a list of their own.
LatentResult AttendToBlocks(Device& device, const BlockProblem& problem,
                            Range held, int32_t chunk) {
  const LatentProblem index({1, 1, 0, problem.lengths, 0, 2, 5}, problem.cache);
  const Heads heads{.dim = problem.dim, .queries = held, .group = 3};
  const Range kv = heads.kv();
  const int64_t tokens = index.entries.rows,
                listed = problem.block * problem.chosen;
  Random random(1);
  const Table queries = random.Uniform(tokens, 6 * heads.dim),
              keys = random.Uniform(tokens, 2 * heads.dim),
              values = random.Uniform(tokens, 2 * heads.dim);
  const Steps steps(device, problem.lengths, chunk);
  const View qkv = steps.Put(queries.Columns(held.Scaled(heads.dim))
                                 .Beside(keys.Columns(kv.Scaled(heads.dim)))
                                 .Beside(values.Columns(kv.Scaled(heads.dim))));
  const View index_keys = steps.Put(index.index_keys),
             index_queries = steps.Put(index.index_queries);
  const CacheView cache = device.BlankCache(
      steps.pages().rows, 2 * kv.size() * heads.dim, problem.cache);
  const CacheView index_cache =
      device.BlankCache(steps.pages().rows, index.index_dim, problem.cache);
  const View scores = device.Blank(7, problem.lengths.front());
  const View lists = device.Blank(tokens, kv.size() * listed, DType::kI32);
  const View out = device.Blank(tokens, held.size() * heads.dim);
  for (const auto& [rows, chunks] : steps) {
    const View slots = steps.slots().Rows(rows);
    device->Run(ops::RopeAndCache{.qkv = qkv.Rows(rows),
                                  .heads = heads,
                                  .slots = slots,
                                  .cache = cache,
                                  .value_dim = heads.dim});
    device->Run(ops::Store{index_keys.Rows(rows), slots, index_cache});
    for (int64_t i = 0; i < kv.size(); ++i) {
      const Range head = {i, i + 1};
      device->Run(
          ops::Select{.queries = index_queries.Rows(rows).Columns(
                          head.Shifted(kv.begin).Scaled(index.index_dim)),
                      .cache = index_cache,
                      .chunks = chunks,
                      .pages = steps.pages(),
                      .scores = scores,
                      .out = lists.Rows(rows).Columns(head.Scaled(listed)),
                      .block = problem.block,
                      .rectifies = false});
    }
    device->Run(
        ops::Attention{.queries = qkv.Rows(rows).Columns({0, out.columns}),
                       .heads = heads,
                       .cache = cache,
                       .chunks = chunks,
                       .pages = steps.pages(),
                       .out = out.Rows(rows),
                       .value_dim = heads.dim,
                       .scale = 0.1F,
                       .selected = lists.Rows(rows).Columns({0, listed}),
                       .selected_step = listed});
  }
  return {steps.Get(lists), steps.Get(out)};
}

// As in the tests of latent attention, for d channels and n positions.
Table Bounds(const Table& out, double scale, int64_t d, int64_t n) {
  return Table(out.rows, out.columns,
               (2 * scale * static_cast<double>(d * (d + 8)) +
                static_cast<double>(2 * n + 32)) *
                   kUnit);
}

class SparseTest : public BackendTest {
 protected:
  Device tested_ = Tested(3);
  Device baseline_ = Baseline(/*narrow=*/false);
  Device twin_ = Device::Reference();
  Device exact_ = Tested(3, /*narrow=*/false);
};
INSTANTIATE_FOR_TARGETS(SparseTest);

TEST_P(SparseTest, SummariesAreSeenAsInTheReferenceInAnyChunks) {
  struct Case {
    int64_t pool, top_k, candidates;
    int32_t length;
  };
  for (const Case& c : {Case{1, 0, 0, 270},
                        {1, 5, 3, 45},
                        {2, 4, 0, 41},
                        {4, 3, 2, 70},
                        {32, 0, 0, 99}}) {
    for (const DType cache : kCacheTypes) {
      SCOPED_TRACE(
          absl::StrFormat("pool %d, top %d, %s", c.pool, c.top_k, Name(cache)));
      const LatentProblem problem(
          {3, 16, 0, {c.length, 3}, c.top_k, 3, 16, c.pool}, cache);
      const LatentResult expected =
          AttendToSummaries(twin_, problem, c.candidates, {0, 3}, 1000);
      const LatentResult whole =
          AttendToSummaries(baseline_, problem, c.candidates, {0, 3}, 1000);
      const LatentResult part =
          AttendToSummaries(exact_, problem, c.candidates, {1, 3}, 7);
      EXPECT_TRUE(SameBits(whole.selected, expected.selected));
      EXPECT_TRUE(SameBits(part.selected, expected.selected));
      EXPECT_TRUE(
          Within(whole.out, expected.out,
                 Bounds(whole.out, problem.scale, 16, c.length + kWindow)));
      EXPECT_TRUE(SameBits(part.out, whole.out.Columns({16, 48})));
    }
  }
}

TEST_P(SparseTest, PickingEverySummaryChangesNoBit) {
  LatentProblem problem({2, 16, 0, {290}, 0, 1, 16, 1}, DType::kF16);
  const Table all = AttendToSummaries(tested_, problem, 0, {0, 2}, 100).out;
  problem.top_k = 300;
  EXPECT_TRUE(
      SameBits(AttendToSummaries(tested_, problem, 0, {0, 2}, 100).out, all));
}

TEST_P(SparseTest, BlocksAreSeenAsInTheReferenceInAnyChunks) {
  for (const DType cache : kCacheTypes) {
    for (const BlockProblem& problem :
         {BlockProblem{10, 12, 2, {53, 3}, cache}, {4, 130, 2, {275}, cache}}) {
      SCOPED_TRACE(
          absl::StrFormat("blocks of %d, %s", problem.block, Name(cache)));
      const LatentResult expected =
          AttendToBlocks(twin_, problem, {0, 6}, 1000);
      const LatentResult whole =
          AttendToBlocks(baseline_, problem, {0, 6}, 1000);
      EXPECT_TRUE(SameBits(whole.selected, expected.selected));
      EXPECT_TRUE(
          Within(whole.out, expected.out,
                 Bounds(whole.out, 0.1, problem.dim, problem.lengths.front())));
      for (const Range held : {Range{2, 4}, {4, 6}})
        EXPECT_TRUE(SameBits(AttendToBlocks(exact_, problem, held, 7).out,
                             whole.out.Columns(held.Scaled(problem.dim))));
    }
  }
}

// Heads of this size are on the tensor cores of a GPU.
TEST_P(SparseTest, PickingEveryBlockHasTheBitsOfAnyOtherWayToPickAll) {
  const Table one =
      AttendToBlocks(tested_, {64, 48, 1, {40}, DType::kF16}, {0, 6}, 100).out;
  EXPECT_TRUE(SameBits(
      AttendToBlocks(tested_, {64, 5, 9, {40}, DType::kF16}, {0, 6}, 3).out,
      one));
  EXPECT_TRUE(Within(
      one,
      AttendToBlocks(twin_, {64, 48, 1, {40}, DType::kF16}, {0, 6}, 100).out,
      Table(one.rows, one.columns, 0x1p-9)));
}

}  // namespace
}  // namespace anyshard
