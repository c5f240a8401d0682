// Deals layers to pipeline stages, from totals alone.

#ifndef ANYSHARD_COORDINATOR_PLANNER_STAGES_H_
#define ANYSHARD_COORDINATOR_PLANNER_STAGES_H_

#include <limits>
#include <span>
#include <vector>

#include "common/base/dtype.h"
#include "common/base/range.h"
#include "common/model/cache_groups.h"

namespace anyshard::planner {

inline constexpr double kUnlimited = std::numeric_limits<double>::infinity();
// Shares and relative speeds stay above this, since they are divisors.
inline constexpr double kNegligible = 1e-9;

// Shares that sum to one and follow `speeds` as far as `caps` allow. If the
// caps sum to less, the shares are the caps, whose ratios spread the shortage.
std::vector<double> CappedShares(std::span<const double> speeds,
                                 const std::vector<double>& caps);

// What some layers would cost one rank that held them whole.
struct Load {
  double work = 0;  // Bytes read in a step, which stands for time.
  double weight_bytes = 0;
  double cache_bytes = 0;  // Per token, on average over the wanted context.
};

// The load of any run of layers, with the embedding and the output head
// counted in the first and last.
class LayerLoads {
 public:
  LayerLoads(const model::ModelSpec& model, DType cache_dtype,
             model::StepLimits wanted = {}, bool tables_apart = false);

  int layers() const { return static_cast<int>(before_.size()) - 1; }
  Load Of(Range run) const;

 private:
  struct Tie {
    Range layers;  // A run that covers these holds the matrix once.
    double bytes = 0;
  };

  std::vector<Load> before_;  // Sums over the layers below each index.
  std::vector<Tie> ties_;
  // By layer: a run that starts there has a copy of a cache from before it.
  std::vector<double> copied_cache_bytes_;
};

// How much more than an exact share of a load is held, for copies and rounding.
struct Overhead {
  double weights = 1;
  double cache = 1;
};

struct StageResources {
  double speed = 0;
  double memory_bytes = 0;  // May be kUnlimited.
  Overhead overhead;
};

struct LayerSplit {
  std::vector<Range> layers;  // For each stage; none is empty.
  // Tokens that every stage should have room for, up to the number wanted.
  // Negative if the weights alone are too much.
  double context = 0;
};

// Of the splits that come closest to `wanted_context`, the one whose slowest
// stage is fastest. There must be a layer for each stage.
LayerSplit SplitLayers(const LayerLoads& loads,
                       const std::vector<StageResources>& stages,
                       double wanted_context);

}  // namespace anyshard::planner

#endif  // ANYSHARD_COORDINATOR_PLANNER_STAGES_H_
