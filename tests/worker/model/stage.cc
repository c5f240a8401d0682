#include "tests/worker/model/stage.h"

#include <barrier>
#include <optional>
#include <span>
#include <thread>

#include "gtest/gtest.h"
#include "tests/support/status_matchers.h"
#include "worker/model/sampler.h"

namespace anyshard::runner {

// A Collective for all ranks at once. The sampler needs only AllGather: it must
// not count on AllReduce, which may round its totals.
class Stage::Exchange final : public Collective {
 public:
  explicit Exchange(int64_t ranks) : parts_(ranks), barrier_(ranks) {}

  absl::Status AllGather(Range, const void* mine, int64_t bytes,
                         void* all) override {
    if (rank == 0) ++count;
    parts_[rank] = {static_cast<const char*>(mine), static_cast<size_t>(bytes)};
    barrier_.arrive_and_wait();
    char* next = static_cast<char*>(all);
    for (const std::span<const char> part : parts_) {
      ANYSHARD_CHECK(std::ssize(part) == bytes);
      next = std::copy(part.begin(), part.end(), next);
    }
    barrier_.arrive_and_wait();
    return absl::OkStatus();
  }
  absl::Status AllReduce(Range, DType, void*, int64_t) override {
    return absl::UnimplementedError("AllReduce");
  }
  absl::Status Send(int, const void*, int64_t) override {
    return absl::UnimplementedError("Send");
  }
  absl::Status Receive(int, void*, int64_t) override {
    return absl::UnimplementedError("Receive");
  }
  void Abort(absl::Status) override {}

  static inline thread_local size_t rank = 0;
  int count = 0;

 private:
  std::vector<std::span<const char>> parts_;
  std::barrier<> barrier_;
};

struct Stage::Rank {
  std::vector<v1::ChunkResult> Ask(const std::vector<Question>& questions) {
    std::vector<v1::ChunkResult> results(questions.size());
    std::vector<LogitRow> rows;
    for (size_t i = 0; i < questions.size(); ++i) {
      const v1::Chunk& chunk = questions[i].chunk;
      const int64_t row = std::ssize(rows);
      EXPECT_TRUE(Sampler::Accepts(chunk, model.vocabulary));
      backend->Upload(questions[i].logits.data() + held.begin,
                      sampler->logits().Rows({row, row + 1}));
      rows.push_back(
          {&chunk, chunk.has_sampler() ? LogitRow::kDraw : 0, &results[i]});
      if (row + 1 == net::kLogitRows || i + 1 == questions.size()) {
        Sampler::Answers answers;
        EXPECT_OK(sampler->Queue(rows, last_tokens, answers));
        EXPECT_OK(backend->Synchronize());
        answers.WriteResults();
        rows.clear();
      }
    }
    return results;
  }

  Range held;
  std::unique_ptr<Backend> backend;
  Workspace memory{*backend};
  model::ModelSpec model;
  v1::ShardPlan plan;
  std::optional<Sampler> sampler;
  View last_tokens;
};

Stage::Stage(const std::vector<Range>& shards,
             const std::function<std::unique_ptr<Backend>()>& make_backend)
    : exchange_(std::make_unique<Exchange>(std::ssize(shards))) {
  for (const Range held : shards) {
    Rank& rank = *ranks_.emplace_back(new Rank{held, make_backend()});
    for (const Range shard : shards) rank.model.vocabulary += shard.size();
    rank.plan.mutable_capacity()->set_slots(kSlots);
    const RankContext context = {rank.model, rank.plan, *rank.backend,
                                 *exchange_, Range{0, std::ssize(shards)}};
    rank.sampler.emplace(Sampler::Create(context, held, rank.memory).value());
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
    threads.emplace_back([&, i] {
      Exchange::rank = i;
      results[i] = ranks_[i]->Ask(questions);
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (const std::vector<v1::ChunkResult>& other : results) {
    for (size_t i = 0; i < questions.size(); ++i)
      EXPECT_EQ(other[i].SerializeAsString(),
                results[0][i].SerializeAsString());
  }
  return results[0];
}

int Stage::exchanges() const { return exchange_->count; }

}  // namespace anyshard::runner
