// How the controller moves a sequence between the lobby, the scheduler and the
// hold.

#include <algorithm>
#include <map>

#include "absl/strings/str_format.h"
#include "coordinator/engine/controller.h"

namespace anyshard {
namespace {

absl::Status CheckResumable(const std::optional<Versions>& began,
                            const Versions& now) {
  if (!began || (began->model == now.model && began->adapter == now.adapter))
    return absl::OkStatus();
  const bool model = began->model != now.model;
  return absl::FailedPreconditionError(absl::StrFormat(
      "the stream cannot be resumed: it began with version %.256s of the %s, "
      "and the server now has %s. Send the request afresh",
      model ? began->model : began->adapter, model ? "weights" : "adapter",
      model ? now.model : now.adapter));
}

}  // namespace

absl::Status CheckSequence(const SequenceRequest& request,
                           const ModelSpec& model, int context_tokens) {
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

void Controller::Submit(SequenceId id, SequenceRequest request,
                        const std::string& adapter) {
  sequences_[id] = {.adapter = adapter, .priority = request.priority};
  const Urgency urgency = {request.priority, id};
  lobby_[adapter].emplace(urgency, std::move(request));
  if (!adapter.empty() && registry_.Find(adapter) == nullptr)
    Fail(id, NoSuchAdapter(adapter));
}

void Controller::Cancel(SequenceId id) {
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
  std::vector<AdapterRef> wanted;
  std::map<AdapterRef, size_t> indices;
  const auto want = [&](const AdapterRef& adapter) {
    if (adapter != nullptr && indices.emplace(adapter, wanted.size()).second)
      wanted.push_back(adapter);
  };
  const std::vector<Urgency> resumable = Resumable(now);
  // Each that starts while workers wind down would keep them from leaving.
  const bool lobby_is_open =
      !switch_change_ && !blame_.isolating() && !membership_.winding_down();
  std::map<Urgency, AdapterRef> lines;
  if (lobby_is_open) {
    for (const auto& [name, arrival] : registry_.arrivals())
      want(arrival.adapter);
    for (const auto& [name, line] : lobby_) {
      if (!name.empty() && !registry_.arrivals().contains(name))
        lines[line.begin()->first] = registry_.Find(name);
    }
  }
  for (const Urgency& urgency : resumable)
    want(sequences_.at(urgency.second).weights);
  for (const auto& [urgency, adapter] : lines) want(adapter);
  const std::vector<std::optional<int>> places = epoch_->places.Assign(wanted);

  for (const Urgency& urgency : resumable) {
    const SequenceId id = urgency.second;
    const AdapterRef& adapter = sequences_.at(id).weights;
    const std::optional<int> place =
        adapter == nullptr ? std::nullopt : places[indices.at(adapter)];
    if ((adapter != nullptr && !place) || !blame_.MayRun(id)) continue;
    PausedSequence paused = std::move(held_.extract(urgency).mapped().sequence);
    replayed_tokens_ += paused.computed;
    blame_.OnRun(id);
    Run(id, std::move(paused), place);
  }
  if (lobby_is_open && lobby_.contains("")) LeaveLobby("", std::nullopt, now);
  for (const auto& [urgency, adapter] : lines) {
    if (const std::optional<int> place = places[indices.at(adapter)])
      LeaveLobby(adapter->name, place, now);
  }
}

// Also fails those that have waited too long for a longer context.
std::vector<Controller::Urgency> Controller::Resumable(TimePoint now) {
  std::vector<Urgency> resumable;
  for (auto next = held_.begin(); next != held_.end();) {
    const auto& [urgency, held] = *next++;
    if (held.sequence.tokens() <= epoch_->context_tokens) {
      if (blame_.MayRun(urgency.second)) resumable.push_back(urgency);
    } else if (now - held.since >= options_.recovery_timeout) {
      Fail(urgency.second,
           absl::UnavailableError(absl::StrFormat(
               "the request has %d tokens, and the workers that are left have "
               "room for a context of %d",
               held.sequence.tokens(), epoch_->context_tokens)));
    }
  }
  return resumable;
}

void Controller::LeaveLobby(const std::string& name, std::optional<int> place,
                            TimePoint now) {
  const AdapterRef adapter = registry_.Find(name);
  const auto versions = std::make_shared<const Versions>(
      Versions{model()->version, place ? adapter->version : ""});
  Line& line = lobby_.at(name);
  for (size_t left = line.size(); left > 0; --left) {
    const Urgency urgency = line.begin()->first;
    const SequenceId id = urgency.second;
    SequenceRequest& request = line.begin()->second;
    if (const absl::Status same = CheckResumable(request.resumes, *versions);
        !same.ok()) {
      Fail(id, same);
      continue;
    }
    sequences_.at(id).versions = versions;
    sequences_.at(id).weights = adapter;
    PausedSequence fresh{std::move(request)};
    line.erase(line.begin());
    // The epoch may have changed since it was accepted.
    if (fresh.tokens() > epoch_->context_tokens) {
      held_[urgency] = {std::move(fresh), now};
    } else {
      Run(id, std::move(fresh), place);
    }
  }
  lobby_.erase(name);
}

void Controller::Run(SequenceId id, PausedSequence paused,
                     std::optional<int> place) {
  Sequence& sequence = sequences_.at(id);
  sequence.place = place;
  if (place) {
    paused.request.adapter = {*place, sequence.weights->digest};
    epoch_->places.Use(*place);
  }
  epoch_->scheduler.Resume(id, std::move(paused));
}

const PausedSequence& Controller::Hold(SequenceId id, TimePoint now) {
  Sequence& sequence = sequences_.at(id);
  if (const auto place = std::exchange(sequence.place, std::nullopt))
    epoch_->places.Release(*place);
  Held& held = held_[{sequence.priority, id}];
  held = {epoch_->scheduler.Pause(id), now};
  return held.sequence;
}

void Controller::Forget(SequenceId id) {
  const Sequence sequence = std::move(sequences_.extract(id).mapped());
  blame_.Clear(id);
  if (sequence.versions == nullptr) {
    const auto line = lobby_.find(sequence.adapter);
    line->second.erase({sequence.priority, id});
    if (line->second.empty()) lobby_.erase(line);
    return;
  }
  if (held_.erase({sequence.priority, id}) > 0) return;
  epoch_->scheduler.Cancel(id);
  // Workers unload an adapter only after the steps that were sent before.
  if (sequence.place) epoch_->places.Release(*sequence.place);
}

void Controller::Fail(SequenceId id, const absl::Status& why) {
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

}  // namespace anyshard
