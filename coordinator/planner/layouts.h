// Finds the ways worth considering to pick workers and group them into stages,
// and estimates each. Pure.

#ifndef ANYSHARD_COORDINATOR_PLANNER_LAYOUTS_H_
#define ANYSHARD_COORDINATOR_PLANNER_LAYOUTS_H_

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "coordinator/planner/cost_model.h"
#include "coordinator/planner/stages.h"

namespace anyshard::planner {

// The links between all pairs of some workers.
class LinkSpeeds {
 public:
  // Calls `link` and `on_one_host` once for each pair.
  LinkSpeeds(int workers, const std::function<LinkSpeed(int, int)>& link,
             const std::function<bool(int, int)>& on_one_host);

  const LinkSpeed& Between(int a, int b) const {
    return links_[a * workers_ + b];
  }
  // Lower is nearer. Measurements are noisy, so links count as equally fast
  // unless one is several times slower. Of such links those within a host are
  // nearer, since all that leave it share its network card.
  int Grade(int a, int b) const { return grades_[a * workers_ + b]; }

 private:
  int workers_;
  std::vector<LinkSpeed> links_;
  std::vector<uint8_t> grades_;
};

// What a worker brings to a layout.
struct Contribution {
  DeviceSpeed speed;
  double pace = 1;  // What its share follows, where memory allows.
  double memory_bytes = 0;
};

struct MemoryNeeds {
  // Besides weights and cache: what each rank sets aside, and what the ranks of
  // each stage do between them.
  double rank_bytes = 0;
  double stage_bytes = 0;
  double adapter_bytes = 0;              // Dealt out as the weights are.
  double rank_cache_limit = kUnlimited;  // Bytes.
  double needed_context = 1;             // Tokens, or it does not fit.
  double wanted_context = 1;
};

struct LayoutCandidate {
  std::vector<int> workers;  // By rank.
  std::vector<int> stage_widths;
  Estimate estimate;
  double context = 0;  // At most the wanted one.
  double slack = 0;    // Its memory over what it needs; at least 1 if it fits.
};

class LayoutSearch {
 public:
  // What some workers bring if the others stay idle: those that share a machine
  // get less of it together than alone.
  using Contributions =
      std::function<std::vector<Contribution>(std::span<const int>)>;

  // `costs` and `links` must outlive it.
  LayoutSearch(const CostModel& costs, const LinkSpeeds& links,
               const MemoryNeeds& needs)
      : costs_(costs), links_(links), needs_(needs) {}

  // `ranks` has an entry for each of `workers`.
  LayoutCandidate Evaluate(std::vector<int> workers,
                           std::vector<int> stage_widths,
                           std::span<const Contribution> ranks) const;

  // Layouts of the first few of `by_merit`, and of the few that are nearest to
  // the first. Among them is one stage of all. Whether one really fits is for
  // MakePlan to say.
  std::vector<LayoutCandidate> Search(std::span<const int> by_merit,
                                      const Contributions& contributions) const;

 private:
  std::vector<int> Chain(std::span<const int> workers) const;
  std::vector<int> GradesAlong(std::span<const int> chain) const;

  const CostModel& costs_;
  const LinkSpeeds& links_;
  MemoryNeeds needs_;
};

}  // namespace anyshard::planner

#endif  // ANYSHARD_COORDINATOR_PLANNER_LAYOUTS_H_
