// Whatever else happens, a sequence gets what it would get alone.

#include <algorithm>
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

constexpr int kSeeds = 1000;
constexpr int kSequences = 24;
constexpr int kMaxEvents = 1'000'000;  // Far more than any run needs.

// How often the hard cases came up.
struct Coverage {
  int64_t preemptions = 0;
  int cache_hits = 0;
  int cancelled_midway = 0;
  int stopped = 0;
  int planned_ahead = 0;
  int restores = 0;
  int saves_planned_ahead = 0;
  int64_t preemptions_with_windows = 0;
  int hits_past_a_window = 0;
  int longer_than_a_pool = 0;
  int64_t accepted_guesses = 0;
  int64_t wrong_guesses = 0;
  int ran_ahead = 0;
  int rewinds = 0;
  int proposals = 0;
};

template <typename T>
bool StartsWith(const std::vector<T>& whole, const std::vector<T>& part) {
  return std::mismatch(part.begin(), part.end(), whole.begin(), whole.end())
             .first == part.end();
}

class Simulation {
 public:
  Simulation(int seed, bool speculates, Coverage& coverage)
      : random_(seed), speculates_(speculates), coverage_(coverage) {
    workers_.SetAdapter(0, "one");
    workers_.SetAdapter(1, "other");
    for (std::vector<int32_t>& opening : openings_) {
      while (std::ssize(opening) < options_.capacity.context_tokens())
        opening.push_back(Token());
    }
  }

  void Run() {
    const int arrival_percent = Between(1, 30);
    const int reply_percent = Between(20, 90);
    for (int event = 0; clients_.size() < kSequences || !open_.empty();
         ++event) {
      ASSERT_LT(event, kMaxEvents) << "no end in sight";
      if (clients_.size() < kSequences && Chance(arrival_percent)) Arrive();
      if (!clients_.empty() && Chance(2)) Cancel();
      if (Chance(reply_percent)) {
        Reply();
      } else if (!Plan()) {
        ASSERT_TRUE(Reply() || open_.empty()) << "deadlock";
      }
      if (testing::Test::HasFailure()) return;
    }
    while (Reply()) {
    }
    for (const auto& [id, client] : clients_) Judge(id, client);
    CheckNothingLeaked();
  }

 private:
  struct Client {
    SequenceRequest request;
    Transcript expected;
    Transcript heard;
    int cached_tokens = 0;
    bool cancelled = false;
  };

  // The standard distributions differ between libraries.
  int Between(int least, int most) {
    return least + static_cast<int>(random_() % (most - least + 1));
  }
  bool Chance(int percent) { return Between(1, 100) <= percent; }
  int32_t Token() {
    return Between(0, static_cast<int>(options_.vocabulary) - 1);
  }

  // A tight pool has little more than one sequence needs.
  void AddGroup(int window, bool tight, v1::Capacity& capacity) {
    const auto most = static_cast<int>(model::CacheGroup{window}.MostPages(
        {capacity.step_tokens(), capacity.context_tokens()}));
    v1::CacheGroup& group = *capacity.add_groups();
    group.set_window(window);
    group.set_pages(most + Between(0, tight ? 4 : 60));
  }

  SchedulerOptions RandomOptions() {
    SchedulerOptions options{.stages = Between(1, 3),
                             .vocabulary = Between(5, 40),
                             .prefix_caching = Chance(80)};
    options.ranks = options.stages + Between(0, 2);
    v1::Capacity& capacity = options.capacity;
    options.recurrent = Chance(50);
    capacity.set_context_tokens(Between(options.recurrent ? 70 : 20, 120));
    capacity.set_adapters(2);
    capacity.set_slots(Between(1, 8));
    capacity.set_step_tokens(Between(1, Chance(30) ? 4 : 100));
    const bool windows = Chance(50);
    const bool tight = Chance(options.recurrent ? 35 : 70);
    if (!windows || Chance(50)) AddGroup(0, tight, capacity);
    if (windows && Chance(30)) AddGroup(Between(41, 70), tight, capacity);
    if (windows) AddGroup(Between(1, Chance(20) ? 3 : 40), tight, capacity);
    if (options.recurrent)
      capacity.set_snapshots(Between(0, Chance(50) ? 3 : 16));
    options.spacing = {.min_gain = model::kPageTokens * (Chance(75) ? 1 : 2),
                       .answer_interval = model::kPageTokens * Between(1, 2)};
    if (speculates_) {
      options.speculation = {
          .most_guesses = Between(1, net::kMaxDraftTokens),
          .make_drafter = [this](uint64_t id) { return OracleFor(id); }};
      options.has_drafter = Chance(30);
    }
    return options;
  }

  std::unique_ptr<speculation::Drafter> OracleFor(uint64_t id) {
    constexpr int kPercentWrong[] = {0, 3, 15, 50, 100};
    return std::make_unique<Oracle>(TextOf(clients_.at(SequenceId{id})),
                                    kPercentWrong[Between(0, 4)],
                                    static_cast<int>(options_.vocabulary));
  }

