// How masks follow their steps, and what a step does about one that is late.

#include "coordinator/scheduler/token_masks.h"

#include <chrono>
#include <deque>
#include <iterator>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <vector>

#include "coordinator/scheduler/scheduler.h"
#include "tests/coordinator/fake_workers.h"
#include "tests/support/status_matchers.h"

namespace anyshard::scheduler {
namespace {

using std::chrono::milliseconds;

TEST(TokenMasksTest, ARankGetsOnlyTheWordsOfItsTokens) {
  const StepMasks masks = {7, {{2, {0x61616161, 0x62626262, 0x63636363}}, {5}}};
  const v1::StepMasks part = masks.PartFor({40, 65});
  ASSERT_EQ(part.masks_size(), 2);
  EXPECT_EQ(part.masks(0).words(), "bbbbcccc");
  EXPECT_EQ(part.masks(1).chunk(), 5);
  EXPECT_FALSE(part.masks(1).has_words());
}

// Workers that wait for masks, and sources that take their time. The toy model
// draws without regard to a mask, so a mask only names the place that it is
// for, and a draw under any other is spoiled.
class MaskedRig {
 public:
  MaskedRig(int stages, bool recurrent, bool speculates = false)
      : options_(Options(stages, recurrent, speculates)),
        scheduler_(options_),
        workers_(options_) {}

  void Add(SequenceId id, int prompt_size, bool masked) {
    SequenceRequest request = {
        .prompt = std::vector<int32_t>(prompt_size, static_cast<int32_t>(id)),
        .max_tokens = 60,
        .masked = masked};
    request.sampler.mutable_penalties()->set_presence(1);
    Stream& stream = streams_[id] = {.prompt_size = prompt_size,
                                     .expected = RunAlone(request, options_),
                                     .text = request.prompt};
    std::ranges::copy(stream.expected.tokens, std::back_inserter(stream.text));
    scheduler_.Add(id, std::move(request));
  }

  // `delay` says how long the next mask of a sequence takes.
  template <typename Delay>
  void Run(Delay delay) {
    for (; !scheduler_.idle(); now_ += milliseconds(1)) {
      ASSERT_LT(now_ - TimePoint(), std::chrono::minutes(10));
      while (!due_.empty() && due_.begin()->first <= now_) {
        const MaskQuery query = due_.extract(due_.begin()).mapped();
        scheduler_.OnMasks(query, AnswerTo(query), now_);
      }
      while (std::optional<v1::Step> step = scheduler_.PlanStep(now_))
        steps_.push_back(*std::move(step));
      MaskWork work = scheduler_.PlanMasks(now_);
      masks_.insert(masks_.end(), work.masks.begin(), work.masks.end());
      for (const MaskQuery& query : work.queries) {
        Stream& stream = streams_[query.id];
        stream.told.resize(query.kept);
        stream.told.insert(stream.told.end(), query.tokens.begin(),
                           query.tokens.end());
        ASSERT_EQ(stream.told, stream.got.tokens);
        due_.emplace(now_ + delay(query.id), query);
      }
      ASSERT_NO_FATAL_FAILURE(RunStep());
    }
    for (const auto& [id, stream] : streams_)
      EXPECT_EQ(stream.got.tokens, stream.expected.tokens);
  }

  Clock::duration EndOf(SequenceId id) const {
    return streams_.at(id).ended - TimePoint();
  }
  int64_t preemptions() const { return scheduler_.stats().preemptions; }
  int64_t accepted() const {
    return scheduler_.stats().speculation.accepted_tokens();
  }

 private:
  struct Stream {
    int prompt_size = 0;
    Transcript expected, got;
    std::vector<int32_t> text, told;
    TimePoint ended;
  };

  // The masks of a draft sometimes end early, though it is right.
  MaskAnswer AnswerTo(const MaskQuery& query) {
    const int first = streams_[query.id].prompt_size + query.output_size();
    MaskAnswer answer;
    for (int at = first; at <= first + std::ssize(query.draft); ++at) {
      if (at > first && at % 11 == 0) break;
      answer.masks.push_back({static_cast<uint32_t>(at)});
    }
    return answer;
  }

