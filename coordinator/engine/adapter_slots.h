// Decides which adapters the workers of one epoch hold. It takes events, and
// leaves orders for all ranks. For one thread.

#ifndef ANYSHARD_COORDINATOR_ENGINE_ADAPTER_SLOTS_H_
#define ANYSHARD_COORDINATOR_ENGINE_ADAPTER_SLOTS_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/weights/weights.h"

namespace anyshard::engine {

class AdapterSlots {
 public:
  AdapterSlots(int slots, int ranks) : ranks_(ranks), slots_(slots) {}

  // Starts loading it, if a slot is empty.
  void Preload(const weights::AdapterRef& adapter);
  bool IsPreloading() const;

  // Takes the adapters that are waited for, most urgent first, and returns the
  // slot of each with which sequences may start now.
  //
  // One that is not held replaces the least recently used of those that are
  // idle. If none is, it has one closed to less urgent sequences, which
  // therefore becomes idle.
  std::vector<std::optional<int>> Assign(
      std::span<const weights::AdapterRef> wanted);

  // A sequence starts or ends. A slot in use keeps its adapter.
  void Use(int slot);
  void Release(int slot);

  struct Outcome {
    weights::AdapterRef adapter;
    std::string error;  // Empty if every rank holds it.
  };
  // Takes one rank's answer, and returns the outcome with the last. Fails if no
  // such answer is due.
  absl::StatusOr<std::optional<Outcome>> OnLoaded(int slot,
                                                  const std::string& error);

  std::vector<v1::CoordinatorMessage> TakeOrders() {
    return std::exchange(orders_, {});
  }

  // Those that are loaded, and that anyone still refers to.
  std::vector<weights::AdapterRef> Held() const;

 private:
  struct Slot {
    bool empty = true;
    std::weak_ptr<const weights::Adapter> adapter;
    int users = 0;
    uint64_t last_use = 0;
    bool fresh = false;  // Loaded since the last Assign.
    // While it loads.
    std::optional<Outcome> outcome;
    int answers_awaited = 0;
    bool preload = false;
  };

  std::optional<int> Find(const weights::AdapterRef& adapter) const;
  std::optional<int> ChooseFor(const weights::Adapter& newcomer,
                               const std::vector<bool>& taken) const;
  void Load(int slot, const weights::AdapterRef& adapter);
  void Unload(int slot);

  const int ranks_;
  std::vector<Slot> slots_;
  uint64_t uses_ = 0;
  std::vector<v1::CoordinatorMessage> orders_;
};

}  // namespace anyshard::engine

#endif  // ANYSHARD_COORDINATOR_ENGINE_ADAPTER_SLOTS_H_
