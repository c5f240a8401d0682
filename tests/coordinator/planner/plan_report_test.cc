#include "coordinator/planner/plan_report.h"

#include <string>

#include "common/base/json.h"
#include "common/base/units.h"
#include "nlohmann/json.hpp"
#include "tests/coordinator/planner/shapes.h"
#include "tests/support/status_matchers.h"

namespace anyshard::planner {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

// On one rank: 4 layers of 1728 rows and 2 tables of 100, each row 64 BF16
// weights; 9 norms of 64 F32; 4 layers of 2 KV heads, each 32 F16 a token.
constexpr int64_t kMatrixWeights = int64_t{4 * 1728 + 2 * 100} * 64;
constexpr int64_t kNormWeights = int64_t{9} * 64;
constexpr int64_t kWeightBytes = 2 * kMatrixWeights + 4 * kNormWeights;
constexpr int64_t kCacheBytes = 512;

std::string TableFor(const PlanRequest& request) {
  const model::ModelSpec model = ModelOf({});
  return PlanTable(model, AuditedPlan(model, request));
}

TEST(PlanTableTest, ShowsWhatEachRankHolds) {
  const std::string table = TableFor(Layout({3, 1}));
  EXPECT_THAT(table, HasSubstr("rank  stage  layers  query heads  KV heads  "
                               "MLP channels  vocabulary rows"));
  EXPECT_THAT(table,
              ContainsRegex("\n +0 +0 +0-2 +[0-2]-2 +(0-)?1 +128-256 +64 "));
  EXPECT_THAT(table, ContainsRegex("\n +3 +1 +3 +4 +2 +512 +100 .* 128 B\n"));
  EXPECT_THAT(table, Not(HasSubstr("  memory")));
  EXPECT_THAT(table, HasSubstr("no memory limit"));
}

TEST(PlanTableTest, SaysHowMuchContextIsLeftOrMemoryMissing) {
  PlanRequest request = Layout({1});
  request.ranks[0].memory_bytes = kWeightBytes + 100 * kCacheBytes;
  EXPECT_THAT(TableFor(request), HasSubstr("  memory\n"));
  EXPECT_THAT(TableFor(request), HasSubstr("\nFits, with room for 96 tokens"));
  request.ranks[0].memory_bytes = kWeightBytes + 16 * kCacheBytes - 300;
  EXPECT_THAT(TableFor(request),
              HasSubstr("\nDoes not fit: rank 0 lacks 300 B."));
}

TEST(PlanTableTest, CountsManyShortfalls) {
  PlanRequest request = Layout({9});
  for (RankResources& rank : request.ranks) rank.memory_bytes = kKiB;
  EXPECT_THAT(TableFor(request),
              ContainsRegex("rank 3 lacks [^,]*, and in all 9 ranks lack"));
}

TEST(PlanJsonTest, HasTheDocumentedFields) {
  const model::ModelSpec model = ModelOf({});
  PlanRequest request = Layout({1});
  Json json = PlanJson(model, AuditedPlan(model, request));
  EXPECT_EQ(json.at("fits"), true);
  EXPECT_TRUE(json.at("context_tokens").is_null());
  EXPECT_EQ(json.at("parameters"), kMatrixWeights + kNormWeights);
  const Json& rank = json.at("ranks").at(0);
  EXPECT_EQ(rank.at("rank"), 0);
  EXPECT_EQ(rank.at("stage"), 0);
  EXPECT_EQ(rank.at("layers").dump(), "[0,4]");
  EXPECT_EQ(rank.at("weight_bytes"), kWeightBytes);
  EXPECT_EQ(rank.at("kv_bytes_per_token"), kCacheBytes);
  EXPECT_EQ(rank.at("state_bytes_per_seq"), 0);
  EXPECT_EQ(
      rank.at("shards").at(1).dump(),
      R"({"block":1,"name":"layer 0 attention","owned":[0,4],"shared":[0,2]})");

  request.ranks[0].memory_bytes = kKiB;
  json = PlanJson(model, AuditedPlan(model, request));
  EXPECT_EQ(json.at("fits"), false);
  EXPECT_EQ(json.at("context_tokens"), 0);
}

}  // namespace
}  // namespace anyshard::planner
