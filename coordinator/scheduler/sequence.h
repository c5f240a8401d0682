// What the scheduler is asked for and what it delivers, in token ids.

#ifndef ANYSHARD_COORDINATOR_SCHEDULER_SEQUENCE_H_
#define ANYSHARD_COORDINATOR_SCHEDULER_SEQUENCE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "anyshard/v1/step.pb.h"
#include "common/base/clock.h"
#include "common/base/range.h"
#include "coordinator/scheduler/shared_list.h"

namespace anyshard::scheduler {

// Later requests have higher ids.
enum class SequenceId : uint64_t {};

// An adapter that stays in its slot for as long as the sequence lasts.
struct AdapterInSlot {
  int slot = 0;
  std::string digest;  // Of its content, which keys the prefix cache.
};

// The weights that a sequence runs with.
struct Versions {
  std::string model;
  std::string adapter;  // Empty if it has none.
  // Of every byte of both, and of every setting that shapes an answer.
  uint64_t fingerprint = 0;
};

struct SequenceRequest {
  std::vector<int32_t> prompt;
  int max_tokens = 0;   // Zero only runs the prompt.
  v1::Sampler sampler;  // Without a history, a bias or stop ids.
  // These can be long, and a request can have thousands of sequences. Their ids
  // are in the vocabulary.
  SharedList<std::pair<int32_t, float>> bias;
  SharedList<int32_t> stop_ids;
  int min_tokens = 0;  // The stop ids cannot be drawn before this many tokens.
  int priority = 0;    // Lower runs first.
  std::string cache_salt;
  bool masked = false;  // Each draw needs a TokenMask.
  // The positions of the prompt whose states are added up. They do not come
  // from the prefix cache.
  Range pooled;

  // Each of these is about every token of the prompt, which therefore does not
  // come from the prefix cache.
  std::optional<int> prompt_logprobs;  // With this many alternatives.
  bool logits = false;
  bool trace = false;

  // For a sequence that goes on from an earlier run: what it has generated and
  // delivered, which counts towards max_tokens and leaves at least one, ...
  std::vector<int32_t> output;
  int reported = 0;  // ... the prompt tokens that have been reported on, ...
  std::optional<Versions> resumes;  // ... and the weights that it must have.

  std::optional<AdapterInSlot> adapter;  // The controller's to set.
};

// What a step added to a sequence, with one token at most. Nothing is delivered
// twice, even if it had to be computed twice.
struct SequenceUpdate {
  SequenceId id{};
  std::optional<int32_t> token;
  std::optional<v1::ScoredToken> token_score;
  v1::FinishReason finish = v1::FINISH_REASON_UNSPECIFIED;
  bool not_finite = false;  // As in v1::ChunkResult. The controller fails it.

  // For the next tokens of the prompt. Scores start with its second token.
  std::vector<v1::ScoredToken> prompt_scores;
  std::vector<float> logits;                    // [tokens, vocabulary]
  std::map<int, std::vector<uint64_t>> traces;  // By block, a hash per token.
  std::vector<double> state_sum;  // Of those that are pooled, if any.

  // As of the sequence's first step.
  TimePoint started;
  int cached_tokens = 0;
  std::shared_ptr<const Versions> versions;  // The controller's to set.
};

}  // namespace anyshard::scheduler

#endif  // ANYSHARD_COORDINATOR_SCHEDULER_SEQUENCE_H_
