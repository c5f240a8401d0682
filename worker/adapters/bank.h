#ifndef ANYSHARD_WORKER_ADAPTERS_BANK_H_
#define ANYSHARD_WORKER_ADAPTERS_BANK_H_

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/adapters/sites.h"

namespace anyshard::lora {

// Both null if an adapter leaves the lane alone.
struct LaneFactors {
  int rank = 0;
  std::shared_ptr<const Matrix> first;
  std::shared_ptr<const Matrix> second;
};

// One rank's part of an adapter, on its device.
using LoadedAdapter = std::map<SiteId, std::vector<LaneFactors>>;

// The factors of all adapters at one site. Of n lanes, lane j of the adapter in
// slot p is entry p * n + j.
struct SiteSets {
  std::unique_ptr<MatrixSet> firsts;
  std::vector<std::unique_ptr<MatrixSet>> seconds;  // For each run.
};

// The adapters that a rank has loaded. For the thread that drives the device.
//
// Ranks finish a load at different steps, but a collective must be captured and
// replayed by all of them or by none. So graphs are dropped only where all
// ranks agree: at an unload, and at the first step that names a new adapter.
// Until then the sets that they use are kept.
class AdapterBank {
 public:
  // An embedding's first factor is a table, and so cannot be in a set.
  struct Lookup {
    int rank = 0;
    const Matrix* table = nullptr;
    std::unique_ptr<MatrixSet> second;  // Has an entry for each slot.
  };

  // Borrows both arguments.
  AdapterBank(const runner::RankContext& rank,
              std::span<const loader::LoadedBlock> blocks);

  const runner::RankContext& rank() const { return rank_; }
  std::span<const loader::LoadedBlock> blocks() const { return blocks_; }
  const Sites& sites() const { return sites_; }
  int slots() const { return static_cast<int>(slots_.size()); }

  bool Holds(int slot) const {
    return slot >= 0 && slot < slots() && slots_[slot].held;
  }
  // To a free slot. A failure changes nothing.
  absl::Status Add(int slot, LoadedAdapter adapter);
  // Every rank must do this between the same steps, even if the slot is free.
  absl::Status Remove(int slot);
  // Comes before each step that names `slot`.
  void Use(int slot);

  // Null if no adapter has anything there.
  const SiteSets* sets(const SiteId& site) const;
  const Lookup& lookup(int slot) const { return slots_[slot].lookup; }

 private:
  struct Slot {
    bool held = false;
    bool used = false;
    LoadedAdapter adapter;
    Lookup lookup;
  };
  using Factor = std::shared_ptr<const Matrix> LaneFactors::*;

  // Null if it would be empty.
  absl::StatusOr<std::unique_ptr<MatrixSet>> MakeSet(const SiteId& id,
                                                     Range lanes,
                                                     Factor factor) const;
  absl::StatusOr<SiteSets> MakeSets(const SiteId& id) const;
  absl::Status MakeLookup(int slot, const LaneFactors& factors);
  absl::Status Admit(int slot);
  void DropGraphs();

  const runner::RankContext rank_;
  const std::span<const loader::LoadedBlock> blocks_;
  const Sites sites_;
  std::vector<Slot> slots_;
  std::map<SiteId, SiteSets> sets_;
  std::vector<SiteSets> captured_;  // Replaced, but perhaps in a graph.
};

}  // namespace anyshard::lora

#endif  // ANYSHARD_WORKER_ADAPTERS_BANK_H_