  // A fresh prompt, one with a popular opening, or a conversation's next turn.
  std::vector<int32_t> RandomPrompt(int size) {
    std::vector<int32_t> prompt;
    if (!clients_.empty() && Chance(30)) {
      prompt = TextOf(clients_.at(AnyId()));
    } else if (Chance(70)) {
      prompt = openings_[Between(0, 1)];
      prompt.resize(Chance(50) ? size : Between(0, size));
    }
    while (std::ssize(prompt) < size) prompt.push_back(Token());
    prompt.resize(size);
    return prompt;
  }

  // Makes `request` repeat or continue a recent one.
  void FollowUp(SequenceRequest& request) {
    const int last = static_cast<int>(clients_.size()) - 1;
    const Client& earlier =
        clients_.at(static_cast<SequenceId>(std::max(0, last - Between(0, 3))));
    request.prompt = Chance(50) ? earlier.request.prompt : TextOf(earlier);
    request.cache_salt = earlier.request.cache_salt;
    if (Chance(80)) request.adapter = earlier.request.adapter;
    request.max_tokens =
        Between(0, options_.capacity.context_tokens() -
                       static_cast<int>(request.prompt.size()));
  }

  void Arrive() {
    const int context = options_.capacity.context_tokens();
    const int size = Between(1, Chance(50) ? context : context / 3);
    SequenceRequest request{
        .prompt = RandomPrompt(size),
        .max_tokens = Chance(40) ? context - size : Between(0, context - size),
        .priority = Chance(50) ? 0 : Between(-2, 2),
        .cache_salt = Chance(70) ? "" : "salt",
        .logits = Chance(8),
        .trace = Chance(8)};
    if (Chance(20)) {
      const int slot = Between(0, 1);
      request.adapter = {slot, workers_.Adapter(slot)};
    }
    if (!clients_.empty() && Chance(30)) FollowUp(request);
    request.sampler.set_seed(Between(0, 2));
    if (Chance(30)) request.sampler.mutable_penalties()->set_presence(1);
    if (Chance(30)) request.sampler.set_logprobs(0);
    if (Chance(20)) request.prompt_logprobs = 0;
    if (Chance(15)) request.max_tokens = 0;
    if (Chance(50)) request.stop_ids = {Token(), Token()};
    if (Chance(50)) request.min_tokens = Between(0, request.max_tokens);

    const SequenceId id{clients_.size()};
    clients_[id] = {request, RunAlone(request, options_)};
    open_.insert(id);
    scheduler_.Add(id, request);
  }

  SequenceId AnyId() { return SequenceId{random_() % clients_.size()}; }

  void Cancel() {
    const SequenceId id = AnyId();
    scheduler_.Cancel(id);
    if (open_.erase(id) == 0) return;
    clients_.at(id).cancelled = true;
    if (!clients_.at(id).heard.tokens.empty()) ++coverage_.cancelled_midway;
  }

  bool Plan() {
    const std::optional<v1::Step> step = scheduler_.PlanStep(TimePoint());
    if (!step) return false;
    for (const v1::Chunk& chunk : step->chunks()) {
      coverage_.planned_ahead += chunk.tokens().empty();
      (chunk.has_setup() ? coverage_.restores : coverage_.rewinds) +=
          chunk.has_restore_snapshot();
      coverage_.ran_ahead +=
          chunk.draft() > 0 && chunk.draft() == chunk.tokens_size();
      coverage_.proposals += chunk.proposals();
      coverage_.saves_planned_ahead +=
          chunk.tokens().empty() && chunk.has_save_snapshot();
      for (const v1::PageRun& run : chunk.pages()) {
        coverage_.hits_past_a_window += chunk.has_setup() && run.first() > 0;
        coverage_.longer_than_a_pool +=
            run.first() >= options_.capacity.groups(run.group()).pages();
      }
    }
    workers_.Run(*step);
    return true;
  }

  bool Reply() {
    std::optional<v1::StepResult> reply = workers_.TakeReply(random_());
    if (!reply) return false;
    const auto updates = scheduler_.OnResult(*std::move(reply), TimePoint());
    EXPECT_OK(updates);
    if (!updates.ok()) return false;
    for (const SequenceUpdate& update : *updates) {
      EXPECT_TRUE(open_.contains(update.id)) << "an update after the end";
      Client& client = clients_.at(update.id);
      client.heard.Append(update);
      client.cached_tokens = update.cached_tokens;
      if (update.finish != v1::FINISH_REASON_UNSPECIFIED)
        open_.erase(update.id);
    }
    return true;
  }

  static std::vector<int32_t> TextOf(const Client& client) {
    std::vector<int32_t> text = client.request.prompt;
    text.insert(text.end(), client.expected.tokens.begin(),
                client.expected.tokens.end());
    return text;
  }

