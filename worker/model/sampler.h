#ifndef ANYSHARD_WORKER_MODEL_SAMPLER_H_
#define ANYSHARD_WORKER_MODEL_SAMPLER_H_

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/net/limits.h"
#include "worker/model/batch.h"
#include "worker/model/step.h"
#include "worker/model/workspace.h"

namespace anyshard::runner {

// What is wanted of the logits after one token of a chunk: a draw, or else the
// score of that token's target.
struct LogitRow {
  const Chunk* chunk;
  int token;                       // An index into the chunk.
  const SamplingParams* sampling;  // Null unless it draws.
  ChunkResult* result;
  // This rank's words of the tokens that it may draw. Null allows all.
  Mask mask;
  // The guesses that the row before it, and those before that, must draw for
  // this draw to stand.
  std::span<const int32_t> draft;
  bool abandoned = false;  // It does not stand in any case.

  bool draws() const { return sampling != nullptr; }
  int64_t position() const { return int64_t{chunk->position} + token; }
};

// Draws and scores tokens from logits whose columns are spread over a stage.
// Ranks exchange a few candidates or a small histogram, never the logits, and
// all get equal results. Which operations and exchanges take place follows from
// the rows alone, so the host need not wait for the device in between.
class Sampler {
 public:
  // `held` is this rank's part of the vocabulary. Only the first `slots` can
  // have penalties.
  static absl::StatusOr<Sampler> Create(const RankContext& rank, Range held,
                                        int64_t slots, Workspace& memory);

  // Whether the ids and counts in a chunk's setup and targets are in range.
  // Settings that are out of range are clamped instead.
  static bool Accepts(const Chunk& chunk, int64_t vocabulary);

  // Comes before the first draw of a sequence with penalties.
  void SetHistory(int32_t slot, const History& history);

  // Where Queue expects the logits: [Capacity::logit_rows, held].
  View logits() const { return logits_.values.Rows({0, room()}); }

  // What the device says of some rows, once the back end has been synchronized.
  struct Answers {
    std::span<const LogitRow> rows;
    std::vector<ListQuery> scores;
    std::vector<int32_t> tokens;
    std::vector<Candidate> candidates;  // For the tokens, rank after rank.
    std::vector<TokenKey> lists;
    std::vector<Tally> tallies;

    // Adds to the results of the rows, in order.
    void WriteResults() const;

   private:
    bool IsDrawFinite(size_t draw) const;
    // Notes in `result` if it is not finite.
    ScoredToken Score(int64_t query, ChunkResult& result) const;
  };

  // Queues the work for `rows`, which notes drawn tokens in `last_tokens`.
  // Their chunks must be accepted ones, and all draws of a slot must come
  // together, as those of one draft.
  // Borrows `rows`, and the device will write to `answers`.
  absl::Status Queue(std::span<const LogitRow> rows, View last_tokens,
                     Answers& answers);

 private:
  // Each of these has an entry for each row that it concerns.
  struct Work {
    std::vector<Draw> draws;
    std::vector<Filter> filters;
    std::vector<ListQuery> scores;
  };

  explicit Sampler(const RankContext& rank) : rank_(rank) {}

  int64_t room() const { return rank_.plan.capacity.logit_rows; }
  Work PlanWork(std::span<const LogitRow> rows) const;

  void Adjust(std::span<const LogitRow> rows);
  absl::StatusOr<View> SettleFilters(const std::vector<Filter>& filters);
  absl::Status DrawTokens(const Work& work, View last_tokens, Answers& answers);
  absl::StatusOr<View> MakeLists(const std::vector<ListQuery>& queries);
  // Room for what this rank sends in the next exchange.
  template <typename T>
  View Own(int64_t rows, int64_t per_row = 1) const;
  absl::StatusOr<View> Gather(View own);

  RankContext rank_;
  // Scores need the raw logits, so row i is adjusted into row room() + i.
  LogitShard logits_;
  View seen_;
  View biases_;
  View masks_;
  View adjustments_;
  View filters_;
  View draws_;
  View drawn_;
  View queries_;
  View lists_;
  View own_;
  View gathered_;
};

}  // namespace anyshard::runner

#endif  // ANYSHARD_WORKER_MODEL_SAMPLER_H_
