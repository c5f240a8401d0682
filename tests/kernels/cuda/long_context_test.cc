// One step of attention or selection over caches that are already filled. This
// reaches what the shared suites cannot afford to: the tensor-core kernels, and
// contexts long enough to be divided among blocks.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "common/model/limits.h"
#include "kernels/cuda/cuda_backend.h"
#include "tests/kernels/device.h"

namespace anyshard {
namespace {

Device Gpu(const cuda::BackendOptions& options) {
  return Device(cuda::MakeBackend(options).value());
}

constexpr DType kNarrowCaches[] = {DType::kF16, DType::kE4M3};
constexpr CacheScales kScales = {0.25F, 2};

// Multiples of 1/8. A narrow cache holds those up to 1, and F32 their dot
// products.
Table Coarse(Table table) {
  for (double& value : table.values) value = std::round(value * 8) / 8;
  return table;
}

// The positions that each sequence has in the step.
using Runs = std::vector<Range>;

// A step's chunks, with scattered pages of which some stay blank.
struct Step {
  Step(Device& device, const Runs& runs) {
    for (const Range run : runs)
      page_count += CeilDiv(run.end, model::kPageTokens);
    const std::vector<int32_t> order = Random(5).Permutation(page_count);
    std::vector<ChunkInfo> records;
    std::vector<int32_t> places;
    int32_t table = 0;
    for (const Range run : runs) {
      records.push_back({tokens, static_cast<int32_t>(run.size()),
                         static_cast<int32_t>(run.begin), table});
      for (int32_t i = 0; i < run.end; ++i)
        places.push_back(order[table + i / model::kPageTokens] *
                             model::kPageTokens +
                         i % model::kPageTokens);
      tokens += records.back().tokens;
      table += static_cast<int32_t>(CeilDiv(run.end, model::kPageTokens));
    }
    chunks = device.PutRecords(records);
    slots = device.PutRecords(places);
    pages = View::Dense(device.Blank(1, page_count, DType::kI32).address,
                        DType::kI32, page_count, 1);
    device->Upload(order.data(), pages);
  }

