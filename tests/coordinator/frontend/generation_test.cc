#include "coordinator/frontend/generation.h"

#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "common/base/queue.h"
#include "common/base/units.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace anyshard::frontend {
namespace {

struct RecordingSink final : ResponseSink {
  void Write(v1::GenerateResponse response) override {
    tokens.push_back(response.token_ids(0));
    threads.insert(std::this_thread::get_id());
  }
  void Finish(absl::Status status) override { endings.push_back(status); }

  std::vector<int32_t> tokens;
  std::set<std::thread::id> threads;
  std::vector<absl::Status> endings;
};

// The test's thread stands in for the engine's. The output thread is busy at
// first, and has room for three updates.
class GenerationTest : public testing::Test {
 protected:
  GenerationTest() {
    output_.Post([this] { gate_.Pop(); });
    std::make_shared<Generation>("id", sink_, engine_, metrics_)
        ->Prepare(
            std::vector<scheduler::SequenceRequest>(1),
            Choice::MakeAll({}, {}, model_,
                            std::vector<std::optional<chat::OutputParser>>(1)),
            output_, submissions_);
  }

  void Deliver(int32_t token,
               v1::FinishReason finish = v1::FINISH_REASON_UNSPECIFIED) {
    submissions_[0].sink(
        scheduler::SequenceUpdate{.token = token, .finish = finish});
  }
  void CatchUp() {
    Queue<bool> done;
    gate_.Push(true);
    output_.Post([&] { done.Push(true); });
    done.Pop();
  }

  weights::ServedModel model_;
  engine::Engine engine_{std::make_shared<weights::ModelWeights>(), {}};
  metrics::Metrics metrics_{metrics::MetricsOptions{.model_name = "model"}};
  const std::shared_ptr<RecordingSink> sink_ =
      std::make_shared<RecordingSink>();
  std::vector<engine::Engine::Submission> submissions_;
  Queue<bool> gate_;
  Executor output_{1, 3 * kKiB};
};

TEST_F(GenerationTest, TheEngineWaitsForNoOutput) {
  for (const int32_t token : {5, 6, 7}) Deliver(token);
  Deliver(8, v1::FINISH_REASON_LENGTH);
  EXPECT_TRUE(sink_->tokens.empty());
  CatchUp();
  EXPECT_THAT(sink_->tokens, testing::ElementsAre(5, 6, 7, 8));
  EXPECT_THAT(sink_->endings, testing::ElementsAre(absl::OkStatus()));
  EXPECT_FALSE(sink_->threads.contains(std::this_thread::get_id()));
}

TEST_F(GenerationTest, AnOverrunFailsTheRequestAndLeavesNoGap) {
  for (const int32_t token : {5, 6, 7, 8}) Deliver(token);
  CatchUp();
  Deliver(9);
  Deliver(10, v1::FINISH_REASON_LENGTH);
  CatchUp();
  EXPECT_THAT(sink_->tokens, testing::ElementsAre(5, 6, 7));
  ASSERT_EQ(sink_->endings.size(), 1U);
  EXPECT_TRUE(absl::IsResourceExhausted(sink_->endings[0]));
}

}  // namespace
}  // namespace anyshard::frontend
