// Whole models in one process, with the real planner, scheduler and runners,
// and a thread for each rank.

#include <map>
#include <thread>

#include "common/base/random.h"
#include "common/model/dummy_weights.h"
#include "coordinator/planner/deployment.h"
#include "coordinator/scheduler/scheduler.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/reference/reference_backend.h"
#include "tests/coordinator/test_model.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/model/thread_collective.h"
#include "worker/model/runner.h"
#include "worker/process/wire.h"
#include "worker/weights/weight_store.h"

namespace anyshard::runner {
namespace {

constexpr int kWindow = 20;
constexpr int kContext = 11 * kWindow;
constexpr int kTokenIds = 67;

const std::map<std::string, const char*> kConfigs = {
    {"Windows", R"({"model_type": "mistral", "sliding_window": 20})"},
    {"SomeWindows", R"({
        "model_type": "qwen3", "use_sliding_window": true, "sliding_window": 20,
        "layer_types":
            ["sliding_attention", "full_attention", "sliding_attention"]})"},
    {"Mixture", R"({
        "model_type": "mixtral", "sliding_window": 20,
        "num_local_experts": 5, "num_experts_per_tok": 2})"},
    {"Latent", R"({
        "model_type": "deepseek_v32", "num_key_value_heads": 6,
        "q_lora_rank": 13, "kv_lora_rank": 14, "qk_nope_head_dim": 7,
        "qk_rope_head_dim": 8, "v_head_dim": 9, "first_k_dense_replace": 2,
        "index_topk": 40, "index_n_heads": 19, "index_head_dim": 10,
        "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1,
        "topk_group": 1, "n_shared_experts": 1, "moe_intermediate_size": 24})"},
    {"DeltaNet", R"({
        "model_type": "qwen3_5",
        "layer_types":
            ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2, "linear_num_value_heads": 4,
        "linear_key_head_dim": 6, "linear_value_head_dim": 5})"}};

model::ModelSpec ModelNamed(const std::string& name) {
  Json config = Json::parse(R"({
      "num_hidden_layers": 3, "hidden_size": 24, "intermediate_size": 140,
      "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8,
      "vocab_size": 67, "max_position_embeddings": 512})");
  config.update(Json::parse(kConfigs.at(name)));
  return model::DescribeModel(config).value();
}

struct Layout {
  std::vector<int> widths = {1};
  // By default a prompt is one chunk, so none of its pages is freed before use.
  int step_tokens = kContext;
  bool tight = false;  // Each pool has only what one sequence needs.
  bool reference = false;
};

// All that a sequence has been told.
struct Answer {
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
  std::vector<float> logits;
  int cached_tokens = 0;
};

void ExpectSameBits(const Answer& actual, const Answer& expected) {
  const auto bits = [](const std::vector<float>& values) {
    return std::string(reinterpret_cast<const char*>(values.data()),
                       values.size() * sizeof(float));
  };
  EXPECT_EQ(actual.tokens, expected.tokens);
  EXPECT_TRUE(bits(actual.logprobs) == bits(expected.logprobs));
  EXPECT_TRUE(bits(actual.logits) == bits(expected.logits));
}

class ThreadCluster {
 public:
  ThreadCluster(const model::ModelSpec& spec, const Layout& layout) {
    const planner::DeploymentOptions options = {
        .stage_widths = layout.widths,
        .float32 = true,
        .max_model_len = kContext,
        .max_num_seqs = 4,
        .max_num_batched_tokens = layout.step_tokens};
    planner::Deployment deployment =
        planner::PlanDeployment(spec, {}, options,
                                std::vector(options.ranks(), WorkerOn("a")))
            .value();
    for (v1::CacheGroup& group : *deployment.capacity.mutable_groups()) {
      if (!layout.tight) continue;
      group.set_pages(
          static_cast<int32_t>(model::CacheGroup{group.window()}.MostPages(
              {layout.step_tokens, kContext})));
    }
    scheduler_.emplace(scheduler::SchedulerOptions{
        .capacity = deployment.capacity,
        .stages = static_cast<int>(layout.widths.size()),
        .ranks = options.ranks(),
        .vocabulary = spec.vocabulary,
        .recurrent = deployment.capacity.snapshots() > 0});
    const auto weights = model::MakeDummyWeights(spec);
    for (v1::ShardPlan& plan : deployment.shard_plans) {
      *plan.mutable_capacity() = deployment.capacity;
      Rank& rank = *ranks_.emplace_back(new Rank{
          worker::FromWire(plan),
          layout.reference
              ? reference::MakeBackend()
              : cpu::MakeBackend({.kernels = cpu::SupportedKernelSets().front(),
                                  .threads = 1 + plan.rank() % 2,
                                  .narrow_activations = false}),
          {mail_, plan.rank()}});
      rank.runner = Runner::Load(spec, rank.plan, *weights, rank.store,
                                 *rank.backend, rank.collective)
                        .value();
    }
  }

