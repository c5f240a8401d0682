// Speculation through every kind of block, with every kind of drafter.

#include <memory>
#include <string>
#include <vector>

#include "common/model/architectures.h"
#include "common/model/drafter.h"
#include "gtest/gtest.h"
#include "nlohmann/json.hpp"
#include "tests/coordinator/fake_workers.h"
#include "tests/worker/model/thread_cluster.h"

namespace anyshard::runner {
namespace {

using Requests = std::vector<scheduler::SequenceRequest>;

class GuessesTest : public testing::TestWithParam<std::string> {
 protected:
  model::ModelSpec With(model::ModelSpec drafter) const {
    model::ModelSpec model = model_;
    model::AttachDrafter(std::move(drafter), model);
    return model;
  }

  // Runs the requests together, and then the last again, from the cache.
  v1::SpeculationStatus ExpectNoChange(const model::ModelSpec& model,
                                       const Layout& layout,
                                       const Requests& requests) const {
    const std::vector<Answer> expected =
        ThreadCluster(model_, {}).Ask(requests);
    ThreadCluster cluster(model, layout);
    const std::vector<Answer> answers = cluster.Ask(requests);
    for (size_t i = 0; i < requests.size(); ++i)
      ExpectSameBits(answers[i], expected[i]);
    const Answer again = cluster.Ask({requests.back()})[0];
    EXPECT_TRUE(layout.tight || again.cached_tokens > 0);
    ExpectSameBits(again, expected.back());
    EXPECT_EQ(cluster.stats().pages_in_use + cluster.stats().snapshots_lent, 0);
    return cluster.stats().speculation;
  }

  const model::ModelSpec model_ = ModelNamed(GetParam());
  // With penalties, bias and a least length. The last passes a pool of 128.
  const Requests mixed_ = {Stream(PromptOf(3, 1), 50, 2),
                           Stream(PromptOf(5, 2), 40, 3),
                           Stream(PromptOf(100), 60, 4)};
};
INSTANTIATE_TEST_SUITE_P(, GuessesTest,
                         testing::Values("Windows", "SomeWindows", "Mixture",
                                         "Latent", "DeltaNet", "KimiDelta",
                                         "Compressed", "Ngrams", "Mamba"),
                         [](const auto& test) { return test.param; });

TEST_P(GuessesTest, GuessesThatArePartlyRightChangeNoBit) {
  const std::vector<Answer> expected = ThreadCluster(model_, {}).Ask(mixed_);
  const speculation::Options options = {.make_drafter = [&](uint64_t id) {
    const size_t index = std::min<size_t>(id, mixed_.size() - 1);
    std::vector<int32_t> text = mixed_[index].prompt;
    text.insert(text.end(), expected[index].tokens.begin(),
                expected[index].tokens.end());
    return std::make_unique<Oracle>(std::move(text), 12, kTokenIds);
  }};
  for (const Layout& layout :
       std::vector<Layout>{{.speculation = options},
                           {{3}, 24, true, false, options},
                           {{1, 2, 1}, 40, false, false, options}}) {
    SCOPED_TRACE(layout.step_tokens);
    const v1::SpeculationStatus counts = ExpectNoChange(model_, layout, mixed_);
    EXPECT_GT(counts.accepted_tokens(), 50);
    EXPECT_GT(counts.draft_tokens() - counts.accepted_tokens(), 50);
  }
}

// Only if the drafter has the model's noise, cache and state at every token.
TEST_P(GuessesTest, TheModelAsItsOwnDrafterIsNeverWrong) {
  const speculation::Options options = {.make_drafter = [](uint64_t) {
    return std::make_unique<speculation::Relay>(0);
  }};
  Requests requests = {Stream(PromptOf(3, 1), 40, 1),
                       Stream(PromptOf(90), 50, 5)};
  requests[0].sampler.set_top_p(0.9F);
  for (const std::vector<int>& widths : {std::vector{1}, std::vector{1, 2}}) {
    const v1::SpeculationStatus counts = ExpectNoChange(
        With(model_), {widths, 32, false, false, options}, requests);
    EXPECT_GT(counts.accepted_tokens(), 80);
    EXPECT_EQ(counts.accepted_tokens(), counts.draft_tokens());
  }
}

TEST_P(GuessesTest, NoOtherDrafterChangesABit) {
  Json config = ConfigNamed(GetParam() == "DeltaNet" ? "Windows" : "DeltaNet");
  config.update({{"hidden_size", 12}, {"vocab_size", kTokenIds + 3}});
  std::vector drafters = {model::DescribeModel(config).value()};
  if (const auto layer =
          model::DescribePredictionLayer(ConfigNamed(GetParam()));
      layer.ok())
    drafters.push_back(*layer);
  for (const model::ModelSpec& drafter : drafters) {
    for (const std::vector<int>& widths : {std::vector{2}, std::vector{1, 2}}) {
      const Layout layout = {widths, 24, true, false, speculation::Options()};
      EXPECT_GT(ExpectNoChange(With(drafter), layout, mixed_).draft_tokens(),
                9);
    }
  }
}

}  // namespace
}  // namespace anyshard::runner
