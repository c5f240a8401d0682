// The scheduler's policies. That they never change a result is the subject of
// the property test.

#include "coordinator/scheduler/scheduler.h"

#include <algorithm>
#include <iostream>
#include <numeric>
#include <vector>

#include "tests/coordinator/fake_workers.h"
#include "tests/support/status_matchers.h"

namespace anyshard::scheduler {
namespace {

using ::testing::ElementsAre;

constexpr SequenceId kFirst{1};
constexpr SequenceId kSecond{2};
constexpr SequenceId kThird{3};

struct Sizes {
  int pages = 256;
  int slots = 4;
  int step_tokens = 64;
  int stages = 1;
  std::optional<int> snapshots;  // For a model with recurrent state.
  int window = 0;
};

SchedulerOptions OptionsOf(const Sizes& sizes) {
  SchedulerOptions options{
      .stages = sizes.stages, .ranks = sizes.stages, .vocabulary = 10'000};
  v1::CacheGroup& group = *options.capacity.add_groups();
  group.set_window(sizes.window);
  group.set_pages(sizes.pages);
  options.capacity.set_slots(sizes.slots);
  options.capacity.set_step_tokens(sizes.step_tokens);
  options.capacity.set_context_tokens(
      sizes.window > 0 ? 100 * sizes.window : sizes.pages * model::kPageTokens);
  options.recurrent = sizes.snapshots.has_value();
  options.capacity.set_snapshots(sizes.snapshots.value_or(0));
  return options;
}

std::vector<int32_t> Counting(int32_t first, int size) {
  std::vector<int32_t> tokens(size);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

std::vector<int32_t> operator+(std::vector<int32_t> first,
                               const std::vector<int32_t>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

struct Rig {
  explicit Rig(const Sizes& sizes)
      : scheduler(OptionsOf(sizes)), workers(OptionsOf(sizes)) {}

  // Sends a step if there is one, and returns how many tokens each chunk names.
  std::vector<int> Plan() {
    std::vector<int> sizes;
    if (const auto step = scheduler.PlanStep(TimePoint())) {
      workers.Run(*step);
      for (const v1::Chunk& chunk : step->chunks()) {
        sizes.push_back(chunk.tokens_size());
        saves += chunk.has_save_snapshot();
      }
    }
    return sizes;
  }

  void Collect() {
    while (const auto reply = workers.TakeReply()) {
      ASSERT_OK_AND_ASSIGN(const auto updates,
                           scheduler.OnResult(*reply, TimePoint()));
      for (const SequenceUpdate& update : updates) {
        if (update.token) answer.push_back(*update.token);
        if (update.finish == v1::FINISH_REASON_UNSPECIFIED) continue;
        finished.push_back(update.id);
        cached_tokens.push_back(update.cached_tokens);
      }
    }
  }

  void Drain() {
    while (!Plan().empty()) Collect();
  }

  // Runs a sequence by itself, and returns how much of it was cached.
  int Ask(std::vector<int32_t> prompt, int max_tokens = 1) {
    answer.clear();
    scheduler.Add(SequenceId{finished.size()},
                  {.prompt = std::move(prompt), .max_tokens = max_tokens});
    Drain();
    return cached_tokens.back();
  }

  Scheduler scheduler;
  FakeWorkers workers;
  std::vector<SequenceId> finished;
  std::vector<int> cached_tokens;  // Of those.
  std::vector<int32_t> answer;
  int saves = 0;
};

TEST(SchedulerTest, LongPromptDoesNotStallAStream) {
  Rig rig({});
  rig.scheduler.Add(kFirst, {.prompt = {1}, .max_tokens = 10});
  rig.Plan();
  rig.Collect();
  rig.scheduler.Add(kSecond, {.prompt = Counting(0, 100), .priority = -1});
  EXPECT_THAT(rig.Plan(), ElementsAre(1, 63));
  rig.Collect();
  EXPECT_THAT(rig.Plan(), ElementsAre(1, 37));
}

TEST(SchedulerTest, OneStageDecodesWithoutWaitingForTheLastToken) {
  Rig rig({});
  rig.scheduler.Add(kFirst, {.prompt = {1, 2, 3}, .max_tokens = 10});
  EXPECT_THAT(rig.Plan(), ElementsAre(3));
  EXPECT_THAT(rig.Plan(), ElementsAre(0));
  EXPECT_THAT(rig.Plan(), ElementsAre());
}

TEST(SchedulerTest, OnePromptOccupiesEveryStage) {
  Rig rig({.step_tokens = 600, .stages = 3});
  rig.scheduler.Add(kFirst, {.prompt = Counting(0, 600), .max_tokens = 10});
  for (int stage = 0; stage < 3; ++stage)
    EXPECT_THAT(rig.Plan(), ElementsAre(200));
  EXPECT_THAT(rig.Plan(), ElementsAre());
}

TEST(SchedulerTest, PriorityComesBeforeArrival) {
  Rig rig({.slots = 1});
  rig.scheduler.Add(kFirst, {.prompt = {1}, .max_tokens = 3});
  rig.scheduler.Add(kSecond, {.prompt = {1}, .max_tokens = 3});
  rig.scheduler.Add(kThird, {.prompt = {1}, .max_tokens = 3, .priority = -1});
  rig.Drain();
  EXPECT_THAT(rig.finished, ElementsAre(kThird, kFirst, kSecond));
}

TEST(SchedulerTest, LeastUrgentSequenceIsPreempted) {
  Rig rig({.pages = 4});
  rig.scheduler.Add(kFirst, {.prompt = {1}, .max_tokens = 60});
  rig.Plan();
  rig.Collect();
  rig.scheduler.Add(kSecond, {.prompt = {2}, .max_tokens = 60, .priority = -1});
  rig.Drain();
  EXPECT_EQ(rig.scheduler.stats().preemptions, 1);
  EXPECT_THAT(rig.finished, ElementsAre(kSecond, kFirst));
}

TEST(SchedulerTest, PromptsShareAPrefixWithinOneStepIfTheirSaltsAgree) {
  Rig rig({.step_tokens = 200});
  const std::vector<int32_t> prompt = Counting(0, 40);
  rig.scheduler.Add(kFirst, {.prompt = prompt, .max_tokens = 1});
  rig.scheduler.Add(kSecond, {.prompt = prompt, .max_tokens = 1});
  rig.scheduler.Add(kThird,
                    {.prompt = prompt, .max_tokens = 1, .cache_salt = "other"});
  EXPECT_THAT(rig.Plan(), ElementsAre(40, 8, 40));
  rig.Collect();
  EXPECT_THAT(rig.cached_tokens, ElementsAre(0, 32, 0));
}

TEST(SchedulerTest, CancelledSequenceKeepsItsPagesUntilItsStepRetires) {
  Rig rig({});
  rig.scheduler.Add(kFirst, {.prompt = Counting(0, 40), .max_tokens = 1});
  rig.Plan();
  rig.scheduler.Cancel(kFirst);
  EXPECT_EQ(rig.scheduler.stats().pages_in_use, 3);
  EXPECT_EQ(rig.scheduler.stats().cache_usage, 3.0 / 256);
  rig.Collect();
  EXPECT_EQ(rig.scheduler.stats().pages_in_use, 0);
  EXPECT_THAT(rig.finished, ElementsAre());
}

TEST(SchedulerTest, DecodeStepOf256LongStreamsIsUnder16KiB) {
  constexpr int kStreams = 256, kTokens = 8000, kPages = 512;
  for (const int stages : {1, 2}) {
    SchedulerOptions options = OptionsOf({.pages = kStreams * kPages,
                                          .slots = kStreams,
                                          .step_tokens = 1 << 22,
                                          .stages = stages});
    options.vocabulary = 150'000;
    options.capacity.set_context_tokens(kPages * model::kPageTokens);
    Scheduler scheduler(options);
    for (uint64_t i = 0; i < kStreams; ++i) {
      SequenceRequest request = {
          .prompt = Counting(static_cast<int32_t>(i), kTokens),
          .max_tokens = 100,
          .bias = SharedList(std::vector<std::pair<int32_t, float>>{{7, 1}}),
          .stop_ids = {1, 2},
          .min_tokens = 100};
      request.sampler.mutable_penalties()->set_repetition(1.1F);
      request.sampler.set_seed(~i);
      scheduler.Add(SequenceId{i}, std::move(request));
    }
    // The streams keep in step, so they all start a page at once.
    size_t least = SIZE_MAX, most = 0;
    for (int round = 0; round < 40; ++round) {
      v1::CoordinatorMessage message;
      const v1::Step& step = *message.mutable_step() =
          scheduler.PlanStep(TimePoint()).value();
      v1::StepResult reply;
      reply.set_step_id(step.id());
      for (int i = 0; i < step.chunks_size(); ++i) {
        v1::ChunkResult& result = *reply.add_chunks();
        result.set_chunk(i);
        result.add_tokens(149'999);
      }
      ASSERT_OK(scheduler.OnResult(reply, TimePoint()));
      if (round == 0) continue;
      ASSERT_EQ(step.chunks_size(), kStreams / stages);
      least = std::min(least, message.ByteSizeLong());
      most = std::max(most, message.ByteSizeLong());
    }
    std::cout << stages << " stages: " << least << " to " << most << " bytes\n";
    EXPECT_LT(most, 16 << 10);
  }
}

TEST(WindowSchedulerTest, SequenceHoldsItsWindowAndOneChunk) {
  Rig rig({.step_tokens = 32, .window = 64});
  rig.scheduler.Add(kFirst, {.prompt = Counting(0, 640), .max_tokens = 640});
  int most = 0;
  while (!rig.Plan().empty()) {
    most = std::max(most, rig.scheduler.stats().pages_in_use);
    rig.Collect();
  }
  EXPECT_EQ(rig.answer.size(), 640);
  EXPECT_THAT(most, testing::AllOf(testing::Ge(4), testing::Le(7)));
}

TEST(WindowSchedulerTest, PrefixHitsThoughItsStartIsGone) {
  Rig rig({.pages = 8, .step_tokens = 32, .window = 64});
  EXPECT_EQ(rig.Ask(Counting(0, 650)), 0);
  EXPECT_EQ(rig.Ask(Counting(0, 660)), 640);
  EXPECT_EQ(rig.Ask(Counting(0, 320)), 0);
}

TEST(WindowSchedulerTest, SharedOpeningHitsAfterTheWindowHasLeftIt) {
  Rig rig({.window = 64});
  rig.Ask(Counting(0, 200) + Counting(1000, 300));
  EXPECT_EQ(rig.Ask(Counting(0, 200) + Counting(2000, 300)), 192);
}

TEST(RecurrentSchedulerTest, SamePromptHitsForOneCopy) {
  Rig rig({.snapshots = 4});
  EXPECT_EQ(rig.Ask(Counting(0, 300)), 0);
  EXPECT_EQ(rig.Ask(Counting(0, 300)), 288);
  EXPECT_EQ(rig.Ask(Counting(0, 300)), 288);
  EXPECT_EQ(rig.saves, 1);
}

TEST(RecurrentSchedulerTest, WithoutSnapshotsNothingHitsAndNoPromptIsCut) {
  Rig rig({.step_tokens = 512, .snapshots = 0});
  rig.Ask(Counting(0, 300));
  rig.scheduler.Add(kFirst, {.prompt = Counting(0, 300), .max_tokens = 1});
  EXPECT_THAT(rig.Plan(), ElementsAre(300));
}

TEST(RecurrentSchedulerTest, ShortPromptCostsNoStepAndNoCopy) {
  Rig rig({.snapshots = 4});
  rig.scheduler.Add(kFirst, {.prompt = Counting(0, 60), .max_tokens = 1});
  EXPECT_THAT(rig.Plan(), ElementsAre(60));
  EXPECT_EQ(rig.saves, 0);
}

TEST(RecurrentSchedulerTest, ChoicesComputeTheirPromptOnce) {
  Rig rig({.step_tokens = 512, .snapshots = 1});
  for (const SequenceId id : {kFirst, kSecond, kThird})
    rig.scheduler.Add(id, {.prompt = Counting(0, 140), .max_tokens = 1});
  EXPECT_THAT(rig.Plan(), ElementsAre(128));
  EXPECT_THAT(rig.Plan(), ElementsAre(12, 12, 12));
  EXPECT_EQ(rig.saves, 1);
}

TEST(RecurrentSchedulerTest, NextTurnHitsThoughItsTemplateDropsTheReasoning) {
  Rig rig({.snapshots = 4});
  // The opening of the reasoning straddles the end of a page.
  rig.Ask(Counting(0, 318) + Counting(9000, 4), 40);
  EXPECT_EQ(rig.Ask(Counting(0, 318) + Counting(5000, 100)), 304);
}

TEST(RecurrentSchedulerTest, OneSnapshotTrailsALongAnswer) {
  Rig rig({.snapshots = 4});
  rig.Ask(Counting(0, 100), 900);
  EXPECT_EQ(rig.scheduler.stats().snapshots_cached, 2);
  rig.saves = 0;
  EXPECT_EQ(rig.Ask(Counting(0, 100) + rig.answer + Counting(0, 200)), 768);
  EXPECT_EQ(rig.saves, 1) << "the end of the last turn is no fork";
}

TEST(RecurrentSchedulerTest, SystemPromptHitsOnceItIsSeenToBeShared) {
  Rig rig({.pages = 4096, .snapshots = 2});
  const std::vector<int32_t> system = Counting(0, 500);
  EXPECT_EQ(rig.Ask(system + Counting(1000, 40)), 0);
  EXPECT_EQ(rig.Ask(system + Counting(2000, 40)), 0);
  EXPECT_EQ(rig.Ask(system + Counting(3000, 40)), 496);
  for (int other = 1; other < 10; ++other) rig.Ask(Counting(other, 100));
  EXPECT_EQ(rig.Ask(system + Counting(4000, 40)), 496);
}

TEST(RecurrentSchedulerTest, PromptsThatArriveTogetherShareTheirOpening) {
  Rig rig({.snapshots = 4});
  int32_t question = 0;
  for (const SequenceId id : {kFirst, kSecond, kThird})
    rig.scheduler.Add(
        id, {.prompt = Counting(0, 500) + Counting(question += 1000, 100),
             .max_tokens = 1});
  rig.Drain();
  EXPECT_THAT(rig.cached_tokens, ElementsAre(0, 496, 496));
}

TEST(RecurrentSchedulerTest, SnapshotWhosePagesAreGoneDoesNotHit) {
  Rig rig({.pages = 16, .snapshots = 4});
  rig.Ask(Counting(0, 200));
  rig.Ask(Counting(1000, 200));
  EXPECT_EQ(rig.Ask(Counting(0, 200)), 0);
}

// What the scheduler says to a true reply that `spoil` has changed.
absl::Status Verdict(void (*spoil)(v1::StepResult&)) {
  Rig rig({});
  rig.scheduler.Add(kFirst, {.prompt = {1}, .max_tokens = 1});
  rig.Plan();
  v1::StepResult reply = rig.workers.TakeReply().value();
  spoil(reply);
  return rig.scheduler.OnResult(reply, TimePoint()).status();
}

TEST(SchedulerTest, RefusesRepliesThatDoNotAnswerTheStep) {
  EXPECT_OK(Verdict([](auto&) {}));
  EXPECT_THAT(Verdict([](auto& reply) { reply.set_step_id(0); }),
              FailsWith("not in flight"));
  EXPECT_THAT(Verdict([](auto& reply) { reply.set_step_id(2); }),
              FailsWith("not in flight"));
  EXPECT_THAT(Verdict([](auto& reply) { reply.add_chunks()->set_chunk(1); }),
              FailsWith("chunk that does not exist"));
  EXPECT_THAT(Verdict([](auto& reply) { reply.clear_chunks(); }),
              FailsWith("no valid token"));
  EXPECT_THAT(Verdict([](auto& reply) {
                reply.mutable_chunks(0)->set_tokens(0, 10'000);
              }),
              FailsWith("no valid token"));
}

}  // namespace
}  // namespace anyshard::scheduler
