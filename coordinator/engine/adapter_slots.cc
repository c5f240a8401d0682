#include "coordinator/engine/adapter_slots.h"

#include <algorithm>
#include <tuple>

namespace anyshard::engine {

void AdapterSlots::Preload(const weights::AdapterRef& adapter) {
  for (int slot = 0; slot < std::ssize(slots_); ++slot) {
    if (!slots_[slot].empty) continue;
    Load(slot, adapter);
    slots_[slot].preload = true;
    return;
  }
}

bool AdapterSlots::IsPreloading() const {
  return std::any_of(slots_.begin(), slots_.end(), [](const Slot& slot) {
    return slot.preload && slot.outcome;
  });
}

std::optional<int> AdapterSlots::Find(
    const weights::AdapterRef& adapter) const {
  const std::owner_less<> before;
  for (int slot = 0; slot < std::ssize(slots_); ++slot) {
    const auto& held = slots_[slot].adapter;
    if (!before(held, adapter) && !before(adapter, held)) return slot;
  }
  return std::nullopt;
}

std::optional<int> AdapterSlots::ChooseFor(
    const weights::Adapter& newcomer, const std::vector<bool>& taken) const {
  const auto cost = [&](int index) {
    const Slot& slot = slots_[index];
    const weights::AdapterRef held = slot.adapter.lock();
    const bool outdated = held == nullptr || held->name == newcomer.name;
    return std::tuple(!slot.empty, slot.users > 0, !outdated, slot.last_use);
  };
  std::optional<int> best;
  for (int slot = 0; slot < std::ssize(slots_); ++slot) {
    if (!taken[slot] && !slots_[slot].outcome &&
        (!best || cost(slot) < cost(*best)))
      best = slot;
  }
  return best;
}

std::vector<std::optional<int>> AdapterSlots::Assign(
    std::span<const weights::AdapterRef> wanted) {
  std::vector<std::optional<int>> open(wanted.size());
  std::vector<bool> taken(slots_.size());
  // No adapter is loaded only to be replaced before it was used.
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (const auto slot = Find(wanted[i]); slot && slots_[*slot].fresh)
      taken[*(open[i] = slot)] = true;
  }
  for (int slot = 0; slot < std::ssize(slots_); ++slot) {
    Slot& entry = slots_[slot];
    entry.fresh = false;
    if (!entry.empty && entry.users == 0 && entry.adapter.expired())
      Unload(slot);
  }

  for (size_t i = 0; i < wanted.size(); ++i) {
    if (const auto slot = Find(wanted[i])) {
      if (!taken[*slot] && !slots_[*slot].outcome) open[i] = slot;
      taken[*slot] = true;
    } else if (const auto chosen = ChooseFor(*wanted[i], taken)) {
      taken[*chosen] = true;
      if (slots_[*chosen].users == 0) Load(*chosen, wanted[i]);
    }
  }
  return open;
}

void AdapterSlots::Use(int slot) {
  ++slots_[slot].users;
  slots_[slot].last_use = ++uses_;
}

// This is no use: a slot that is being emptied would lose its turn to another.
void AdapterSlots::Release(int slot) { --slots_[slot].users; }

void AdapterSlots::Load(int slot, const weights::AdapterRef& adapter) {
  if (!slots_[slot].empty) Unload(slot);
  slots_[slot] = {.empty = false,
                  .adapter = adapter,
                  .last_use = ++uses_,
                  .outcome = Outcome{adapter},
                  .answers_awaited = ranks_};
  v1::LoadAdapter& order = *orders_.emplace_back().mutable_load_adapter();
  order.set_slot(slot);
  *order.mutable_source() = adapter->source;
}

void AdapterSlots::Unload(int slot) {
  slots_[slot] = {};
  orders_.emplace_back().mutable_unload_adapter()->set_slot(slot);
}

absl::StatusOr<std::optional<AdapterSlots::Outcome>> AdapterSlots::OnLoaded(
    int slot, const std::string& error) {
  if (slot < 0 || slot >= std::ssize(slots_) || !slots_[slot].outcome)
    return absl::InternalError(
        "a worker loaded an adapter that it was not told to");
  Slot& entry = slots_[slot];
  if (entry.outcome->error.empty()) entry.outcome->error = error;
  if (--entry.answers_awaited > 0) return std::optional<Outcome>();
  std::optional<Outcome> outcome = std::exchange(entry.outcome, std::nullopt);
  entry.fresh = true;
  if (!outcome->error.empty()) Unload(slot);  // Some ranks may hold it.
  return outcome;
}

std::vector<weights::AdapterRef> AdapterSlots::Held() const {
  std::vector<weights::AdapterRef> held;
  for (const Slot& slot : slots_) {
    if (weights::AdapterRef adapter = slot.adapter.lock();
        adapter && !slot.outcome)
      held.push_back(std::move(adapter));
  }
  return held;
}

}  // namespace anyshard::engine
