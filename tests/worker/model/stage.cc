#include "tests/worker/model/stage.h"

#include <optional>
#include <thread>

#include "gtest/gtest.h"
#include "tests/support/status_matchers.h"
#include "worker/model/sampler.h"
#include "worker/process/wire.h"

namespace anyshard::runner {

struct Stage::Rank {
  std::vector<v1::ChunkResult> Ask(const std::vector<Question>& questions) {
    std::vector<Chunk> chunks(questions.size());
    std::vector<ChunkResult> results(questions.size());
    std::vector<LogitRow> rows;
    for (size_t i = 0; i < questions.size(); ++i) {
      const Chunk& chunk = chunks[i] = worker::FromWire(questions[i].chunk);
      const int64_t row = std::ssize(rows);
      EXPECT_TRUE(Sampler::Accepts(chunk, model.vocabulary));
      if (questions[i].chunk.setup().sampler().has_history())
        sampler->SetHistory(chunk.slot, chunk.setup->history);
      backend->Upload(questions[i].logits.data() + held.begin,
                      sampler->logits().Rows({row, row + 1}));
      rows.push_back({&chunk, 0,
                      chunk.draws ? &chunk.setup->settings.sampling : nullptr,
                      &results[i]});
      if (row + 1 == net::kMinLogitRows || i + 1 == questions.size()) {
        Sampler::Answers answers;
        EXPECT_OK(sampler->Queue(rows, last_tokens, answers));
        EXPECT_OK(backend->Synchronize());
        answers.WriteResults();
        rows.clear();
      }
    }
    // The sampler must not count on a reduction, which may round its totals.
    EXPECT_EQ(collective.reductions(), 0);
    std::vector<v1::ChunkResult> messages;
    messages.reserve(results.size());
    for (const ChunkResult& result : results)
      messages.push_back(worker::ToWire(result));
    return messages;
  }

  Range held;
  std::unique_ptr<Backend> backend;
  ThreadCollective collective;
  Workspace memory{*backend};
  model::ModelSpec model;
  ShardPlan plan = {.capacity = {.slots = kSlots}};
  std::optional<Sampler> sampler;
  View last_tokens;
};

Stage::Stage(const std::vector<Range>& shards,
             const std::function<std::unique_ptr<Backend>()>& make_backend) {
  for (const Range held : shards) {
    const auto index = static_cast<int>(ranks_.size());
    Rank& rank =
        *ranks_.emplace_back(new Rank{held, make_backend(), {mail_, index}});
    for (const Range shard : shards) rank.model.vocabulary += shard.size();
    const RankContext context = {rank.model, rank.plan, *rank.backend,
                                 rank.collective, Range{0, std::ssize(shards)}};
    rank.sampler.emplace(
        Sampler::Create(context, held, kSlots, rank.memory).value());
    rank.last_tokens = rank.memory.MakeRecords<int32_t>(kSlots).value();
  }
}

Stage::~Stage() = default;

std::vector<v1::ChunkResult> Stage::Ask(
    const std::vector<Question>& questions) {
  std::vector<std::vector<v1::ChunkResult>> results(ranks_.size());
  std::vector<std::thread> threads;
  threads.reserve(ranks_.size());
  for (size_t i = 0; i < ranks_.size(); ++i) {
    threads.emplace_back([&, i] { results[i] = ranks_[i]->Ask(questions); });
  }
  for (std::thread& thread : threads) thread.join();
  for (const std::vector<v1::ChunkResult>& other : results) {
    for (size_t i = 0; i < questions.size(); ++i)
      EXPECT_EQ(other[i].SerializeAsString(),
                results[0][i].SerializeAsString());
  }
  return results[0];
}

int Stage::exchanges() const { return ranks_.front()->collective.gathers(); }

}  // namespace anyshard::runner
