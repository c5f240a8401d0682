// How the controller moves a sequence between the lobby, the scheduler and the
// hold.

#include <algorithm>
#include <chrono>
#include <iterator>
#include <map>

#include "absl/strings/str_format.h"
#include "coordinator/engine/controller.h"

namespace anyshard::engine {
namespace {

// An update, and all new requests with it, waits no longer than this for
// workers to bring back a longer context.
constexpr std::chrono::seconds kMaxDelayOfUpdate{10};

absl::Status CheckResumable(const std::optional<scheduler::Versions>& began,
                            const scheduler::Versions& now) {
  if (!began) return absl::OkStatus();
  const bool model = began->model != now.model;
  if (model || began->adapter != now.adapter) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the stream cannot be resumed: it began with version %.256s of the %s, "
        "and the server now has %s. Send the request afresh",
        model ? began->model : began->adapter, model ? "weights" : "adapter",
        model ? now.model : now.adapter));
  }
  if (began->fingerprint == now.fingerprint) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "the stream cannot be resumed: its prompt now has other tokens, or the "
      "server has other weights, --quantization, --dtype, numerics, devices, "
      "sampling defaults or parsers than when it began. Send the request "
      "afresh");
}

}  // namespace

absl::Status CheckSequence(const scheduler::SequenceRequest& request,
                           const model::ModelSpec& model, int context_tokens) {
  if (request.prompt.empty())
    return absl::InvalidArgumentError("the prompt is empty");
  const int64_t total = std::ssize(request.prompt) + request.max_tokens;
  if (total > context_tokens) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "this model's maximum context length is %d tokens, but the request "
        "needs %d: %d in the prompt and %d to generate",
        context_tokens, total, request.prompt.size(), request.max_tokens));
  }
  if (!request.output.empty() &&
      std::ssize(request.output) >= request.max_tokens)
    return absl::InvalidArgumentError("the stream to resume has ended already");
  for (const auto& [field, ids] : {std::pair{"the prompt", &request.prompt},
                                   {"resume", &request.output}}) {
    for (const int32_t id : *ids) {
      if (id >= 0 && id < model.vocabulary) continue;
      return absl::InvalidArgumentError(absl::StrFormat(
          "token id %d in %s is outside the vocabulary, 0 to %d", id, field,
          model.vocabulary - 1));
    }
  }
  return absl::OkStatus();
}

void Controller::Submit(scheduler::SequenceId id,
                        scheduler::SequenceRequest request,
                        const std::string& adapter) {
  sequences_[id] = {.adapter = adapter, .priority = request.priority};
  const Urgency urgency = {request.priority, id};
  lobby_[adapter].emplace(urgency, std::move(request));
  if (!adapter.empty() && registry_.Find(adapter) == nullptr)
    Fail(id, weights::NoSuchAdapter(adapter));
}

void Controller::Cancel(scheduler::SequenceId id) {
  if (sequences_.contains(id))
    Fail(id, absl::CancelledError("the request was cancelled"));
}

size_t Controller::CountInLobby() const {
  size_t count = 0;
  for (const auto& [name, line] : lobby_) count += line.size();
  return count;
}

void Controller::Admit(TimePoint now) {
  // Arrivals come first: a trainer waits for them, and so do their own lines.
  std::vector<weights::AdapterRef> wanted;
  std::map<weights::AdapterRef, size_t> indices;
  const auto want = [&](const weights::AdapterRef& adapter) {
    if (adapter != nullptr && indices.emplace(adapter, wanted.size()).second)
      wanted.push_back(adapter);
  };
  const std::map<Urgency, weights::AdapterRef> replays = NextToReplay();
  // Each that starts while workers wind down would keep them from leaving.
  const bool lobby_is_open = !switch_change_ && !poison_detector_.isolated() &&
                             !membership_.winding_down();
  std::map<Urgency, weights::AdapterRef> lines;
  if (lobby_is_open) {
    for (const auto& [name, arrival] : registry_.arrivals())
      want(arrival.adapter);
    for (const auto& [name, line] : lobby_) {
      if (!name.empty() && !registry_.arrivals().contains(name))
        lines[line.begin()->first] = registry_.Find(name);
    }
  }
  for (const auto& [urgency, adapter] : replays) want(adapter);
  for (const auto& [urgency, adapter] : lines) want(adapter);
  const std::vector<std::optional<int>> slots =
      epoch_->adapter_slots.Assign(wanted);

  for (const auto& [first, adapter] : replays) {
    const std::optional<int> slot =
        adapter == nullptr ? std::nullopt : slots[indices.at(adapter)];
    if (adapter == nullptr || slot) Replay(first, slot);
  }
  if (lobby_is_open && lobby_.contains("")) LeaveLobby("", std::nullopt, now);
  for (const auto& [urgency, adapter] : lines) {
    if (const std::optional<int> slot = slots[indices.at(adapter)])
      LeaveLobby(adapter->name, slot, now);
  }
}

std::map<Urgency, weights::AdapterRef> Controller::NextToReplay() const {
  std::map<Urgency, weights::AdapterRef> next;
  if (const std::optional<scheduler::SequenceId> id =
          poison_detector_.isolated()) {
    const Sequence& sequence = sequences_.at(*id);
    const auto line = held_.fitting().find(sequence.weights);
    const Urgency urgency = {sequence.priority, *id};
    if (line != held_.fitting().end() && line->second.contains(urgency))
      next[urgency] = sequence.weights;
    return next;
  }
  for (const auto& [adapter, line] : held_.fitting()) {
    const auto first = std::ranges::find_if(line, [&](Urgency urgency) {
      return poison_detector_.MayRun(urgency.second);
    });
    if (first != line.end()) next[*first] = adapter;
  }
  return next;
}