  void Judge(SequenceId id, const Client& client) {
    SCOPED_TRACE(testing::Message()
                 << "sequence " << static_cast<uint64_t>(id));
    const Transcript& heard = client.heard;
    const Transcript& expected = client.expected;
    if (client.cancelled) {
      EXPECT_TRUE(StartsWith(expected.tokens, heard.tokens));
      EXPECT_TRUE(StartsWith(expected.prompt_scores, heard.prompt_scores));
      return;
    }
    EXPECT_EQ(heard.tokens, expected.tokens);
    EXPECT_EQ(heard.token_scores, expected.token_scores);
    EXPECT_EQ(heard.prompt_scores, expected.prompt_scores);
    EXPECT_EQ(heard.logits, expected.logits);
    EXPECT_EQ(heard.traces, expected.traces);
    EXPECT_EQ(heard.finish, expected.finish);
    if (heard.finish == v1::FINISH_REASON_STOP) ++coverage_.stopped;

    if (client.cached_tokens == 0) return;
    ++coverage_.cache_hits;
    EXPECT_TRUE(options_.prefix_caching);
    std::vector<int32_t> cached = client.request.prompt;
    cached.resize(client.cached_tokens);
    EXPECT_TRUE(std::any_of(clients_.begin(), clients_.end(),
                            [&](const auto& other) {
                              return other.first != id &&
                                     other.second.request.cache_salt ==
                                         client.request.cache_salt &&
                                     StartsWith(TextOf(other.second), cached);
                            }))
        << "no other sequence with its salt had these tokens";
  }

  void CheckNothingLeaked() {
    const SchedulerStats stats = scheduler_.stats();
    coverage_.preemptions += stats.preemptions;
    if (options_.capacity.groups().rbegin()->window() > 0)
      coverage_.preemptions_with_windows += stats.preemptions;
    EXPECT_EQ(stats.running, 0);
    EXPECT_EQ(stats.waiting, 0);
    EXPECT_EQ(stats.pages_in_use, 0);
    EXPECT_EQ(stats.snapshots_lent, 0);
    coverage_.accepted_guesses += stats.speculation.accepted_tokens();
    coverage_.wrong_guesses +=
        stats.speculation.draft_tokens() - stats.speculation.accepted_tokens();

    // Slots are not counted anywhere, so see how many sequences can start.
    Scheduler fresh(options_);
    for (Scheduler* scheduler : {&scheduler_, &fresh}) {
      for (uint64_t i = 0; i < kSequences; ++i)
        scheduler->Add(SequenceId{kSequences + i}, {.prompt = {0}});
      while (scheduler->PlanStep(TimePoint())) {
      }
    }
    EXPECT_EQ(scheduler_.stats().running, fresh.stats().running);
  }

  std::mt19937_64 random_;
  const bool speculates_;
  Coverage& coverage_;
  const SchedulerOptions options_ = RandomOptions();
  Scheduler scheduler_{options_};
  FakeWorkers workers_{options_};
  std::vector<int32_t> openings_[2];
  std::map<SequenceId, Client> clients_;
  std::set<SequenceId> open_;
};

Coverage Simulate(bool speculates) {
  Coverage coverage;
  for (int seed = 0; seed < kSeeds && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Simulation(seed, speculates, coverage).Run();
  }
  return coverage;
}

TEST(SchedulerPropertyTest, NoDrafterChangesATokenOrLeaksMemory) {
  const Coverage coverage = Simulate(/*speculates=*/true);
  if (HasFailure()) return;
  EXPECT_GT(coverage.accepted_guesses, 10'000);
  EXPECT_GT(coverage.wrong_guesses, 10'000);
  EXPECT_GT(coverage.ran_ahead, 1000);
  EXPECT_GT(coverage.rewinds, 1000);
  EXPECT_GT(coverage.proposals, 1000);
  EXPECT_GT(coverage.preemptions_with_windows, 100);
  EXPECT_GT(coverage.cache_hits, 100);
  EXPECT_GT(coverage.restores, 100);
  EXPECT_GT(coverage.cancelled_midway, 50);
  EXPECT_GT(coverage.stopped, 100);
}

TEST(SchedulerPropertyTest, EverySequenceGetsWhatItWouldGetAlone) {
  const Coverage coverage = Simulate(/*speculates=*/false);
  if (HasFailure()) return;
  EXPECT_EQ(coverage.accepted_guesses + coverage.wrong_guesses, 0);
  EXPECT_GT(coverage.preemptions, 100);
  EXPECT_GT(coverage.cache_hits, 100);
  EXPECT_GT(coverage.cancelled_midway, 50);
  EXPECT_GT(coverage.stopped, 100);
  EXPECT_GT(coverage.planned_ahead, 100);
  EXPECT_GT(coverage.restores, 100);
  EXPECT_GT(coverage.saves_planned_ahead, 100);
  EXPECT_GT(coverage.preemptions_with_windows, 100);
  EXPECT_GT(coverage.hits_past_a_window, 100);
  EXPECT_GT(coverage.longer_than_a_pool, 100);
}

}  // namespace
}  // namespace anyshard::scheduler
