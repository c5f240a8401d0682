#include "coordinator/planner/layouts.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <utility>

namespace anyshard::planner {
namespace {

// Links are compared by the time of a message of this size.
constexpr double kTypicalMessage = 32 << 10;
constexpr double kGradeRatio = 3;
// Stages hold whole layers, so each cut leaves about this many unfilled.
constexpr double kLayersLostPerCut = 0.5;
// The slack of a layout that has the memory, but not for whole layers.
constexpr double kNearMiss = 0.95;

// The numbers up to `last`: all small ones, and ever fewer of the large.
std::set<int> CountsUpTo(int last) {
  std::set<int> counts = {last};
  for (int count = 1; count < last; count += 1 + count / 12)
    counts.insert(count);
  for (int count = 1; count < last; count *= 2) counts.insert(count);
  return counts;
}

// Cuts a chain into `stages` runs at its slowest links, and among equal ones so
// that the runs come out even. Link i follows worker i.
std::vector<int> CutChain(const std::vector<int>& grades, int stages) {
  const int count = static_cast<int>(grades.size()) + 1;
  if (stages == 1) return {count};
  std::vector<int> sorted = grades;
  std::sort(sorted.begin(), sorted.end(), std::greater<>());
  const int last_grade = sorted[stages - 2];

  // The workers between two links that have to be cut.
  struct Island {
    std::vector<int> ends;  // At which a run may end.
    int runs = 1;
  };
  std::vector<Island> islands(1);
  for (int end = 1; end <= count; ++end) {
    const int grade = end == count ? last_grade : grades[end - 1];
    if (grade >= last_grade) islands.back().ends.push_back(end);
    if (grade > last_grade) islands.emplace_back();
  }
  for (auto runs = std::ssize(islands); runs < stages; ++runs) {
    ++std::max_element(islands.begin(), islands.end(),
                       [](const Island& a, const Island& b) {
                         return a.ends.size() * b.runs < b.ends.size() * a.runs;
                       })
          ->runs;
  }
  std::vector<int> widths;
  int begin = 0;
  for (const Island& island : islands) {
    for (int run = 1; run <= island.runs; ++run) {
      const int end =
          island.ends[CeilDiv(run * std::ssize(island.ends), island.runs) - 1];
      widths.push_back(end - begin);
      begin = end;
    }
  }
  return widths;
}

// Fills stage after stage. `memory` and `footprints` are by rank.
bool HoldsWholeLayers(const LayerLoads& loads,
                      std::span<const int> stage_widths,
                      std::span<const double> memory,
                      std::span<const Footprint> footprints, double context) {
  const Load all = loads.Of({0, loads.layers()});
  int64_t later_stages = std::ssize(stage_widths);
  Range run;
  size_t first = 0;
  for (const int width : stage_widths) {
    const double room =
        std::accumulate(&memory[first], &memory[first] + width, 0.0);
    const auto fits = [&, &footprint = footprints[first]](Range layers) {
      const Load load = loads.Of(layers);
      return footprint.weight_bytes * load.weight_bytes / all.weight_bytes +
                 context * footprint.cache_bytes * load.cache_bytes /
                     std::max(1.0, all.cache_bytes) <=
             room;
    };
    --later_stages;
    run.begin = run.end;
    while (run.end < loads.layers() - later_stages &&
           fits({run.begin, run.end + 1}))
      ++run.end;
    if (run.empty()) return false;
    first += width;
  }
  return run.end == loads.layers();
}

}  // namespace

LinkSpeeds::LinkSpeeds(int workers,
                       const std::function<LinkSpeed(int, int)>& link,
                       const std::function<bool(int, int)>& on_one_host)
    : workers_(workers),
      links_(static_cast<size_t>(workers) * workers, {0, kUnlimited}),
      grades_(links_.size()) {
  std::vector<double> times;
  for (int a = 0; a < workers; ++a) {
    for (int b = a + 1; b < workers; ++b) {
      links_[a * workers + b] = links_[b * workers + a] = link(a, b);
      times.push_back(Between(a, b).SecondsFor(kTypicalMessage));
    }
  }
  std::sort(times.begin(), times.end());
  std::vector<double> limits;  // The slowest time that each grade admits.
  for (const double time : times) {
    if (limits.empty() || time > limits.back())
      limits.push_back(kGradeRatio * time);
  }
  for (int a = 0; a < workers; ++a) {
    for (int b = a + 1; b < workers; ++b) {
      const auto slowness =
          std::lower_bound(limits.begin(), limits.end(),
                           Between(a, b).SecondsFor(kTypicalMessage)) -
          limits.begin();
      grades_[a * workers + b] = grades_[b * workers + a] =
          static_cast<uint8_t>(2 * slowness + (on_one_host(a, b) ? 0 : 1));
    }
  }
}

LayoutCandidate LayoutSearch::Evaluate(
    std::vector<int> workers, std::vector<int> stage_widths,
    std::span<const Contribution> ranks) const {
  const size_t count = ranks.size();
  const auto cuts = static_cast<double>(stage_widths.size() - 1);
  std::vector<double> paces, memory;
  std::vector<Footprint> footprints;
  for (const int width : stage_widths) {
    Footprint footprint = costs_.FootprintOf(width, /*only_stage=*/cuts == 0);
    footprint.weight_bytes += needs_.adapter_bytes;
    for (int i = 0; i < width; ++i) {
      const Contribution& rank = ranks[paces.size()];
      paces.push_back(rank.pace);
      memory.push_back(std::max(1.0, rank.memory_bytes - needs_.rank_bytes -
                                         needs_.stage_bytes / width));
      footprints.push_back(footprint);
    }
  }

  // As the planner does: the longest context, and then shares as near to the
  // paces as it allows.
  const double all_memory = std::accumulate(memory.begin(), memory.end(), 0.0);
  Footprint held;
  for (size_t r = 0; r < count; ++r) {
    held.weight_bytes += footprints[r].weight_bytes * memory[r] / all_memory;
    held.cache_bytes += footprints[r].cache_bytes * memory[r] / all_memory;
  }
  held.weight_bytes *= 1 + kLayersLostPerCut * cuts / costs_.layers();
  held.cache_bytes = std::max(1.0, held.cache_bytes);
  const double cache_limit =
      needs_.rank_cache_limit * static_cast<double>(count);
  const double needed_cache = needs_.needed_context * held.cache_bytes;
  LayoutCandidate candidate = {
      .context =
          std::clamp(std::min(all_memory - held.weight_bytes, cache_limit) /
                         held.cache_bytes,
                     1.0, needs_.wanted_context),
      .slack = std::min(all_memory / (held.weight_bytes + needed_cache),
                        cache_limit / needed_cache)};
  if (cuts > 0 && !HoldsWholeLayers(costs_.loads(), stage_widths, memory,
                                    footprints, needs_.needed_context))
    candidate.slack = std::min(candidate.slack, kNearMiss);
  std::vector<double> caps;
  for (size_t r = 0; r < count; ++r) {
    caps.push_back(memory[r] / (footprints[r].weight_bytes +
                                footprints[r].cache_bytes * candidate.context));
  }
  const std::vector<double> shares = CappedShares(paces, caps);
  const double all_shares = std::accumulate(shares.begin(), shares.end(), 0.0);

  std::vector<StageSpeed> stages;
  size_t first = 0;
  for (const int width : stage_widths) {
    const size_t end = first + width;
    const double share =
        std::accumulate(&shares[first], &shares[first] + width, 0.0);
    StageSpeed stage = {.ranks = width,
                        .total = {kUnlimited, kUnlimited, 0},
                        .inner = {0, kUnlimited},
                        .share = share / all_shares};
    // No stage has less than a layer.
    stage.share = std::max(stage.share, 1.0 / costs_.layers());
    for (size_t r = first; r < end; ++r) {
      // The stage is as slow as the rank with the most work for its speed.
      const DeviceSpeed& speed = ranks[r].speed;
      const double times = share / shares[r];
      DeviceSpeed& total = stage.total;
      total = {std::min(total.bytes_per_second, speed.bytes_per_second * times),
               std::min(total.products_per_second,
                        speed.products_per_second * times),
               std::max(total.block_seconds, speed.block_seconds)};
      // Neighbours in a ring stand for all pairs.
      const LinkSpeed& link =
          links_.Between(workers[r], workers[r + 1 < end ? r + 1 : first]);
      stage.inner = {
          std::max(stage.inner.latency, link.latency),
          std::min(stage.inner.bytes_per_second, link.bytes_per_second)};
    }
    if (end < count)
      stage.onward = links_.Between(workers[end - 1], workers[end]);
    stages.push_back(stage);
    first = end;
  }
  candidate.estimate = costs_.Of(stages);
  candidate.workers = std::move(workers);
  candidate.stage_widths = std::move(stage_widths);
  return candidate;
}

// Orders `workers`, of which the first stays first, so that each is followed by
// the nearest of the rest. Those with fast links between them end up side by
// side.
std::vector<int> LayoutSearch::Chain(std::span<const int> workers) const {
  std::vector<int> chain(workers.begin(), workers.end());
  for (auto next = chain.begin() + 1; next < chain.end(); ++next) {
    const auto nearest = std::min_element(next, chain.end(), [&](int a, int b) {
      return links_.Grade(next[-1], a) < links_.Grade(next[-1], b);
    });
    std::rotate(next, nearest, nearest + 1);
  }
  return chain;
}

std::vector<int> LayoutSearch::GradesAlong(std::span<const int> chain) const {
  std::vector<int> grades;
  for (size_t i = 1; i < chain.size(); ++i)
    grades.push_back(links_.Grade(chain[i - 1], chain[i]));
  return grades;
}

std::vector<LayoutCandidate> LayoutSearch::Search(
    std::span<const int> by_merit, const Contributions& contributions) const {
  const int count = static_cast<int>(by_merit.size());
  std::set<std::vector<int>> chains;
  const std::vector<int> by_distance = Chain(by_merit);
  for (const int first : CountsUpTo(count)) {
    chains.insert(Chain(by_merit.first(first)));
    chains.emplace(by_distance.begin(), by_distance.begin() + first);
  }
  // Whole islands of faster links. The largest may lack the best worker.
  const std::vector<int> distances = GradesAlong(by_distance);
  for (const int limit : std::set(distances.begin(), distances.end())) {
    Range largest;
    for (int begin = 0, end = 1; end <= count; ++end) {
      if (end < count && distances[end - 1] <= limit) continue;
      if (end - begin > 1)
        chains.emplace(by_distance.begin(), by_distance.begin() + end);
      if (end - begin > largest.size()) largest = {begin, end};
      begin = end;
    }
    chains.emplace(by_distance.begin() + largest.begin,
                   by_distance.begin() + largest.end);
  }

  std::vector<LayoutCandidate> candidates;
  for (const std::vector<int>& chain : chains) {
    const std::vector<Contribution> ranks = contributions(chain);
    const std::vector<int> grades = GradesAlong(chain);
    const int most = std::min(costs_.layers(), static_cast<int>(chain.size()));
    std::set<int> stage_counts = CountsUpTo(most);
    // A stage for each island.
    for (const int limit : std::set(grades.begin(), grades.end())) {
      const auto slower =
          std::count_if(grades.begin(), grades.end(),
                        [&](int grade) { return grade > limit; });
      stage_counts.insert(std::min(most, 1 + static_cast<int>(slower)));
    }
    for (const int stages : stage_counts)
      candidates.push_back(Evaluate(chain, CutChain(grades, stages), ranks));
  }
  return candidates;
}

}  // namespace anyshard::planner
