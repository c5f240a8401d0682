#include "coordinator/engine/adapter_slots.h"

#include <algorithm>
#include <tuple>

namespace anyshard {

void AdapterPlaces::Preload(const AdapterRef& adapter) {
  for (int place = 0; place < std::ssize(places_); ++place) {
    if (!places_[place].empty) continue;
    Load(place, adapter);
    places_[place].preload = true;
    return;
  }
}

bool AdapterPlaces::IsPreloading() const {
  return std::any_of(places_.begin(), places_.end(), [](const Place& place) {
    return place.preload && place.outcome;
  });
}

std::optional<int> AdapterPlaces::Find(const AdapterRef& adapter) const {
  const std::owner_less<> before;
  for (int place = 0; place < std::ssize(places_); ++place) {
    const auto& held = places_[place].adapter;
    if (!before(held, adapter) && !before(adapter, held)) return place;
  }
  return std::nullopt;
}

std::optional<int> AdapterPlaces::ChooseFor(
    const Adapter& newcomer, const std::vector<bool>& taken) const {
  const auto cost = [&](int index) {
    const Place& place = places_[index];
    const AdapterRef held = place.adapter.lock();
    const bool outdated = held == nullptr || held->name == newcomer.name;
    return std::tuple(!place.empty, place.users > 0, !outdated, place.last_use);
  };
  std::optional<int> best;
  for (int place = 0; place < std::ssize(places_); ++place) {
    if (!taken[place] && !places_[place].outcome &&
        (!best || cost(place) < cost(*best)))
      best = place;
  }
  return best;
}

std::vector<std::optional<int>> AdapterPlaces::Assign(
    std::span<const AdapterRef> wanted) {
  std::vector<std::optional<int>> open(wanted.size());
  std::vector<bool> taken(places_.size());
  // No adapter is loaded only to be replaced before it was used.
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (const auto place = Find(wanted[i]); place && places_[*place].fresh)
      taken[*(open[i] = place)] = true;
  }
  for (int place = 0; place < std::ssize(places_); ++place) {
    Place& entry = places_[place];
    entry.fresh = false;
    if (!entry.empty && entry.users == 0 && entry.adapter.expired())
      Unload(place);
  }

  for (size_t i = 0; i < wanted.size(); ++i) {
    if (const auto place = Find(wanted[i])) {
      if (!taken[*place] && !places_[*place].outcome) open[i] = place;
      taken[*place] = true;
    } else if (const auto chosen = ChooseFor(*wanted[i], taken)) {
      taken[*chosen] = true;
      if (places_[*chosen].users == 0) Load(*chosen, wanted[i]);
    }
  }
  return open;
}

void AdapterPlaces::Use(int place) {
  ++places_[place].users;
  places_[place].last_use = ++uses_;
}

// This is no use: a place that is being emptied would lose its turn to another.
void AdapterPlaces::Release(int place) { --places_[place].users; }

void AdapterPlaces::Load(int place, const AdapterRef& adapter) {
  if (!places_[place].empty) Unload(place);
  places_[place] = {.empty = false,
                    .adapter = adapter,
                    .last_use = ++uses_,
                    .outcome = Outcome{adapter},
                    .answers_awaited = ranks_};
  v1::LoadAdapter& order = *orders_.emplace_back().mutable_load_adapter();
  order.set_place(place);
  *order.mutable_source() = adapter->source;
}

void AdapterPlaces::Unload(int place) {
  places_[place] = {};
  orders_.emplace_back().mutable_unload_adapter()->set_place(place);
}

absl::StatusOr<std::optional<AdapterPlaces::Outcome>> AdapterPlaces::OnLoaded(
    int place, const std::string& error) {
  if (place < 0 || place >= std::ssize(places_) || !places_[place].outcome)
    return absl::InternalError(
        "a worker loaded an adapter that it was not told to");
  Place& entry = places_[place];
  if (entry.outcome->error.empty()) entry.outcome->error = error;
  if (--entry.answers_awaited > 0) return std::optional<Outcome>();
  std::optional<Outcome> outcome = std::exchange(entry.outcome, std::nullopt);
  entry.fresh = true;
  if (!outcome->error.empty()) Unload(place);  // Some ranks may hold it.
  return outcome;
}

std::vector<AdapterRef> AdapterPlaces::Held() const {
  std::vector<AdapterRef> held;
  for (const Place& place : places_) {
    if (AdapterRef adapter = place.adapter.lock(); adapter && !place.outcome)
      held.push_back(std::move(adapter));
  }
  return held;
}

}  // namespace anyshard
