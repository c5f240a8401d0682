#include "coordinator/planner/layout_reasons.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <set>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/table.h"
#include "common/net/machine.h"

namespace anyshard::planner {
namespace {

constexpr int kAlternatives = 3;
// A worker below this share of the fastest's speed is called slow.
constexpr double kSlow = 0.5;

// The flags that would ask for these stages.
template <typename Widths>
std::string Flags(const Widths& widths) {
  const bool even = std::adjacent_find(widths.begin(), widths.end(),
                                       std::not_equal_to<>()) == widths.end();
  if (!even || widths.size() < 2)
    return absl::StrCat("--tp ", absl::StrJoin(widths, ","));
  return absl::StrCat("--tp ", widths[0], " --pp ", widths.size());
}

std::string Describe(const LinkSpeed& link) {
  return absl::StrFormat("%.3g ms, %.3g Gbit/s", link.latency * 1e3,
                         link.bytes_per_second * 8e-9);
}

v1::LayoutEstimate ToWire(const LayoutCandidate& candidate) {
  v1::LayoutEstimate wire;
  for (const int width : candidate.stage_widths) wire.add_stage_widths(width);
  wire.set_decode_tokens_per_s(candidate.estimate.decode_tokens_per_s);
  wire.set_prefill_tokens_per_s(candidate.estimate.prefill_tokens_per_s);
  wire.set_batch_tokens_per_s(candidate.estimate.batch_tokens_per_s);
  wire.set_seconds(candidate.estimate.seconds);
  return wire;
}

std::string WhyThisLayout(const LayoutChooser& chooser,
                          const LayoutChoice& choice) {
  const std::string flags = Flags(choice.candidate.stage_widths);
  if (choice.cause == LayoutCause::kAsked)
    return absl::StrCat("The flags ask for ", flags, ".");
  if (!choice.attempt.capacity.ok())
    return absl::StrCat("No layout fits; ", flags, " comes nearest.");
  if (chooser.workers().size() == 1) return "There is one worker.";
  if (choice.cause == LayoutCause::kHeld) {
    return absl::StrCat("The workers hold the weights for ", flags,
                        ", and no other layout gains enough to load anew.");
  }
  if (choice.cause == LayoutCause::kStagePerHost) {
    return "The GPUs of each machine form one stage, as no other layout is "
           "clearly better.";
  }
  if (chooser.MeritOf(choice.candidate).trivial) {
    return absl::StrCat("The model is so small that ", flags,
                        " is as good as any layout.");
  }
  return absl::StrCat("Of the layouts that fit, ", flags,
                      " has the best estimate for speed and context, or is "
                      "within 5% of it with more workers or fewer stages.");
}

// The links between some pairs of workers.
struct Links {
  bool local = false;                // Whether any is within a host.
  std::optional<LinkSpeed> network;  // The worst figures of the others.
};

// Those within each stage, or else from each stage to the next.
Links LinksOf(const LayoutChooser& chooser, const LayoutCandidate& candidate,
              bool within) {
  std::vector<int> stage_of;
  for (int stage = 0; stage < std::ssize(candidate.stage_widths); ++stage)
    stage_of.insert(stage_of.end(), candidate.stage_widths[stage], stage);
  Links links;
  for (size_t rank = 0; rank < stage_of.size(); ++rank) {
    for (size_t later = rank + 1; later < stage_of.size(); ++later) {
      if (stage_of[later] - stage_of[rank] != (within ? 0 : 1)) continue;
      const int a = candidate.workers[rank];
      const int b = candidate.workers[later];
      if (AreAdjacent(chooser.workers()[a], chooser.workers()[b])) {
        links.local = true;
        continue;
      }
      const LinkSpeed& link = chooser.links().Between(a, b);
      const LinkSpeed worst = links.network.value_or(link);
      links.network = {std::max(worst.latency, link.latency),
                       std::min(worst.bytes_per_second, link.bytes_per_second)};
    }
  }
  return links;
}

void AddLinks(const LayoutChooser& chooser, const LayoutCandidate& candidate,
              v1::LayoutStatus& status) {
  const char* const local = chooser.workers().front().has_gpu()
                                ? "over the links between one machine's GPUs"
                                : "through shared memory";
  for (const bool within : {true, false}) {
    const Links links = LinksOf(chooser, candidate, within);
    if (!links.local && !links.network) continue;
    std::string way = local;
    if (links.network) {
      way = absl::StrCat("over a network (", Describe(*links.network), ")");
      if (links.local)
        absl::StrAppend(&way, " between hosts, and otherwise ", local);
    }
    status.add_reasons(absl::StrCat(
        within ? "Ranks of a stage add up their sums in every layer, "
               : "Stages pass on activations once a step, ",
        way, "."));
  }
}

void AddShares(const LayoutChooser& chooser, const LayoutChoice& choice,
               v1::LayoutStatus& status) {
  const auto [slowest, fastest] = std::minmax_element(
      choice.shares.begin(), choice.shares.end(),
      [](const Share& a, const Share& b) { return a.speed < b.speed; });
  const std::vector<int>& workers = choice.candidate.workers;
  const bool known = std::all_of(workers.begin(), workers.end(), [&](int i) {
    return chooser.unit_speed(i).measured;
  });
  if (slowest->speed < fastest->speed) {
    const bool by_threads = !chooser.workers().front().has_gpu() &&
                            (choice.cause == LayoutCause::kAsked || !known);
    status.add_reasons(absl::StrFormat(
        "Shares follow %s as far as memory allows: rank %d is to have %.0f%% "
        "of the work of rank %d.",
        by_threads ? "threads" : "speed", slowest - choice.shares.begin(),
        100 * slowest->speed / fastest->speed,
        fastest - choice.shares.begin()));
  }
  if (!known)
    status.add_reasons("Estimates assume typical speeds where none is known.");
}

void AddContext(const LayoutChooser& chooser, const LayoutChoice& choice,
                v1::LayoutStatus& status) {
  if (choice.cause == LayoutCause::kAsked) return;
  for (const LayoutCandidate& other : choice.considered) {
    if (other.estimate.seconds < choice.candidate.estimate.seconds &&
        other.context < 0.9 * choice.candidate.context &&
        chooser.MeritOf(other).cost > chooser.MeritOf(choice.candidate).cost) {
      status.add_reasons(absl::StrFormat(
          "%s would be faster, but has room for only about %.0f of the %.0f "
          "tokens of context wanted.",
          Flags(other.stage_widths), other.context, chooser.wanted_context()));
      return;
    }
  }
}

void AddSurvival(const LayoutChooser& chooser, v1::LayoutStatus& status) {
  // Containers may give one machine several names.
  const std::vector<v1::Registration>& workers = chooser.workers();
  std::map<std::string, std::string> host_of;
  for (const v1::Registration& worker : workers) {
    std::string& host =
        host_of.emplace(net::KernelOf(worker), worker.host()).first->second;
    host = std::min(host, worker.host());
  }
  std::map<std::string, double> memory;
  std::set<std::string> counted;
  for (int i = 0; i < std::ssize(workers); ++i) {
    const std::string& machine = workers[i].machine_id();
    if (counted.insert(machine).second || workers[i].has_gpu())
      memory[host_of[net::KernelOf(workers[i])]] +=
          chooser.alone(i).memory_bytes;
  }
  if (memory.size() == 1) {
    status.set_survival(
        "All workers are on one host, so the model would not survive its "
        "loss.");
    return;
  }
  const std::string& largest =
      std::max_element(
          memory.begin(), memory.end(),
          [](const auto& a, const auto& b) { return a.second < b.second; })
          ->first;
  std::vector<int> rest;
  for (int i = 0; i < std::ssize(workers); ++i) {
    if (host_of[net::KernelOf(workers[i])] != largest) rest.push_back(i);
  }
  status.set_survives_host_loss(chooser.Fits(rest));
  status.set_survival(
      status.survives_host_loss()
          ? absl::StrFormat(
                "The model would survive the loss of any one of the %d hosts.",
                memory.size())
          : absl::StrFormat(
                "The model would not survive the loss of %s: the other hosts "
                "have too little memory.",
                largest));
}

// What speaks against `spare`, as the start of a sentence. May be empty.
std::string Weakness(const LayoutChooser& chooser, const LayoutChoice& choice,
                     int spare) {
  const LinkSpeeds& links = chooser.links();
  const std::vector<int>& ranks = choice.candidate.workers;
  double fastest = 0;
  int nearest = ranks.front();
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const int worker = ranks[rank];
    if (ShareCpus(chooser.workers()[spare], chooser.workers()[worker]))
      return absl::StrFormat("It shares its CPUs with rank %d. ", rank);
    fastest = std::max(fastest, chooser.alone(worker).pace);
    if (links.Grade(spare, worker) < links.Grade(spare, nearest))
      nearest = worker;
  }
  if (const double pace = chooser.alone(spare).pace; pace < kSlow * fastest) {
    return absl::StrFormat("It has %.1f%% of the fastest rank's speed. ",
                           100 * pace / fastest);
  }
  if (AreAdjacent(chooser.workers()[spare], chooser.workers()[nearest]))
    return "";
  return absl::StrFormat("It reaches the ranks over a network (%s). ",
                         Describe(links.Between(spare, nearest)));
}

}  // namespace

