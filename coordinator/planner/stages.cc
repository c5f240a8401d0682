#include "coordinator/planner/stages.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <tuple>

#include "common/model/slicing.h"

namespace anyshard::planner {
namespace {

// The cached tokens that a step is taken to attend to, over all its streams.
// Without them a layer looks cheap beside the head, and the last stage idles.
constexpr double kTokensAttended = 1024;

struct Partition {
  std::vector<Range> runs;
  double worst = 0;
};

// Cuts [0, layers) into `stages` runs so that the largest `cost(stage, run)` is
// least. Ties go to the smaller sum of squares, which evens out the rest.
template <typename Cost>
Partition MinimizeWorst(int layers, int stages, Cost cost) {
  struct Best {
    double worst = kUnlimited;
    double squares = kUnlimited;
    int begin = 0;  // Of the last run.
  };
  // best[s][end] puts the layers below `end` on the stages below `s`.
  std::vector<std::vector<Best>> best(stages + 1,
                                      std::vector<Best>(layers + 1));
  best[0][0] = {.worst = -kUnlimited, .squares = 0};
  for (int s = 0; s < stages; ++s) {
    const int last_end = layers - (stages - s - 1);
    for (int end = s + 1 == stages ? layers : s + 1; end <= last_end; ++end) {
      Best& found = best[s + 1][end];
      found.begin = s;
      for (int begin = s; begin < (s == 0 ? 1 : end); ++begin) {
        const double last = cost(s, Range{begin, end});
        const double worst = std::max(best[s][begin].worst, last);
        const double squares = best[s][begin].squares + last * last;
        if (std::tie(worst, squares) < std::tie(found.worst, found.squares)) {
          found = {worst, squares, begin};
        }
      }
    }
  }
  Partition partition = {std::vector<Range>(stages),
                         best[stages][layers].worst};
  for (int s = stages, end = layers; s > 0; --s) {
    partition.runs[s - 1] = {best[s][end].begin, end};
    end = best[s][end].begin;
  }
  return partition;
}

}  // namespace

std::vector<double> CappedShares(std::span<const double> speeds,
                                 const std::vector<double>& caps) {
  std::vector<int> order(caps.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) {
    return caps[a] / speeds[a] < caps[b] / speeds[b];
  });
  std::vector<double> shares(caps.size());
  double left = 1;
  double speed_left = std::accumulate(speeds.begin(), speeds.end(), 0.0);
  for (const int r : order) {
    shares[r] =
        std::max(kNegligible, std::min(caps[r], left * speeds[r] / speed_left));
    left -= shares[r];
    speed_left -= speeds[r];
  }
  for (double& share : shares) share /= 1 - left;
  return shares;
}

LayerLoads::LayerLoads(const model::ModelSpec& model, DType cache_dtype,
                       model::StepLimits wanted, bool tables_apart)
    : before_(model.layers + 1), copied_cache_bytes_(model.layers + 1) {
  for (const model::BlockSpec& block : model.blocks) {
    if (tables_apart && block.table() != nullptr) continue;
    const Range all = {0, block.owned.units};
    const double bytes = model::WeightBytes(block, all, /*tie_held=*/false);
    Load& load = before_[block.layer + 1];
    const double state = model::StateBytes(block, all);
    load.work += block.use * bytes + 2 * state;  // That is read and written.
    load.work +=
        kTokensAttended * model::CacheBytesPerToken(block, all, cache_dtype);
    load.weight_bytes += bytes + state;
    const double cached =
        model::CacheGroup{block.cache.window}.ShareHeld(wanted) *
        model::CacheBytesPerToken(block, all, cache_dtype);
    if (const std::optional<int> other = block.cache.shared_with) {
      for (int layer = block.layer; layer > model.blocks[*other].layer; --layer)
        copied_cache_bytes_[layer] = cached;
    } else {
      load.cache_bytes += cached;
    }
    if (block.tied_to) {
      ties_.push_back(
          {{model.blocks[*block.tied_to].layer, block.layer + 1},
           bytes - model::WeightBytes(block, all, /*tie_held=*/true)});
    }
  }
  for (size_t i = 1; i < before_.size(); ++i) {
    before_[i].work += before_[i - 1].work;
    before_[i].weight_bytes += before_[i - 1].weight_bytes;
    before_[i].cache_bytes += before_[i - 1].cache_bytes;
  }
}

Load LayerLoads::Of(Range run) const {
  const Load& low = before_[run.begin];
  const Load& high = before_[run.end];
  Load load = {
      high.work - low.work, high.weight_bytes - low.weight_bytes,
      high.cache_bytes - low.cache_bytes + copied_cache_bytes_[run.begin]};
  for (const Tie& tie : ties_) {
    if (run.Intersect(tie.layers) == tie.layers) load.weight_bytes -= tie.bytes;
  }
  return load;
}

LayerSplit SplitLayers(const LayerLoads& loads,
                       const std::vector<StageResources>& stages,
                       double wanted_context) {
  const auto context = [&](int s, const Load& load) {
    const Overhead& overhead = stages[s].overhead;
    const double free_bytes =
        stages[s].memory_bytes - load.weight_bytes * overhead.weights;
    return std::min(
        wanted_context,
        free_bytes / std::max(1.0, load.cache_bytes * overhead.cache));
  };
  const int count = static_cast<int>(stages.size());
  const double reachable =
      -MinimizeWorst(loads.layers(), count, [&](int s, Range run) {
         return -context(s, loads.Of(run));
       }).worst;
  const auto time = [&](int s, Range run) {
    const Load load = loads.Of(run);
    return context(s, load) < reachable ? kUnlimited
                                        : load.work / stages[s].speed;
  };
  return {MinimizeWorst(loads.layers(), count, time).runs, reachable};
}

}  // namespace anyshard::planner
