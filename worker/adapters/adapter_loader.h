#ifndef ANYSHARD_WORKER_ADAPTERS_ADAPTER_LOADER_H_
#define ANYSHARD_WORKER_ADAPTERS_ADAPTER_LOADER_H_

#include <deque>
#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "common/adapter/opened_adapter.h"
#include "worker/adapters/bank.h"

namespace anyshard::lora {

// Loads adapters while steps go on, one after another. Another thread reads and
// cuts a portion of an adapter at a time. Only moving that to the device takes
// the caller's, which must be the one that drives the device.
class AdapterLoader {
 public:
  struct Callbacks {
    // Asks for an empty message to be handled. Comes from any thread.
    std::function<void()> wake;
    // Comes once for each load, on the caller's thread.
    std::function<void(v1::AdapterLoaded)> report;
    // As WorkerFiles::OpenAdapter. Comes from the thread that reads.
    std::function<absl::StatusOr<adapter::OpenedAdapter>(
        const v1::AdapterSource&, const model::ModelSpec&)>
        open;
  };

  // Borrows `bank`.
  AdapterLoader(AdapterBank& bank, Callbacks callbacks);
  // Waits for the portion that is being read.
  ~AdapterLoader();

  // Starts a load, unloads, or else goes on with what has been read. A load
  // that fails is only reported, unless it is Unavailable, which another epoch
  // may cure. After an error the bank is of no further use.
  absl::Status Handle(const v1::CoordinatorMessage& message);

 private:
  class Job;

  void Load(const v1::LoadAdapter& request);
  absl::Status Unload(int slot);  // Also cancels a load.
  absl::Status Advance();
  void Report(int slot, const absl::Status& status) const;
  // The load for `slot` that has not been reported yet, if any.
  Job* Find(int slot) const;

  AdapterBank& bank_;
  const Callbacks callbacks_;
  std::deque<std::unique_ptr<Job>> jobs_;  // The first is under way.
};

}  // namespace anyshard::lora

#endif  // ANYSHARD_WORKER_ADAPTERS_ADAPTER_LOADER_H_