  int32_t tokens = 0;
  int64_t page_count = 2;
  View chunks, pages;
  View slots;  // Of every position up to the end of each run.
};

struct Case {
  Heads heads;
  int64_t window;
  Runs runs;
  int64_t value_dim = heads.dim;
  bool sinks = false;
};

ops::Attention Prepare(Device& device, const Case& test,
                       DType dtype = DType::kF16) {
  const Heads& heads = test.heads;
  const Step step(device, test.runs);
  Random random(heads.dim);
  const CacheView cache = device.BlankCache(
      step.page_count, heads.kv().size() * (heads.dim + test.value_dim), dtype);
  // One query head for each KV head is enough to fill the cache.
  const Heads writers = {heads.dim, {0, heads.kv().size()}};
  device->Run(ops::RopeAndCache{
      .qkv = device.Put(Coarse(random.Uniform(
          step.slots.rows,
          writers.queries.size() * (2 * heads.dim + test.value_dim)))),
      .heads = writers,
      .angles = device.Blank(step.slots.rows, 0),
      .slots = step.slots,
      .cache = cache,
      .value_dim = test.value_dim,
      .scales = kScales});
  const int64_t width = heads.queries.size() * heads.dim;
  return {
      .queries = device.Put(Coarse(random.Uniform(step.tokens, width, 6))),
      .heads = heads,
      .cache = cache,
      .chunks = step.chunks,
      .pages = step.pages,
      .window = test.window,
      .out = device.Blank(step.tokens, heads.queries.size() * test.value_dim),
      .value_dim = test.value_dim,
      .scale = 1 / std::sqrt(static_cast<float>(heads.dim)),
      .sinks = test.sinks
                   ? device.Put(random.Uniform(1, heads.queries.size(), 9))
                   : View{},
      .scales = kScales};
}

Table Attend(Device device, const Case& test, DType dtype = DType::kF16) {
  const ops::Attention args = Prepare(device, test, dtype);
  device->Run(args);
  return device.Get(args.out);
}

// Scores are exact, and values at most 1. Each of n positions is in two sums,
// which a tensor core truncates; exponentials and merges add 128 u. In fast
// mode a weight is also rounded to F16: by 2^-11 of it, or by 2^-25 if it is
// tiny.
testing::AssertionResult Agrees(const Table& actual, const Table& expected,
                                const Runs& runs, bool exact) {
  double n = 0;
  for (const Range run : runs) n = std::max(n, static_cast<double>(run.end));
  const double bound =
      (3 * n + 128) * kUnit + (exact ? 0 : 0x1p-11 + n * 0x1p-25);
  return Within(actual, expected,
                Table(expected.rows, expected.columns, bound));
}

TEST(LongContextTest, TensorCoreAttentionAgreesWithTheReference) {
  const Case cases[] = {
      // Decode, at the edges of pages and of steps.
      {{64, {0, 3}, 3}, 0, {{0, 1}, {15, 16}, {64, 65}, {127, 128}}},
      {{128, {3, 9}, 4}, 0, {{200, 201}}},
      {{256, {0, 2}, 2}, 0, {{130, 131}, {31, 32}}},
      {{128, {0, 19}, 19}, 70, {{150, 151}, {3, 4}}},
      // A long sequence is divided although the others fill the GPU.
      {{8, {0, 4}, 1}, 0, {{1, 2}, {4200, 4201}, {5, 6}, {0, 1}}},
      // Prefill, alone and beside decode.
      {{64, {0, 7}, 7}, 0, {{0, 45}}},
      {{128, {2, 7}, 3}, 0, {{70, 71}, {0, 50}, {60, 62}, {9, 10}}},
      {{256, {0, 2}, 2}, 0, {{20, 70}, {40, 41}}},
      {{80, {0, 1}, 1}, 33, {{0, 150}}},
      {{136, {1, 2}, 2}, 1, {{30, 37}}},
      // A few tokens after a long prefix are divided too.
      {{24, {0, 2}, 2}, 0, {{400, 403}, {300, 301}}},
      {{128, {0, 2}, 2}, 290, {{310, 320}}},
      // Sinks, in contexts that are whole and divided.
      {{64, {3, 12}, 8}, 128, {{130, 150}, {200, 201}}, 64, true},
      {{24, {0, 2}, 2}, 0, {{400, 403}, {300, 301}}, 24, true},
      // Values of another size than the keys, and the largest heads.
      {{192, {1, 5}, 2}, 0, {{30, 45}, {70, 71}}, 128, true},
      {{40, {0, 2}, 1}, 0, {{10, 20}, {33, 34}}, 72},
      {{512, {4, 12}, 8}, 0, {{14, 20}, {40, 41}}},
      {{264, {0, 1}, 1}, 0, {{3, 6}}},
      // Heads that do not suit tensor cores, and none.
      {{18, {0, 2}, 2}, 0, {{290, 293}, {600, 601}}},
      {{520, {0, 1}, 1}, 0, {{3, 6}}},
      {{16, {0, 1}, 1}, 0, {{3, 6}}, 12},
      {{64, {2, 2}, 2}, 0, {{3, 6}}},
      {{64, {0, 2}, 2}, 0, {}}};
  for (const Case& test : cases) {
    const Table expected = Attend(Device::Reference(), test);
    for (const DType cache : kNarrowCaches) {
      EXPECT_TRUE(Agrees(Attend(Gpu({.context_tokens = 8192}), test, cache),
                         expected, test.runs, false))
          << "case " << &test - cases << ", " << Name(cache);
    }
  }
}

TEST(LongContextTest, TodaysHeadsRunOnTensorCores) {
  for (const auto& [dim, value_dim] : {std::pair(192, 128), {512, 512}}) {
    const Case test = {{dim, {0, 2}, 2}, 0, {{20, 21}}, value_dim, true};
    for (const DType cache : kNarrowCaches)
      EXPECT_FALSE(SameBits(Attend(Gpu({}), test, cache),
                            Attend(Gpu({.exact = true}), test, cache)));
  }
}

// The context that a back end is made for limits the parts, down to one.
TEST(LongContextTest, ExactBitsDoNotDependOnTheNumberOfParts) {
  const Case cases[] = {{{32, {1, 6}, 5}, 0, {{2500, 2501}, {255, 256}}},
                        {{16, {0, 2}, 2}, 0, {{1020, 1030}, {700, 701}}},
                        {{6, {0, 1}, 1}, 513, {{1020, 1030}}},
                        {{6, {1, 3}, 3}, 0, {{700, 701}}, 10, true}};
  for (const Case& test : cases) {
    SCOPED_TRACE(&test - cases);
    const Table whole = Attend(Gpu({.exact = true, .context_tokens = 1}), test);
    EXPECT_TRUE(
        Agrees(whole, Attend(Device::Reference(), test), test.runs, true));
    for (const int64_t context : {512, 1 << 20})
      EXPECT_TRUE(SameBits(
          Attend(Gpu({.exact = true, .context_tokens = context}), test), whole))
          << context;
  }
}

TEST(LongContextTest, Float32KeepsAttentionOffTensorCores) {
  const Case test = {{64, {0, 2}, 2}, 0, {{20, 25}, {40, 41}}};
  const Table exact = Attend(Gpu({.exact = true}), test);
  EXPECT_TRUE(SameBits(Attend(Gpu({.float32 = true}), test), exact));
  EXPECT_FALSE(SameBits(Attend(Gpu({}), test), exact));
}

TEST(LongContextTest, ACapturedDecodeStepFollowsNewLengths) {
  const Case test = {{64, {0, 2}, 2}, 0, {{700, 701}}};
  for (const bool exact : {false, true}) {
    Device gpu = Gpu({.exact = exact}), twin = Device::Reference();
    const ops::Attention args = Prepare(gpu, test),
                         twin_args = Prepare(twin, test);
    int calls = 0;
    for (const int32_t position : {3, 4, 700, 0, 300}) {
      const ChunkInfo chunk = {0, 1, position};
      gpu->Upload(&chunk, args.chunks);
      ASSERT_TRUE(gpu->Repeat(1,
                              [&] {
                                ++calls;
                                gpu->Run(args);
                                return absl::OkStatus();
                              })
                      .ok());
      twin->Upload(&chunk, twin_args.chunks);
      twin->Run(twin_args);
      EXPECT_TRUE(
          Agrees(gpu.Get(args.out), twin.Get(twin_args.out), test.runs, exact))
          << position;
    }
    EXPECT_LE(calls, 2);
  }
}

CacheView FillCache(Device& device, const Step& step, int64_t width,
                    DType dtype, float scale = 1) {
  const CacheView cache = device.BlankCache(step.page_count, width, dtype);
  device->Run(ops::Store{
      device.Put(Coarse(Random(width).Uniform(step.slots.rows, width))),
      step.slots, cache, scale});
  return cache;
}

struct Indexer {
  int64_t heads;
  int64_t dim;
  int64_t count;
};

// Scores are exact, so many are tied.
View Select(Device& device, const Step& step, const Indexer& indexer,
            DType dtype) {
  Random random(indexer.count);
  const View out = device.Blank(step.tokens, indexer.count, DType::kI32);
  device->Run(ops::Select{
      .queries = device.Put(
          Coarse(random.Uniform(step.tokens, indexer.heads * indexer.dim))),
      .weights = device.Put(Coarse(random.Uniform(step.tokens, indexer.heads))),
      .cache = FillCache(device, step, indexer.dim, dtype),
      .chunks = step.chunks,
      .pages = step.pages,
      .scores = device.Blank(3, step.slots.rows),
      .out = out});
  return out;
}

TEST(LongContextTest, SelectionsEqualTheReference) {
  const struct {
    Indexer indexer;
    Runs runs;
  } cases[] = {{{64, 128, 20}, {{150, 151}, {18, 22}}},
               {{11, 40, 1}, {{0, 3}, {127, 129}}},
               {{1, 8, 6000}, {{8400, 8401}}},
               {{2, 8, 300}, {{2300, 2302}}}};
  for (const auto& test : cases) {
    const auto select = [&](Device device, DType cache) {
      const View out =
          Select(device, Step(device, test.runs), test.indexer, cache);
      std::vector<int32_t> positions(out.size());
      device->Download(out, positions.data());
      EXPECT_TRUE(device->Synchronize().ok());
      return positions;
    };
    const std::vector<int32_t> expected =
        select(Device::Reference(), DType::kF16);
    for (const DType cache : kNarrowCaches) {
      for (const bool exact : {false, true})
        EXPECT_EQ(select(Gpu({.exact = exact}), cache), expected)
            << absl::StrFormat("case %d, %s, exact %d", &test - cases,
                               Name(cache), exact);
    }
  }
}

TEST(LongContextTest, LatentAttentionAgreesWithTheReference) {
  const struct {
    int64_t heads;
    int64_t rank;
    int64_t rope;
    int64_t selected;
    Runs runs;
  } cases[] = {{35, 512, 64, 0, {{40, 41}}},
               {3, 512, 64, 0, {{140, 141}}},
               {7, 504, 8, 0, {{28, 35}, {2, 3}}},
               {5, 512, 64, 34, {{32, 35}, {90, 91}}},
               {18, 32, 8, 300, {{900, 902}}},
               {2, 64, 16, 270, {{500, 501}, {5, 6}}},
               {4, 16, 0, 0, {{0, 40}}}};
  for (const auto& test : cases) {
    const auto attend = [&](Device device, DType cache) {
      const Step step(device, test.runs);
      Random random(test.heads);
      const auto queries = [&](int64_t width) {
        return device.Put(
            Coarse(random.Uniform(step.tokens, test.heads * width, 4)));
      };
      const View out = device.Blank(step.tokens, test.heads * test.rank);
      device->Run(ops::LatentAttention{
          .heads = test.heads,
          .queries = queries(test.rank),
          .rope_queries = queries(test.rope),
          .cache = FillCache(device, step, test.rank + test.rope, cache,
                             kScales.key),
          .chunks = step.chunks,
          .pages = step.pages,
          .selected = test.selected > 0
                          ? Select(device, step, {2, 8, test.selected}, cache)
                          : View{},
          .scale = 0.07F,
          .out = out,
          .cache_scale = kScales.key});
      return device.Get(out);
    };
    const Table expected = attend(Device::Reference(), DType::kF16);
    for (const DType cache : kNarrowCaches) {
      for (const bool exact : {false, true})
        EXPECT_TRUE(Agrees(attend(Gpu({.exact = exact}), cache), expected,
                           test.runs, exact))
            << absl::StrFormat("case %d, %s, exact %d", &test - cases,
                               Name(cache), exact);
    }
  }
}

}  // namespace
}  // namespace anyshard
