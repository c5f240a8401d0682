#include "coordinator/frontend/request_rules.h"

#include <set>

#include "common/base/status.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/status_matchers.h"

namespace anyshard::frontend {
namespace {

using ::testing::ElementsAre;

class RequestRulesTest : public testing::Test {
 protected:
  RequestRulesTest() {
    model_.spec.vocabulary = 10;
    model_.generation = {.stop_ids = {9},
                         .temperature = 0.5,
                         .top_k = 3,
                         .top_p = 0.75,
                         .min_p = 0.25,
                         .repetition_penalty = 1.5};
  }

  absl::StatusOr<std::vector<scheduler::SequenceRequest>> Make(
      int context_tokens = 8) {
    const int32_t prompt[] = {1, 2, 3, 4, 5};
    ASSIGN_OR_RETURN(const scheduler::SequenceRequest settings,
                     SharedSettings(request_, Tenant::kAnonymous, model_));
    ASSIGN_OR_RETURN(
        const scheduler::SequenceRequest first,
        WithPrompt(settings, request_, prompt, model_, context_tokens));
    return ForEachChoice(first, request_);
  }

  weights::ServedModel model_;
  v1::GenerateRequest request_;
};

TEST_F(RequestRulesTest, WhatIsUnsetComesFromTheModel) {
  request_.mutable_sampling()->set_seed(77);
  ASSERT_OK_AND_ASSIGN(const auto sequences, Make());
  ASSERT_EQ(sequences.size(), 1);
  const v1::Sampler& sampler = sequences[0].sampler;
  EXPECT_EQ(sampler.temperature(), 0.5);
  EXPECT_EQ(sampler.top_k(), 3);
  EXPECT_EQ(sampler.top_p(), 0.75);
  EXPECT_EQ(sampler.min_p(), 0.25);
  EXPECT_EQ(sampler.penalties().repetition(), 1.5);
  EXPECT_EQ(sampler.seed(), 77);
  EXPECT_EQ(sequences[0].max_tokens, 3);
  EXPECT_THAT(sequences[0].stop_ids, ElementsAre(9));
}

TEST_F(RequestRulesTest, NeutralValuesOverrideTheModels) {
  v1::SamplingParams& given = *request_.mutable_sampling();
  given.set_temperature(1);
  given.set_top_k(-1);
  given.set_top_p(1);
  given.set_min_p(0);
  given.set_repetition_penalty(1);
  given.set_seed(0);
  request_.set_ignore_eos(true);
  request_.add_stop_token_ids(4);
  ASSERT_OK_AND_ASSIGN(const auto sequences, Make());
  EXPECT_EQ(sequences[0].sampler.ShortDebugString(), "temperature: 1 top_p: 1");
  EXPECT_THAT(sequences[0].stop_ids, ElementsAre(4));
}

TEST_F(RequestRulesTest, NeighbouringSeedsShareNoChoice) {
  request_.set_n(kMaxChoices);
  std::set<uint64_t> seeds;
  for (int seed = 0; seed < 4; ++seed) {
    request_.mutable_sampling()->set_seed(seed);
    ASSERT_OK_AND_ASSIGN(const auto sequences, Make());
    for (const scheduler::SequenceRequest& sequence : sequences)
      seeds.insert(sequence.sampler.seed());
  }
  EXPECT_EQ(seeds.size(), 4 * kMaxChoices);
}

TEST_F(RequestRulesTest, ChoicesShareTheirLists) {
  request_.set_n(2);
  (*request_.mutable_sampling()->mutable_logit_bias())[3] = 7;
  ASSERT_OK_AND_ASSIGN(const auto sequences, Make());
  EXPECT_THAT(sequences[1].bias, ElementsAre(testing::Pair(3, 7)));
  EXPECT_TRUE(sequences[1].sampler.bias().empty());
  EXPECT_EQ(sequences[0].bias.begin(), sequences[1].bias.begin());
  EXPECT_EQ(sequences[0].stop_ids.begin(), sequences[1].stop_ids.begin());
}

TEST_F(RequestRulesTest, TheModelsLengthIsADefaultAndNoLimit) {
  model_.generation.max_new_tokens = 20;
  EXPECT_EQ(Make(100).value()[0].max_tokens, 20);
  EXPECT_EQ(Make(8).value()[0].max_tokens, 3);
  request_.set_min_tokens(25);
  EXPECT_EQ(Make(100).value()[0].max_tokens, 25);
  request_.set_max_tokens(30);
  EXPECT_EQ(Make(100).value()[0].max_tokens, 30);
}

TEST_F(RequestRulesTest, TruncationKeepsTheEnd) {
  for (const int kept : {2, -1}) {
    request_.set_truncate_prompt_tokens(kept);
    request_.set_max_tokens(2);
    ASSERT_OK_AND_ASSIGN(const auto sequences, Make(4));
    EXPECT_THAT(sequences[0].prompt, ElementsAre(4, 5));
  }
}

TEST_F(RequestRulesTest, RefusesAMinimumThatCannotBeMet) {
  request_.set_min_tokens(4);
  EXPECT_THAT(Make(), FailsWith("5 in the prompt and 4 to generate"));
  request_.set_min_tokens(1);
  for (int id = 0; id < 9; ++id) request_.add_stop_token_ids(id);
  EXPECT_THAT(Make(), FailsWith("every token"));
}

}  // namespace
}  // namespace anyshard::frontend