  // Runs the requests together, to their ends.
  std::vector<Answer> Ask(
      const std::vector<scheduler::SequenceRequest>& requests) {
    const uint64_t first = next_id_;
    for (const scheduler::SequenceRequest& request : requests)
      scheduler_->Add(scheduler::SequenceId{next_id_++}, request);
    std::vector<Answer> answers(requests.size());
    while (!scheduler_->idle() && !testing::Test::HasFailure()) {
      for (const scheduler::SequenceUpdate& update : RunSteps()) {
        Answer& answer = answers[static_cast<uint64_t>(update.id) - first];
        EXPECT_FALSE(update.not_finite);
        answer.cached_tokens = update.cached_tokens;
        if (update.token) answer.tokens.push_back(*update.token);
        if (update.token_score)
          answer.logprobs.push_back(update.token_score->token().logprob());
        answer.logits.insert(answer.logits.end(), update.logits.begin(),
                             update.logits.end());
      }
    }
    return answers;
  }

  int64_t preemptions() const { return scheduler_->stats().preemptions; }
  Runner& runner(int rank) { return *ranks_[rank]->runner; }

 private:
  struct Rank {
    void Run(const std::vector<Step>& steps) {
      for (const Step& step : steps) {
        const absl::Status status = runner->Run(step, [&](StepResult result) {
          replies.push_back(worker::ToWire(std::move(result)));
        });
        EXPECT_OK(status);
        if (!status.ok()) return collective.Abort(status);
      }
    }

    ShardPlan plan;
    std::unique_ptr<Backend> backend;
    ThreadCollective collective;
    loader::WeightStore store;
    std::unique_ptr<Runner> runner;
    std::vector<v1::StepResult> replies;
  };

  // As many as the scheduler lets be in flight.
  std::vector<scheduler::SequenceUpdate> RunSteps() {
    std::vector<Step> steps;
    while (const auto step = scheduler_->PlanStep(TimePoint()))
      steps.push_back(worker::FromWire(*step));
    EXPECT_FALSE(steps.empty());
    {
      std::vector<std::jthread> threads;
      threads.reserve(ranks_.size());
      for (const std::unique_ptr<Rank>& rank : ranks_)
        threads.emplace_back([&steps, &own = *rank] { own.Run(steps); });
    }
    std::vector<scheduler::SequenceUpdate> updates;
    for (const std::unique_ptr<Rank>& rank : ranks_) {
      for (const v1::StepResult& reply : std::exchange(rank->replies, {})) {
        const auto more = scheduler_->OnResult(reply).value();
        updates.insert(updates.end(), more.begin(), more.end());
      }
    }
    return updates;
  }

  ThreadCollective::Mail mail_;
  std::optional<scheduler::Scheduler> scheduler_;
  std::vector<std::unique_ptr<Rank>> ranks_;
  uint64_t next_id_ = 0;
};

std::vector<int32_t> PromptOf(int size, uint64_t topic = 0) {
  std::vector<int32_t> prompt(size);
  for (int i = 0; i < size; ++i)
    prompt[i] = static_cast<int32_t>(Mix64((topic << 32) + i) % kTokenIds);
  return prompt;
}

// Each seed has other settings, so that a slot's stale ones would show.
scheduler::SequenceRequest Stream(std::vector<int32_t> prompt, int max_tokens,
                                  int seed) {
  scheduler::SequenceRequest request = {.prompt = std::move(prompt),
                                        .max_tokens = max_tokens};
  request.sampler.set_temperature(1);
  request.sampler.set_top_p(1);
  request.sampler.set_seed(seed);
  request.sampler.set_logprobs(0);
  if (seed % 2 == 0) request.sampler.mutable_penalties()->set_frequency(2);
  if (seed % 3 == 0) {
    request.bias = {{seed, 100.0F}};
    request.stop_ids = {seed};
    request.min_tokens = max_tokens - 3;
  }
  return request;
}

class WholeModelTest : public testing::TestWithParam<std::string> {
 protected:
  Answer LogitsOn(const Layout& layout, int tokens) const {
    return ThreadCluster(model_, layout)
        .Ask({{.prompt = PromptOf(tokens), .logits = true}})[0];
  }

  const model::ModelSpec model_ = ModelNamed(GetParam());
};
INSTANTIATE_TEST_SUITE_P(, WholeModelTest,
                         testing::Values("Windows", "SomeWindows", "Mixture",
                                         "Latent", "DeltaNet"),
                         [](const auto& test) { return test.param; });