// Runs `first`, and all that may run of those behind it in its line.
void Controller::Replay(Urgency first, std::optional<int> slot) {
  const std::set<Urgency>& line =
      held_.fitting().at(sequences_.at(first.second).weights);
  const auto begin = line.find(first);
  for (const Urgency& urgency : std::vector<Urgency>(
           begin,
           poison_detector_.isolated() ? std::next(begin) : line.end())) {
    const scheduler::SequenceId id = urgency.second;
    if (!poison_detector_.MayRun(id)) continue;
    scheduler::PausedSequence paused = held_.Take(urgency);
    replayed_tokens_ += paused.computed;
    poison_detector_.OnRun(id);
    Run(id, std::move(paused), slot);
  }
}

void Controller::FailTooLong(TimePoint now) {
  Clock::duration patience = options_.recovery_timeout;
  if (switch_change_)
    patience = std::min<Clock::duration>(patience, kMaxDelayOfUpdate);
  while (const auto urgency = held_.FindTooLongSince(now - patience)) {
    Fail(urgency->second,
         absl::UnavailableError(absl::StrFormat(
             "the request has %d tokens, and the workers that are left have "
             "room for a context of %d",
             held_.all().at(*urgency).sequence.tokens(),
             epoch_->context_tokens)));
  }
}

void Controller::LeaveLobby(const std::string& name, std::optional<int> slot,
                            TimePoint now) {
  const weights::AdapterRef adapter = registry_.Find(name);
  const auto versions =
      std::make_shared<const scheduler::Versions>(scheduler::Versions{
          .model = model()->version,
          .adapter = slot ? adapter->version : "",
          .fingerprint =
              slot ? weights::FingerprintOf(*adapter, epoch_->fingerprint)
                   : epoch_->fingerprint});
  Line& line = lobby_.at(name);
  for (size_t left = line.size(); left > 0; --left) {
    const Urgency urgency = line.begin()->first;
    const scheduler::SequenceId id = urgency.second;
    scheduler::SequenceRequest& request = line.begin()->second;
    if (const absl::Status same = CheckResumable(request.resumes, *versions);
        !same.ok()) {
      Fail(id, same);
      continue;
    }
    sequences_.at(id).versions = versions;
    sequences_.at(id).weights = adapter;
    scheduler::PausedSequence fresh{std::move(request)};
    line.erase(line.begin());
    if (fresh.tokens() > epoch_->context_tokens) {
      held_.Add(urgency, {std::move(fresh), adapter, now});
    } else {
      Run(id, std::move(fresh), slot);
    }
  }
  lobby_.erase(name);
}

void Controller::Run(scheduler::SequenceId id, scheduler::PausedSequence paused,
                     std::optional<int> slot) {
  Sequence& sequence = sequences_.at(id);
  sequence.slot = slot;
  if (slot) {
    paused.request.adapter = {*slot, sequence.weights->digest};
    epoch_->adapter_slots.Use(*slot);
  }
  epoch_->replays.OnRun(id, sequence.losses);
  epoch_->scheduler.Resume(id, std::move(paused));
}

const scheduler::PausedSequence& Controller::Hold(scheduler::SequenceId id,
                                                  TimePoint now) {
  Sequence& sequence = sequences_.at(id);
  if (const auto slot = std::exchange(sequence.slot, std::nullopt))
    epoch_->adapter_slots.Release(*slot);
  epoch_->replays.OnGone(id);
  const HeldSequences::Held& held =
      held_.Add({sequence.priority, id},
                {epoch_->scheduler.Pause(id), sequence.weights, now});
  return held.sequence;
}

void Controller::Forget(scheduler::SequenceId id) {
  const Sequence sequence = std::move(sequences_.extract(id).mapped());
  poison_detector_.Clear(id);
  if (sequence.versions == nullptr) {
    const auto line = lobby_.find(sequence.adapter);
    line->second.erase({sequence.priority, id});
    if (line->second.empty()) lobby_.erase(line);
    return;
  }
  if (held_.all().contains({sequence.priority, id})) {
    held_.Take({sequence.priority, id});
    return;
  }
  epoch_->replays.OnGone(id);
  epoch_->scheduler.Cancel(id);
  // Workers unload an adapter only after the steps that were sent before.
  if (sequence.slot) epoch_->adapter_slots.Release(*sequence.slot);
}

void Controller::Fail(scheduler::SequenceId id, const absl::Status& why) {
  Forget(id);
  output_.updates.emplace_back(id, why);
}

void Controller::FailStarted(const absl::Status& why,
                             const std::optional<std::string>& adapter) {
  for (auto next = sequences_.begin(); next != sequences_.end();) {
    const auto& [id, sequence] = *next++;
    if (sequence.versions != nullptr &&
        (!adapter || sequence.adapter == *adapter))
      Fail(id, why);
  }
}

void Controller::FailLine(const std::string& name, const absl::Status& why) {
  while (lobby_.contains(name))
    Fail(lobby_.at(name).begin()->first.second, why);
}

}  // namespace anyshard::engine
