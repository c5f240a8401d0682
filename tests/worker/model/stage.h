#ifndef ANYSHARD_TESTS_WORKER_MODEL_STAGE_H_
#define ANYSHARD_TESTS_WORKER_MODEL_STAGE_H_

#include <functional>
#include <memory>
#include <vector>

#include "anyshard/v1/step.pb.h"
#include "common/base/range.h"
#include "kernels/backend.h"
#include "tests/worker/model/thread_collective.h"

namespace anyshard::runner {

// A row of logits for the whole vocabulary, and a chunk that asks for one draw
// or one target's score. Without a history, its slot goes on counting.
struct Question {
  std::vector<float> logits;
  v1::Chunk chunk;
};

// The Samplers of one stage, with a thread for each rank.
class Stage {
 public:
  static constexpr int kSlots = 64;

  // Rank i holds the ids `shards[i]`.
  Stage(const std::vector<Range>& shards,
        const std::function<std::unique_ptr<Backend>()>& make_backend);
  ~Stage();

  // Fails the test unless all ranks give the same answers.
  std::vector<v1::ChunkResult> Ask(const std::vector<Question>& questions);

  // How many times the ranks have exchanged data.
  int exchanges() const;

 private:
  struct Rank;

  ThreadCollective::Mail mail_;
  std::vector<std::unique_ptr<Rank>> ranks_;
};

}  // namespace anyshard::runner

#endif  // ANYSHARD_TESTS_WORKER_MODEL_STAGE_H_
