// Convolve and DeltaRule. The order of their state is a back end's own, so it
// is seen through later tokens. It starts as NaN.

#include <cmath>

#include "tests/kernels/steps.h"

namespace anyshard {
namespace {

constexpr int32_t kTokens = 25;

// Of three sequences that have so many tokens together.
std::vector<int32_t> Lengths(int64_t tokens) {
  return {static_cast<int32_t>(tokens) - 6, 1, 5};
}

// With two taps, there is a bias.
Table Convolve(Device& device, const Table& x, const Table& weights,
               int32_t chunk) {
  const Steps steps(device, Lengths(x.rows), chunk);
  const View rows = steps.Put(x);
  const View taps = device.PutDense(weights);
  const View state =
      device.Blank(steps.state_slots(), (weights.columns - 1) * x.columns);
  const View bias = weights.columns == 2
                        ? device.Put(Random(2).Uniform(1, x.columns, 0.25F))
                        : View();
  for (const auto& step : steps)
    device->Run(
        ops::Convolve{rows.Rows(step.rows), taps, step.chunks, state, bias});
  return steps.Get(rows);
}

struct Geometry {
  int64_t dim;
  int64_t value_dim;
  int64_t heads;
  int64_t group;
};

struct Problem : Geometry {
  explicit Problem(const Geometry& geometry, int64_t tokens = kTokens)
      : Geometry(geometry) {
    Random random(dim);
    queries = random.Uniform(tokens, heads / group * dim, 3);
    keys = random.Uniform(tokens, heads / group * dim, 3);
    values = random.Uniform(tokens, heads * value_dim);
    a = random.Uniform(tokens, heads, 6);
    b = random.Uniform(tokens, heads, 4);
    decay_log = random.Uniform(1, heads, 3);
    decay_bias = random.Uniform(1, heads, 2);
  }

