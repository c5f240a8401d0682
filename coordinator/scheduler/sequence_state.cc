#include "coordinator/scheduler/sequence_state.h"

namespace anyshard::scheduler {

void SequenceState::SetUpSlot(v1::SlotSetup& setup) const {
  if (request.adapter) setup.set_adapter(request.adapter->slot);
  if (request.max_tokens == 0) return;
  v1::Sampler& sampler = *setup.mutable_sampler() = request.sampler;
  sampler.mutable_bias()->insert(request.bias.begin(), request.bias.end());
  if (drawn() < request.min_tokens) {
    sampler.mutable_stop_ids()->Add(request.stop_ids.begin(),
                                    request.stop_ids.end());
    sampler.set_min_length(prompt_size + request.min_tokens);
  }
  if (sampler.has_penalties()) {
    const auto prompt_end = tokens.begin() + prompt_size;
    v1::History& history = *sampler.mutable_history();
    history.mutable_prompt()->Add(tokens.begin(), prompt_end);
    history.mutable_output()->Add(prompt_end, tokens.end());
  }
}

int StepInFlight::tokens() const {
  int64_t count = 0;
  for (const Entry& entry : entries) count += entry.positions.size();
  return static_cast<int>(count);
}

}  // namespace anyshard::scheduler
