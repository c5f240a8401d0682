#include "coordinator/membership/link_table.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"

namespace anyshard::membership {
namespace {

constexpr std::chrono::seconds kFirstDistrust{30};
constexpr int kMaxDoublings = 7;  // About an hour.

bool IsFigure(double value) { return std::isfinite(value) && value > 0; }

}  // namespace

std::string LinkTable::DomainOf(WorkerId id) const {
  const std::string& domain = roster_.at(id).registration.memory_domain();
  return domain.empty() ? absl::StrCat("#", static_cast<uint64_t>(id)) : domain;
}

LinkTable::Domains LinkTable::DomainsOf(WorkerId a, WorkerId b) const {
  Domains domains = {DomainOf(a), DomainOf(b)};
  if (domains.second < domains.first) std::swap(domains.first, domains.second);
  return domains;
}

bool LinkTable::OnReport(WorkerId from, const v1::LinkReport& report) {
  bool changed = false;
  for (const v1::Link& link : report.links()) {
    const WorkerId peer{link.worker()};
    if (peer == from || !roster_.contains(peer)) continue;
    if (link.broken()) {
      changed |= silent_.insert(PairOf(from, peer)).second;
      continue;
    }
    changed |= silent_.erase(PairOf(from, peer)) > 0;
    v1::Link& known = measured_[DomainsOf(from, peer)];
    // Load only ever makes a link seem slower.
    if (IsFigure(link.latency_seconds()) &&
        (known.latency_seconds() == 0 ||
         link.latency_seconds() < known.latency_seconds()))
      known.set_latency_seconds(link.latency_seconds());
    if (IsFigure(link.bytes_per_second()) &&
        link.bytes_per_second() > known.bytes_per_second())
      known.set_bytes_per_second(link.bytes_per_second());
  }
  return changed;
}

void LinkTable::Distrust(WorkerPair pair, TimePoint now) {
  Failures& failures = failures_[pair];
  failures.until =
      now + kFirstDistrust * (1 << std::min(failures.count++, kMaxDoublings));
}

bool LinkTable::Forgive(TimePoint now) {
  bool any = false;
  for (auto& [pair, failures] : failures_) {
    if (!failures.until || now < *failures.until) continue;
    failures.until.reset();
    any = true;
  }
  return any;
}

void LinkTable::Forget(WorkerId id) {
  const auto has_it = [id](const WorkerPair& pair) {
    return pair.first == id || pair.second == id;
  };
  std::erase_if(silent_, has_it);
  std::erase_if(failures_, [&](const auto& one) { return has_it(one.first); });
  watches_.erase(id);
}

std::vector<WorkerPair> LinkTable::Broken(TimePoint now) const {
  std::vector<WorkerPair> broken;
  for (const WorkerPair& pair : silent_) {
    if (roster_.IsResponsive(pair.first, now) &&
        roster_.IsResponsive(pair.second, now))
      broken.push_back(pair);
  }
  const auto probed = static_cast<std::ptrdiff_t>(broken.size());
  for (const auto& [pair, failures] : failures_) {
    if (failures.until &&
        !std::binary_search(broken.begin(), broken.begin() + probed, pair))
      broken.push_back(pair);
  }
  return broken;
}

v1::Link LinkTable::Between(WorkerId a, WorkerId b) const {
  const auto found = measured_.find(DomainsOf(a, b));
  return found == measured_.end() ? v1::Link() : found->second;
}

bool LinkTable::IsMeasured() const {
  std::map<std::string, WorkerId> firsts;
  for (const auto& [id, member] : roster_.all()) {
    if (!firsts.emplace(DomainOf(id), id).second) continue;
    for (const auto& [domain, other] : firsts) {
      if (other != id && Between(id, other).bytes_per_second() == 0 &&
          !silent_.contains(PairOf(id, other)))
        return false;
    }
  }
  return true;
}

std::vector<std::pair<WorkerId, v1::Watch>> LinkTable::NewWatches(
    bool measure) {
  // By incarnation, so that the same worker probes after a restart of the
  // coordinator, and can report the figures that it remembers.
  std::vector<std::pair<uint64_t, WorkerId>> order;
  std::map<std::string, int> numbers;
  for (const auto& [id, member] : roster_.all()) {
    numbers.emplace(DomainOf(id), numbers.size());
    if (member.contact)
      order.emplace_back(member.registration.incarnation(), id);
  }
  std::sort(order.begin(), order.end());
  std::erase_if(measured_, [&](const auto& entry) {
    return !numbers.contains(entry.first.first) ||
           !numbers.contains(entry.first.second);
  });

  struct Earlier {
    WorkerId id;
    int domain;
    bool first;  // Of its domain.
  };
  std::vector<Earlier> earlier;
  std::set<int> domains_seen;
  std::vector<std::pair<WorkerId, v1::Watch>> changed;
  for (const auto& [incarnation, id] : order) {
    const int domain = numbers.at(DomainOf(id));
    const bool first = domains_seen.insert(domain).second;
    std::vector<std::pair<WorkerId, bool>> peers;
    for (const Earlier& peer : earlier) {
      if (peer.domain != domain)
        peers.emplace_back(peer.id, measure && first && peer.first);
    }
    earlier.push_back({id, domain, first});
    if (peers == watches_[id]) continue;
    v1::Watch& watch = changed.emplace_back(id, v1::Watch()).second;
    for (const auto& [peer, measures] : peers) {
      v1::Watch::Peer& out = *watch.add_peers();
      out.set_worker(static_cast<uint64_t>(peer));
      out.set_incarnation(roster_.at(peer).registration.incarnation());
      *out.mutable_contact() = *roster_.at(peer).contact;
      out.set_measure(measures);
    }
    watches_[id] = std::move(peers);
  }
  return changed;
}

}  // namespace anyshard::membership