  Table queries, keys, values, a, b, decay_log, decay_bias;
  Table decays;  // For each key channel, if it has any columns.
  Table skip;    // Likewise optional.
};

Table DeltaRule(Device& device, const Problem& problem, Range held,
                int32_t chunk) {
  const Heads heads{
      .dim = problem.dim, .queries = held, .group = problem.group};
  const Range keys = heads.kv().Scaled(heads.dim);
  const Steps steps(device, Lengths(problem.a.rows), chunk);
  const View qkv = steps.Put(
      problem.queries.Columns(keys)
          .Beside(problem.keys.Columns(keys))
          .Beside(problem.values.Columns(held.Scaled(problem.value_dim))));
  const View a = steps.Put(problem.a.Columns(held));
  const View b = steps.Put(problem.b.Columns(held));
  const View decay_log = device.Put(problem.decay_log.Columns(held));
  const View decay_bias = device.Put(problem.decay_bias.Columns(held));
  const View decays =
      problem.decays.columns > 0
          ? steps.Put(problem.decays.Columns(held.Scaled(heads.dim)))
          : View();
  const View skip = problem.skip.columns > 0
                        ? device.Put(problem.skip.Columns(held))
                        : View();
  const View out = device.Blank(qkv.rows, held.size() * problem.value_dim);
  const View state = device.Blank(steps.state_slots(), out.columns * heads.dim);
  for (const auto& [rows, chunks] : steps) {
    device->Run(ops::DeltaRule{heads, problem.value_dim, qkv.Rows(rows),
                               a.Rows(rows), b.Rows(rows), decay_log,
                               decay_bias, chunks, state, out.Rows(rows),
                               decays.Rows(rows), skip});
  }
  return steps.Get(out);
}

class RecurrentTest : public BackendTest {
 protected:
  Device tested_ = Tested(3);
  Device twin_ = Device::Reference();
  Random random_{1};
};
INSTANTIATE_FOR_TARGETS(RecurrentTest);

// A sum of n terms below 1 is off by n n u. Silu has a slope below 1.1, and
// adds 11 u of its value, which is below n.
TEST_P(RecurrentTest, ConvolveAgreesWithTheReferenceInAnyChunks) {
  Device baseline = Baseline();
  for (const auto& [channels, taps] : {std::pair<int64_t, int64_t>(0, 4),
                                       {1, 1},
                                       {17, 2},
                                       {40, kMaxTaps},
                                       {291, 4}}) {
    const Table x = random_.Uniform(kTokens, channels);
    const Table weights = random_.Uniform(channels, taps);
    const Table whole = Convolve(baseline, x, weights, kTokens);
    const auto n = static_cast<double>(taps);
    EXPECT_TRUE(Within(whole, Convolve(twin_, x, weights, 2),
                       Table(kTokens, channels, (1.1 * n + 11) * n * kUnit)));
    for (const int32_t chunk : {1, 2, 7})
      EXPECT_TRUE(SameBits(Convolve(tested_, x, weights, chunk), whole));
  }
}

// No step lengthens a column of the state but by its value, so after n tokens a
// column is at most n long, and no error grows. A step adds those of two sums
// of d terms and of about 30 other roundings. A query is d^-0.5 long.
TEST_P(RecurrentTest, DeltaRuleAgreesWithTheReference) {
  constexpr double kLongest = 19;
  for (const Geometry& geometry : {Geometry{1, 1, 1, 1},
                                   {16, 16, 4, 2},
                                   {7, 33, 6, 3},
                                   {33, 7, 2, 1},
                                   {128, 128, 1, 1},
                                   {129, 17, 1, 1},
                                   {256, 3, 1, 1},
                                   {20, 131, 2, 2}}) {
    Problem problem(geometry);
    const Range held = {geometry.heads / 3, geometry.heads};
    const auto d = static_cast<double>(geometry.dim);
    const double bound =
        kLongest * kLongest / 2 * (2 * d + 30) * kUnit / std::sqrt(d);
    for (const int64_t decays : {int64_t{0}, geometry.heads * geometry.dim}) {
      problem.decays = random_.Uniform(kTokens, decays);
      EXPECT_TRUE(
          Within(DeltaRule(tested_, problem, held, 7),
                 DeltaRule(twin_, problem, held, kTokens),
                 Table(kTokens, held.size() * geometry.value_dim, bound)))
          << geometry.dim;
    }
  }
}

// With positive inputs nothing cancels. Each token adds some 30 roundings to
// the state, and the last sum one for each channel.
TEST_P(RecurrentTest, MambasRuleAgreesWithTheReferenceInAnyChunks) {
  Device baseline = Baseline();
  for (const Geometry& geometry :
       {Geometry{1, 1, 1, 1}, {22, 14, 10, 5}, {128, 64, 2, 2}}) {
    Problem problem(geometry);
    problem.skip = random_.Uniform(1, geometry.heads);
    for (Table* table :
         {&problem.queries, &problem.keys, &problem.values, &problem.skip})
      *table = table->Magnitudes();
    const Range all = {0, geometry.heads},
                last = {geometry.heads / 2, geometry.heads};
    const Table whole = DeltaRule(baseline, problem, all, kTokens);
    const Table expected = DeltaRule(twin_, problem, all, 4);
    EXPECT_TRUE(Within(
        whole, expected,
        expected.Magnitudes(static_cast<double>(30 * kTokens + geometry.dim) *
                            kUnit)));
    for (const int32_t chunk : {1, 7})
      EXPECT_TRUE(SameBits(DeltaRule(tested_, problem, last, chunk),
                           whole.Columns(last.Scaled(geometry.value_dim))));
  }
}

// With one channel and only the first token written, the outputs are the
// running product of the decays.
TEST_P(RecurrentTest, DecayIsAccurateFromNoneToTotal) {
  Problem problem({1, 1, 6, 6});
  problem.queries = problem.keys = Table(kTokens, 1, 1000);
  problem.values = Table(kTokens, 6, 1);
  problem.a = Table(kTokens, 6);
  problem.b = Table(kTokens, 6, -200);
  for (int64_t head = 0; head < 6; ++head) problem.b(0, head) = 200;
  problem.decay_log = Table::Row({-100, 14, 0, -4, 100, 0});
  problem.decay_bias = Table::Row({1, -16, 0, 25, 1, -200});
  const Table expected = DeltaRule(twin_, problem, {0, 6}, 5);
  EXPECT_NEAR(expected(3, 2), 0.125, 1e-6);
  EXPECT_TRUE(Within(DeltaRule(tested_, problem, {0, 6}, 5), expected,
                     expected.Magnitudes(19 * 20 * kUnit, 1e-30)));
}

TEST_P(RecurrentTest,
       DeltaRuleBitsDependOnNeitherKernelsNorThreadsNorChunksNorHeads) {
  const Problem problem({18, 70, 4, 2});
  Device baseline = Baseline();
  const Table whole = DeltaRule(baseline, problem, {0, 4}, kTokens);
  for (const int32_t chunk : {1, 3, 17})
    EXPECT_TRUE(SameBits(DeltaRule(tested_, problem, {0, 4}, chunk), whole));
  for (const Range held : {Range{0, 1}, {1, 3}, {3, 3}, {3, 4}})
    EXPECT_TRUE(SameBits(DeltaRule(tested_, problem, held, 8),
                         whole.Columns(held.Scaled(problem.value_dim))));
}

// A GPU goes through a long chunk in batches of up to 64 tokens.
TEST_P(RecurrentTest, ALongChunkHasTheBitsOfShortOnes) {
  constexpr int32_t kMany = 135;
  const Table x = random_.Uniform(kMany, 35), weights = random_.Uniform(35, 4);
  EXPECT_TRUE(SameBits(Convolve(tested_, x, weights, kMany),
                       Convolve(tested_, x, weights, 7)));
  for (const int64_t dim : {8, 128, 256}) {
    const Problem problem({dim, 5, 1, 1}, kMany);
    EXPECT_TRUE(SameBits(DeltaRule(tested_, problem, {0, 1}, kMany),
                         DeltaRule(tested_, problem, {0, 1}, 7)));
  }
}

}  // namespace
}  // namespace anyshard
