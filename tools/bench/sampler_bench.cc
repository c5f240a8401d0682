// Times the sampling of one row of Qwen3's vocabulary, on one rank and thread.

#include <cstring>
#include <random>
#include <vector>

#include "benchmark/benchmark.h"
#include "google/protobuf/text_format.h"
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
void Sample(benchmark::State& state, const char* settings, float lead = 9) {
  constexpr float kDeviation = 2.5F;
  const std::unique_ptr<Backend> backend =
      cpu::MakeBackend({cpu::SupportedKernelSets().front()});
  runner::Workspace memory(*backend);
  Alone alone;
  model::ModelSpec model;
  model.vocabulary = kVocabulary;
  v1::ShardPlan plan;
  plan.mutable_capacity()->set_slots(1);
  runner::Sampler sampler =
      runner::Sampler::Create({model, plan, *backend, alone, {0, 1}},
                              {0, kVocabulary}, memory)
          .value();
  const View last_tokens = memory.MakeRecords<int32_t>(1).value();

  std::mt19937 random(1);
  std::normal_distribution<float> normal(0, kDeviation);
  std::vector<float> logits(kVocabulary);
  for (float& logit : logits) logit = normal(random);
  logits[kVocabulary / 2] = lead * kDeviation;
  backend->Upload(logits.data(), sampler.logits().Rows({0, 1}));

  v1::Chunk chunk;
  ANYSHARD_CHECK(google::protobuf::TextFormat::ParseFromString(
      settings, chunk.mutable_sampler()));
  while (state.KeepRunning()) {
    v1::ChunkResult result;
    const runner::LogitRow row = {&chunk, runner::LogitRow::kDraw, &result};
    runner::Sampler::Answers answers;
    ANYSHARD_CHECK(sampler.Queue({&row, 1}, last_tokens, answers).ok());
    answers.WriteResults();
  }
}

BENCHMARK_CAPTURE(Sample, greedy, "");
BENCHMARK_CAPTURE(Sample, temperature, "temperature: 1 top_p: 1");
BENCHMARK_CAPTURE(Sample, penalties, "penalties { repetition: 1.1 }");
BENCHMARK_CAPTURE(Sample, logprobs, "logprobs: 20");
BENCHMARK_CAPTURE(Sample, top_k_20_top_p_logprobs,
                  "temperature: 1 top_k: 20 top_p: 0.95 logprobs: 20");
BENCHMARK_CAPTURE(Sample, top_k_1000_top_p_logprobs,
                  "temperature: 1 top_k: 1000 top_p: 0.95 logprobs: 20");
BENCHMARK_CAPTURE(Sample, top_p, "temperature: 1 top_p: 0.95");
BENCHMARK_CAPTURE(Sample, top_p_without_a_favorite,
                  "temperature: 1 top_p: 0.95", 0);

}  // namespace
}  // namespace anyshard