TEST_P(WholeModelTest, LogitsHaveTheSameBitsOnEveryLayoutAndChunking) {
  const Answer expected = LogitsOn({}, kContext);
  ASSERT_EQ(expected.logits.size(), kContext * kTokenIds);
  for (const Layout& layout : std::vector<Layout>{{{1}, 1, true},
                                                  {{2, 1, 2}, 7, true},
                                                  {{3}, 33, true},
                                                  {{7}, 100, false}}) {
    SCOPED_TRACE(layout.step_tokens);
    ExpectSameBits(LogitsOn(layout, kContext), expected);
  }
}

TEST_P(WholeModelTest, ReferenceBackendAgreesWithItselfAndWithTheCpu) {
  constexpr int kTokens = 4 * kWindow;
  const Answer expected = LogitsOn({.reference = true}, kTokens);
  ExpectSameBits(LogitsOn({{3, 2}, 9, true, true}, kTokens), expected);
  const Answer cpu = LogitsOn({}, kTokens);
  ASSERT_EQ(cpu.logits.size(), kTokens * kTokenIds);
  ASSERT_EQ(expected.logits.size(), cpu.logits.size());
  for (size_t i = 0; i < cpu.logits.size(); ++i)
    ASSERT_NEAR(cpu.logits[i], expected.logits[i], 1e-4) << i;
}

TEST_P(WholeModelTest, StreamsAreTheSameAloneBatchedCachedAndPreempted) {
  const std::vector<scheduler::SequenceRequest> requests = {
      Stream(PromptOf(3, 1), 130, 2), Stream(PromptOf(5, 2), 130, 3),
      Stream(PromptOf(90), 20, 5), Stream(PromptOf(10 * kWindow), 7, 6)};
  std::vector<Answer> alone;
  alone.reserve(requests.size());
  for (const scheduler::SequenceRequest& request : requests)
    alone.push_back(ThreadCluster(model_, {}).Ask({request})[0]);
  // Its bias makes the stop id the first token that it may be.
  EXPECT_EQ(alone[1].tokens.size(), 128);

  for (const std::vector<int>& widths : {std::vector{2}, std::vector{1, 2}}) {
    SCOPED_TRACE(widths.size());
    ThreadCluster cluster(model_, {widths, 24, /*tight=*/true});
    const std::vector<Answer> together = cluster.Ask(requests);
    EXPECT_GT(cluster.preemptions(), 0);
    for (size_t i = 0; i < requests.size(); ++i)
      ExpectSameBits(together[i], alone[i]);
    const Answer again = cluster.Ask({requests.back()})[0];
    EXPECT_EQ(again.cached_tokens, 192);
    ExpectSameBits(again, alone.back());
  }
}

// The logits of the last of `chunks`, each of which is a step on one rank.
absl::StatusOr<std::string> RunChunks(const std::vector<Chunk>& chunks) {
  const model::ModelSpec spec = ModelNamed("Windows");
  ThreadCluster cluster(spec, {.step_tokens = 8, .tight = true});
  std::string logits;
  for (const Chunk& chunk : chunks) {
    RETURN_IF_ERROR(cluster.runner(0).Run(
        {.chunks = {chunk}}, [&](const StepResult& result) {
          if (result.more) logits = result.chunks[0].logits->values;
        }));
  }
  return logits;
}

TEST(SlotTableTest, ChunkMayTakeThePlaceOfEarlierTokens) {
  const auto opening = [](std::vector<int32_t> tokens) {
    return Chunk{.tokens = std::move(tokens),
                 .setup = SlotSetup(),
                 .pages = {{0, 0, {1}}}};
  };
  const Chunk next = {.position = 2, .tokens = {9}, .logits = true};
  ASSERT_OK_AND_ASSIGN(const std::string expected,
                       RunChunks({opening({1, 2}), next}));
  ASSERT_EQ(expected.size(), kTokenIds * sizeof(float));
  EXPECT_EQ(RunChunks({opening({1, 2, 3, 4, 5}), next}).value(), expected);
}

TEST(SlotTableTest, RefusesAChunkWhoseSlotLacksAnything) {
  const auto at = [](int position, std::vector<PageRun> pages) {
    return Chunk{
        .position = position, .setup = SlotSetup(), .pages = std::move(pages)};
  };
  const Chunk sound = at(35, {{0, 1, {0, 2}}});
  EXPECT_OK(RunChunks({sound, {.position = 36}}));
  for (const Chunk& wrong :
       {at(34, {{0, 1, {0, 2}}}), at(48, {{0, 1, {0, 2}}}), at(36, {}),
        at(0, {{0, 0, {3}}}), at(0, {{1, 0, {0}}}), at(0, {{0, -1, {0, 1}}}),
        at(0, {{0, 0, std::vector<int32_t>(15)}}),
        Chunk{.slot = 1, .pages = {{0, 0, {0}}}}, Chunk{.slot = 4}})
    EXPECT_THAT(RunChunks({sound, wrong}), FailsWith("does not fit the plan"));
}

}  // namespace
}  // namespace anyshard::runner