v1::LayoutStatus ExplainLayout(const LayoutChooser& chooser,
                               const LayoutChoice& choice) {
  v1::LayoutStatus status;
  status.set_automatic(choice.cause != LayoutCause::kAsked);
  *status.mutable_chosen() = ToWire(choice.candidate);
  std::set<std::vector<int>> listed = {choice.candidate.stage_widths};
  for (const LayoutCandidate& other : choice.considered) {
    if (status.alternatives_size() == kAlternatives) break;
    if (listed.insert(other.stage_widths).second)
      *status.add_alternatives() = ToWire(other);
  }

  const DeploymentOptions& options = chooser.options();
  if (status.automatic() && !options.automatic) {
    status.add_reasons(
        absl::StrCat("The flags ask for ", Flags(options.stage_widths),
                     options.ranks() > std::ssize(chooser.workers())
                         ? ", for which there are too few workers."
                         : ", which does not fit these workers."));
  }
  status.add_reasons(WhyThisLayout(chooser, choice));
  AddContext(chooser, choice, status);
  AddLinks(chooser, choice.candidate, status);
  AddShares(chooser, choice, status);
  AddSurvival(chooser, status);
  return status;
}

std::map<int, std::string> ExplainSpares(const LayoutChooser& chooser,
                                         const LayoutChoice& choice) {
  const std::vector<int>& ranks = choice.candidate.workers;
  // For each worker, the best layout that has it beside as many others.
  std::vector<const LayoutCandidate*> with(chooser.workers().size());
  for (const LayoutCandidate& other : choice.considered) {
    if (other.workers.size() <= ranks.size()) continue;
    for (const int worker : other.workers) {
      if (with[worker] == nullptr) with[worker] = &other;
    }
  }
  const double cost = chooser.MeritOf(choice.candidate).cost;
  std::map<int, std::string> reasons;
  for (int spare = 0; spare < std::ssize(with); ++spare) {
    if (std::find(ranks.begin(), ranks.end(), spare) != ranks.end()) continue;
    if (choice.cause == LayoutCause::kAsked) {
      reasons[spare] =
          "Other workers have all the ranks that the flags ask for.";
    } else if (with[spare] == nullptr) {
      reasons[spare] = "The model would not fit with a rank on it.";
    } else {
      const double loss = 100 * (chooser.MeritOf(*with[spare]).cost / cost - 1);
      reasons[spare] = absl::StrCat(
          Weakness(chooser, choice, spare),
          loss >= 1
              ? absl::StrFormat(
                    "With it, requests would take an estimated %.0f%% longer.",
                    loss)
              : "Taking it in would gain too little.");
    }
  }
  return reasons;
}

std::string LayoutText(const v1::LayoutStatus& layout) {
  std::string text;
  for (const std::string& reason : layout.reasons())
    absl::StrAppend(&text, reason, "\n");
  std::vector<TableRow> rows = {{"estimate for", "layout", "decode/s",
                                 "prefill/s", "16 streams/s", "s/request"}};
  const auto add = [&rows](const char* role, const v1::LayoutEstimate& one) {
    rows.push_back({role, Flags(one.stage_widths()),
                    absl::StrFormat("%.1f", one.decode_tokens_per_s()),
                    absl::StrFormat("%.0f", one.prefill_tokens_per_s()),
                    absl::StrFormat("%.1f", one.batch_tokens_per_s()),
                    absl::StrFormat("%.2f", one.seconds())});
  };
  add("chosen", layout.chosen());
  for (const v1::LayoutEstimate& other : layout.alternatives())
    add("alternative", other);
  return absl::StrCat(text, layout.survival(), "\n\n", AlignRight(rows));
}

}  // namespace anyshard::planner