  SchedulerOptions Options(int stages, bool recurrent, bool speculates) {
    SchedulerOptions options{.stages = stages,
                             .ranks = stages,
                             .vocabulary = 1000,
                             .recurrent = recurrent};
    options.capacity.add_groups()->set_pages(64);
    options.capacity.set_slots(4);
    options.capacity.set_step_tokens(32);
    options.capacity.set_context_tokens(256);
    options.capacity.set_snapshots(recurrent ? 8 : 0);
    if (speculates) {
      options.speculation.emplace().make_drafter = [this](uint64_t id) {
        return std::make_unique<Oracle>(streams_.at(SequenceId{id}).text, 10,
                                        1000);
      };
    }
    return options;
  }

  void RunStep() {
    if (steps_.empty()) return;
    const v1::Step& step = steps_.front();
    std::map<int, int> masks;               // By chunk.
    std::set<std::pair<int, int>> spoiled;  // Chunks and their draws.
    if (std::ranges::any_of(step.chunks(), &v1::Chunk::masked)) {
      if (masks_.empty()) return;
      ASSERT_EQ(masks_.front().step_id, step.id());
      for (const auto& [index, mask] : masks_.front().entries) {
        const v1::Chunk& chunk = step.chunks(index);
        const int draw = masks[index]++;
        const int at = chunk.position() + std::max(1, chunk.tokens_size()) -
                       chunk.draft() + draw;
        if (mask.empty() || *mask.begin() != static_cast<uint32_t>(at))
          spoiled.emplace(index, draw);
      }
      masks_.pop_front();
    }
    workers_.Run(step, masks);
    steps_.pop_front();
    while (std::optional<v1::StepResult> reply = workers_.TakeReply()) {
      for (v1::ChunkResult& chunk : *reply->mutable_chunks()) {
        for (int i = 0; i < chunk.tokens_size(); ++i) {
          if (spoiled.contains({chunk.chunk(), i}))
            chunk.set_tokens(i, (chunk.tokens(i) + 1) % 1000);
        }
      }
      ASSERT_OK_AND_ASSIGN(const auto updates,
                           scheduler_.OnResult(*reply, now_));
      for (const SequenceUpdate& update : updates) {
        streams_[update.id].got.Append(update);
        streams_[update.id].ended = now_;
      }
    }
  }

  const SchedulerOptions options_;
  Scheduler scheduler_;
  FakeWorkers workers_;
  TimePoint now_;
  std::map<SequenceId, Stream> streams_;
  std::deque<v1::Step> steps_;
  std::deque<StepMasks> masks_;
  std::multimap<TimePoint, MaskQuery> due_;
};

TEST(TokenMasksTest, NoDelayChangesAToken) {
  int64_t preemptions = 0;
  int64_t accepted = 0;
  for (int seed = 0; seed < 36; ++seed) {
    std::mt19937 random(seed);
    MaskedRig rig(1 + seed % 3, seed % 2 == 1, /*speculates=*/seed >= 12);
    for (uint64_t id = 1; id <= 6; ++id)
      rig.Add(SequenceId{id}, 1 + static_cast<int>(random() % 90), id != 3);
    rig.Run([&](SequenceId) {
      return milliseconds(random() % 40 == 0 ? 300 : random() % 4);
    });
    preemptions += rig.preemptions();
    accepted += rig.accepted();
  }
  EXPECT_GT(accepted, 1000);
  EXPECT_GT(preemptions, 0);
}

TEST(TokenMasksTest, SlowMasksHoldUpOtherStreamsOnlyOnce) {
  constexpr SequenceId kSlow{1}, kOther{2};
  for (const int slow : {60, 500}) {
    MaskedRig rig(1, false);
    rig.Add(kSlow, 5, true);
    rig.Add(kOther, 5, true);
    rig.Run(
        [&](SequenceId id) { return milliseconds(id == kSlow ? slow : 1); });
    EXPECT_LT(rig.EndOf(kOther), milliseconds(400));
    EXPECT_EQ(rig.preemptions(), slow == 500 ? 1 : 0);
  }
}

}  // namespace
}  // namespace anyshard::scheduler
