// Estimates the time and the memory that a layout takes, without planning it.

#ifndef ANYSHARD_COORDINATOR_PLANNER_COST_MODEL_H_
#define ANYSHARD_COORDINATOR_PLANNER_COST_MODEL_H_

#include <algorithm>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "common/base/dtype.h"
#include "common/model/model_spec.h"
#include "coordinator/planner/stages.h"

namespace anyshard::planner {

struct DeviceSpeed {
  double bytes_per_second = 1;     // Of weights, against one token.
  double products_per_second = 1;  // Multiply-adds, against many.
  // What a block costs however little of it a rank has: starting its kernels,
  // and waking up for its sums.
  double block_seconds = 0;
};

struct LinkSpeed {
  double latency = 0;  // Seconds, one way.
  double bytes_per_second = 1;

  double SecondsFor(double bytes) const {
    return latency + bytes / bytes_per_second;
  }
};

struct StageSpeed {
  int ranks = 1;
  DeviceSpeed total;  // Of all its ranks together.
  LinkSpeed inner;    // The slowest among them.
  LinkSpeed onward;   // To the next stage.
  double share = 1;   // Of the model.
};

struct Estimate {
  double decode_tokens_per_s = 0;   // For one stream.
  double prefill_tokens_per_s = 0;  // Likewise.
  double batch_tokens_per_s = 0;    // Decoding kStreams streams.
  // What layouts are compared by: the geometric mean of the time that a typical
  // request takes alone, and of its share of the time when there are kStreams.
  double seconds = 0;
};

// What the ranks of one stage would hold between them, copies included, if the
// stage had all layers.
struct Footprint {
  double weight_bytes = 0;  // With one sequence's recurrent state.
  double cache_bytes = 0;   // Per token, as in Load.
};

class CostModel {
 public:
  static constexpr int kStreams = 16;
  // As in UcxCollective, which the coordinator cannot see.
  static constexpr int64_t kOneRoundBytes = int64_t{128} << 10;
  static constexpr int64_t kPieceBytes = int64_t{4} << 20;

  struct Options {
    int max_width = 1;              // Of any stage that is asked about.
    DType sum_dtype = DType::kF64;  // What ranks all-reduce.
    DType cache_dtype = DType::kF16;
    bool whole_experts = false;
    model::StepLimits wanted;
    bool tables_apart = false;  // See PlanRequest.
  };

  CostModel(const model::ModelSpec& model, const Options& options);

  int layers() const { return layers_; }
  const LayerLoads& loads() const { return loads_; }
  Estimate Of(std::span<const StageSpeed> stages) const;
  Footprint FootprintOf(int width, bool only_stage) const;

 private:
  // Weights that every token reads, or that each reads with one probability.
  struct Work {
    double bytes = 0;
    double products = 0;  // For a token that uses them.
  };
  // The model on a stage of equal ranks. Dense work is that of the rank with
  // the most atoms, times the width.
  struct Cut {
    Footprint footprint;
    Work layers;
    Work head;
    double reductions = 0;  // In a step.
  };
  // The seconds of equal steps that follow each other through the stages.
  struct Passage {
    double through = 0;   // Of one, from the first stage to the last.
    double interval = 0;  // Between two, which the slowest stage sets.

    // Of a turn of `steps` that go round and round.
    double Steady(double steps) const {
      return std::max(through, steps * interval);
    }
  };

  double StageSeconds(const StageSpeed& stage, double tokens) const;
  // With `round_trip` a step waits for the token that the last one drew.
  Passage PassageOf(std::span<const StageSpeed> stages, double tokens,
                    bool round_trip) const;

  int layers_;
  LayerLoads loads_;
  double hidden_;
  double carried_;  // What else a token takes from stage to stage.
  double sum_bytes_;
  std::vector<Cut> cuts_;           // By width.
  std::map<double, Work> experts_;  // By BlockSpec::use.
  double tied_bytes_ = 0;
};

}  // namespace anyshard::planner

#endif  // ANYSHARD_COORDINATOR_PLANNER_COST_MODEL_H_
