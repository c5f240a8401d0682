#include "coordinator/membership/diagnosis.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"

namespace anyshard::membership {
namespace {

constexpr size_t kMaxReports = 4;
constexpr std::chrono::minutes kBreakdownMemory{1};

// The data plane knows its peers by rank alone: "rank 2", or "ranks 0, 1".
std::set<int> RanksMentioned(absl::string_view text) {
  std::set<int> ranks;
  bool listing = false;
  for (const absl::string_view word :
       absl::StrSplit(text, absl::ByAnyChar(" ,:;"), absl::SkipEmpty())) {
    if (int rank = 0; listing && absl::SimpleAtoi(word, &rank)) {
      ranks.insert(rank);
    } else {
      listing = word == "rank" || word == "ranks";
    }
  }
  return ranks;
}

void Add(const Roster& roster, std::span<const WorkerId> ranks,
         WorkerId reporter, absl::string_view what, const std::set<int>& others,
         Breakdown& breakdown) {
  std::vector<WorkerId> peers;
  for (const int rank : others) {
    if (rank < 0 || rank >= std::ssize(ranks) || ranks[rank] == reporter)
      continue;
    peers.push_back(ranks[rank]);
    breakdown.pairs.insert(PairOf(reporter, ranks[rank]));
  }
  if (breakdown.reports.size() >= kMaxReports) return;
  breakdown.reports.push_back(
      absl::StrCat(roster.NameOf(reporter), what,
                   peers.empty() ? "" : ", and at the other end is ",
                   roster.NamesOf(peers)));
}

std::optional<Breakdown> FindStandstill(const Roster& roster,
                                        std::span<const WorkerId> ranks,
                                        Clock::duration limit, TimePoint now) {
  std::vector<WorkerId> waiting;
  for (const WorkerId id : ranks) {
    const v1::WorkerStats& stats = roster.at(id).stats;
    if (!roster.IsResponsive(id, now)) return std::nullopt;
    if (!stats.has_stall()) continue;
    if (stats.stall().waiting_for().empty() ||
        stats.stall().seconds() <= Seconds(limit))
      return std::nullopt;
    waiting.push_back(id);
  }
  if (waiting.empty()) return std::nullopt;
  Breakdown breakdown;
  for (const WorkerId id : waiting) {
    const auto& others = roster.at(id).stats.stall().waiting_for();
    Add(roster, ranks, id,
        absl::StrFormat(" has had no data for %g s", Seconds(limit)),
        std::set<int>(others.begin(), others.end()), breakdown);
  }
  return breakdown;
}

}  // namespace

void BreakdownDetector::OnFailure(const Roster& roster,
                                  std::span<const WorkerId> ranks,
                                  WorkerId reporter, const std::string& message,
                                  TimePoint now) {
  if (!suspected_) {
    suspected_.emplace();
    suspected_since_ = now;
  }
  Add(roster, ranks, reporter, " failed: " + message, RanksMentioned(message),
      *suspected_);
}

std::optional<Breakdown> BreakdownDetector::Check(
    const Roster& roster, std::span<const WorkerId> ranks,
    Clock::duration limit, TimePoint now) {
  if (suspected_ && now < suspected_since_ + kSuspicionTime)
    return std::nullopt;
  std::optional<Breakdown> found =
      suspected_ ? suspected_ : FindStandstill(roster, ranks, limit, now);
  if (!found) return std::nullopt;
  found->repeated =
      last_breakdown_ && now - *last_breakdown_ < kBreakdownMemory;
  last_breakdown_ = now;
  return found;
}

std::optional<WorkerId> FindStuck(const Roster& roster,
                                  std::span<const WorkerId> ranks,
                                  Clock::duration limit) {
  for (const WorkerId id : ranks) {
    const v1::Stall& stall = roster.at(id).stats.stall();
    if (stall.waiting_for().empty() && stall.seconds() > Seconds(limit))
      return id;
  }
  return std::nullopt;
}

}  // namespace anyshard::membership
