// What is known of the links between workers, and who is to probe which.

#ifndef ANYSHARD_COORDINATOR_MEMBERSHIP_LINK_TABLE_H_
#define ANYSHARD_COORDINATOR_MEMBERSHIP_LINK_TABLE_H_

#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "coordinator/membership/roster.h"

namespace anyshard::membership {

class LinkTable {
 public:
  explicit LinkTable(const Roster& roster) : roster_(roster) {}

  // Returns whether a link has broken or works again.
  bool OnReport(WorkerId from, const v1::LinkReport& report);
  // The data plane failed between two workers, whatever their probes say. Only
  // another epoch can tell whether it works again, so the link counts as broken
  // for a time that doubles with each failure.
  void Distrust(WorkerPair pair, TimePoint now);
  // Returns whether such a time has ended since the last call.
  bool Forgive(TimePoint now);
  // Call once the roster has removed it.
  void Forget(WorkerId id);

  // Leaves out the links of a worker that has fallen silent altogether.
  std::vector<WorkerPair> Broken(TimePoint now) const;
  // As measured between the memory domains of the two.
  v1::Link Between(WorkerId a, WorkerId b) const;
  // Whether the bandwidth between all domains is known, or never will be.
  bool IsMeasured() const;

  // The lists of peers that differ from those last returned.
  std::vector<std::pair<WorkerId, v1::Watch>> NewWatches(bool measure);

 private:
  struct Failures {
    int count = 0;
    std::optional<TimePoint> until;
  };
  using Domains = std::pair<std::string, std::string>;

  std::string DomainOf(WorkerId id) const;
  Domains DomainsOf(WorkerId a, WorkerId b) const;

  const Roster& roster_;
  std::set<WorkerPair> silent_;
  std::map<WorkerPair, Failures> failures_;
  std::map<Domains, v1::Link> measured_;
  std::map<WorkerId, std::vector<std::pair<WorkerId, bool>>> watches_;
};

}  // namespace anyshard::membership

#endif  // ANYSHARD_COORDINATOR_MEMBERSHIP_LINK_TABLE_H_
