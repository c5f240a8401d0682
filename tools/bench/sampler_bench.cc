// Times the sampling of one row of Qwen3's vocabulary, on one rank and thread.

#include <cstring>
#include <random>
#include <vector>

#include "benchmark/benchmark.h"
#include "kernels/cpu/cpu_backend.h"
#include "worker/model/sampler.h"

namespace anyshard {
namespace {

constexpr int64_t kVocabulary = 151936;

class Alone final : public Collective {
 public:
  absl::Status AllGather(Range, const void* mine, int64_t bytes,
                         void* all) override {
    std::memcpy(all, mine, bytes);
    return absl::OkStatus();
  }
  absl::Status AllReduce(Range, DType, void*, int64_t) override {
    return absl::OkStatus();
  }
  absl::Status Send(int, const void*, int64_t) override {
    return absl::UnimplementedError("Send");
  }
  absl::Status Receive(int, void*, int64_t) override {
    return absl::UnimplementedError("Receive");
  }
  void Abort(absl::Status) override {}
};

// Logits are normal, with one of them `lead` standard deviations above the
// mean.
void Sample(benchmark::State& state, const runner::SamplingParams& sampling,
            float lead = 9) {
  constexpr float kDeviation = 2.5F;
  const std::unique_ptr<Backend> backend =
      cpu::MakeBackend({cpu::SupportedKernelSets().front()});
  runner::Workspace memory(*backend);
  Alone alone;
  model::ModelSpec model;
  model.vocabulary = kVocabulary;
  const runner::ShardPlan plan = {.capacity = {.slots = 1}};
  runner::Sampler sampler =
      runner::Sampler::Create({model, plan, *backend, alone, {0, 1}},
                              {0, kVocabulary}, /*slots=*/1, memory)
          .value();
  const View last_tokens = memory.MakeRecords<int32_t>(1).value();

  std::mt19937 random(1);
  std::normal_distribution<float> normal(0, kDeviation);
  std::vector<float> logits(kVocabulary);
  for (float& logit : logits) logit = normal(random);
  logits[kVocabulary / 2] = lead * kDeviation;
  backend->Upload(logits.data(), sampler.logits().Rows({0, 1}));

  const runner::Chunk chunk;
  while (state.KeepRunning()) {
    runner::ChunkResult result;
    const runner::LogitRow row = {&chunk, 0, &sampling, &result};
    runner::Sampler::Answers answers;
    ANYSHARD_CHECK(sampler.Queue({&row, 1}, last_tokens, answers).ok());
    answers.WriteResults();
  }
}

BENCHMARK_CAPTURE(Sample, greedy, {});
BENCHMARK_CAPTURE(Sample, temperature, {.temperature = 1});
BENCHMARK_CAPTURE(Sample, penalties,
                  {.penalties = runner::Penalties{.repetition = 1.1F}});
BENCHMARK_CAPTURE(Sample, logprobs, {.logprobs = 20});
BENCHMARK_CAPTURE(
    Sample, top_k_20_top_p_logprobs,
    {.temperature = 1, .top_k = 20, .top_p = 0.95F, .logprobs = 20});
BENCHMARK_CAPTURE(
    Sample, top_k_1000_top_p_logprobs,
    {.temperature = 1, .top_k = 1000, .top_p = 0.95F, .logprobs = 20});
BENCHMARK_CAPTURE(Sample, top_p, {.temperature = 1, .top_p = 0.95F});
BENCHMARK_CAPTURE(Sample, top_p_without_a_favorite,
                  {.temperature = 1, .top_p = 0.95F}, 0);

}  // namespace
}  // namespace anyshard
