#include "coordinator/scheduler/speculator.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "coordinator/speculation/lookup.h"

namespace anyshard::scheduler {
namespace {

using Chances = std::vector<double>;

// A chunk that runs ahead is wasted if a guess before it is wrong. While a
// stage idles, that costs little. Beyond that, it holds up the chunk that
// replaces it.
constexpr double kLeastChanceToFillAStage = 0.3;
constexpr double kLeastChanceToQueue = 0.8;
// About every other guess of a recurrent model runs again after a cut.
constexpr double kTokensPerRecurrentGuess = 1.5;

// Guesses would disturb what else it is to deliver.
bool MayGuess(const v1::Chunk& chunk) {
  return chunk.draws() && !chunk.tokens().empty() && !chunk.has_scoring() &&
         !chunk.logits() && !chunk.trace() && !chunk.has_pooling() &&
         !chunk.has_save_snapshot();
}

}  // namespace

void AddUp(const v1::SpeculationStatus& more, v1::SpeculationStatus& total) {
  total.set_passes(total.passes() + more.passes());
  total.set_tokens(total.tokens() + more.tokens());
  total.set_drafts(total.drafts() + more.drafts());
  total.set_draft_tokens(total.draft_tokens() + more.draft_tokens());
  total.set_accepted_tokens(total.accepted_tokens() + more.accepted_tokens());
  auto& by_position = *total.mutable_accepted_by_position();
  by_position.Resize(net::kMaxDraftTokens, 0);
  for (int i = 0; i < more.accepted_by_position_size(); ++i)
    by_position[i] += more.accepted_by_position(i);
}

// A snapshot that the prefix cache loses can cost far more than guesses save.
int Speculator::MostCheckpoints() const {
  return snapshots_.capacity() / (options_.prefix_caching ? 4 : 1);
}

int Speculator::RoomLeftIn(const SequenceState& sequence) const {
  // No step takes in the last token.
  return std::min(options_.capacity.context_tokens(),
                  sequence.prompt_size + sequence.request.max_tokens - 1) -
         sequence.planned;
}

// It starts with the tokens that are planned but not known, if there are any.
speculation::Draft Speculator::DraftFor(SequenceState& sequence,
                                        int most) const {
  most = std::min(most, RoomLeftIn(sequence));
  if (options_.caches_state()) {
    // The next snapshot needs a chunk without guesses that ends just there.
    const int interval = options_.spacing.answer_interval;
    most = std::min(most, interval - 1 - sequence.planned % interval);
  }
  if (most <= 0 || sequence.overdue || !sequence.masks.is_quick() ||
      (options_.recurrent && MostCheckpoints() == 0))
    return {};
  std::unique_ptr<speculation::Drafter>& own = sequence.drafts.own;
  if (own == nullptr) {
    const auto& make = options_.speculation->make_drafter;
    own = make ? make(static_cast<uint64_t>(sequence.id))
               : std::make_unique<speculation::Lookup>();
  }
  return sequence.drafts.Best(sequence.tokens,
                              sequence.planned - sequence.known() + most);
}

speculation::Tuner::Load Speculator::LoadOf(int tokens, int room) const {
  return {
      .tokens = tokens,
      .room = room,
      .tokens_per_guess = options_.recurrent ? kTokensPerRecurrentGuess : 1};
}

bool Speculator::ShouldWaitFor(const StepInFlight& last) const {
  if (!options_.speculation || options_.stages > 1) return false;
  // Its head waits for them too, and they may bring forced tokens.
  if (last.lacks_masks) return true;
  const int step_tokens = options_.capacity.step_tokens();
  std::vector<Chances> chances;
  int64_t tokens = 0;
  for (const auto& [urgency, sequence] : running_) {
    if (sequence->overdue) continue;
    const Drafts& drafts = sequence->drafts;
    if (!drafts.chunks.empty() || drafts.proposals_in_flight > 0) return true;
    tokens += std::max(1, sequence->known() - sequence->planned);
    if (sequence->draws_in_flight == 0) continue;
    const int unknown = sequence->planned + 1 - sequence->known();
    Chances all = speculation::ChancesOf(
        DraftFor(*sequence, 1 + options_.speculation->most_guesses));
    if (std::ssize(all) > unknown)
      chances.emplace_back(all.begin() + unknown, all.end());
  }
  if (chances.empty() || tokens >= step_tokens) return false;
  const auto count = static_cast<int>(tokens);
  return std::ranges::any_of(
      tuner_.Choose(chances, LoadOf(count, step_tokens - count)),
      [](int length) { return length > 0; });
}

// A guess is not worth another sequence's next page.
int Speculator::Reserve(SequenceState& sequence, int positions) {
  return static_cast<int>(cache_.Reach(sequence.planned + positions,
                                       std::ssize(running_) - 1,
                                       sequence.tables)) -
         sequence.planned;
}

void Speculator::Append(std::span<const speculation::Guess> guesses,
                        v1::Chunk& chunk, StepInFlight::Entry& entry,
                        uint64_t step) {
  SequenceState& sequence = *entry.sequence;
  if (guesses.empty()) return;
  const int count = Reserve(sequence, static_cast<int>(guesses.size()));
  if (count == 0) return;
  std::optional<SnapshotId> checkpoint;
  if (options_.recurrent) {
    if (snapshots_.lent() < MostCheckpoints())
      checkpoint = snapshots_.Take(step, std::nullopt);
    if (!checkpoint) return;
    chunk.set_checkpoint(*checkpoint);
  }
  for (const speculation::Guess& guess : guesses.first(count)) {
    chunk.add_tokens(guess.token);
    sequence.drafts.guessed.push_back(guess.token);
  }
  entry.draft = count;
  chunk.set_draft(count);
  sequence.drafts.chunks.push_back({sequence.planned, checkpoint});
  sequence.planned += count;
  entry.positions.end = sequence.planned;
  KvCache::AddChanges(sequence.planned, sequence.tables, chunk);
}

void Speculator::AddGuesses(int room, v1::Step& step, StepInFlight& flight) {
  if (!options_.speculation) return;
  const size_t chunks = flight.entries.size();
  std::vector<speculation::Draft> drafts(chunks);
  std::vector<Chances> chances(chunks);
  for (int i = 0; i < step.chunks_size() && room > 0; ++i) {
    if (!MayGuess(step.chunks(i))) continue;
    drafts[i] = DraftFor(*flight.entries[i].sequence,
                         options_.speculation->most_guesses);
    chances[i] = speculation::ChancesOf(drafts[i]);
  }
  const std::vector<int> lengths =
      tuner_.Choose(chances, LoadOf(flight.tokens(), room));
  for (int i = 0; i < step.chunks_size(); ++i) {
    Append(std::span(drafts[i]).first(lengths[i]), *step.mutable_chunks(i),
           flight.entries[i], flight.id);
  }
  if (options_.has_drafter) AskForProposals(step, flight);
}

// The next step is taken to be like this one.
void Speculator::AskForProposals(v1::Step& step, StepInFlight& flight) {
  if (options_.recurrent && MostCheckpoints() == 0) return;
  std::vector<Chances> chances(flight.entries.size());
  int tokens = 0;
  for (size_t i = 0; i < chances.size(); ++i) {
    const StepInFlight::Entry& entry = flight.entries[i];
    tokens += entry.draws ? 1 : static_cast<int>(entry.positions.size());
    if (!entry.draws) continue;
    const SequenceState& sequence = *entry.sequence;
    const int most = std::clamp(RoomLeftIn(sequence) - 1, 0,
                                options_.speculation->most_proposals);
    chances[i] = speculation::ChancesOf(speculation::Draft(
        most, {.chance = sequence.drafts.proposed.chance()}));
  }
  speculation::Tuner::Load load =
      LoadOf(tokens, options_.capacity.step_tokens() - tokens);
  load.needs_drafter = true;
  const std::vector<int> lengths = tuner_.Choose(chances, load);
  for (int i = 0; i < step.chunks_size(); ++i) {
    if (lengths[i] == 0) continue;
    StepInFlight::Entry& entry = flight.entries[i];
    SequenceState& sequence = *entry.sequence;
    entry.proposals = Reserve(sequence, lengths[i]);
    step.mutable_chunks(i)->set_proposals(entry.proposals);
    KvCache::AddChanges(sequence.planned + entry.proposals, sequence.tables,
                        *step.mutable_chunks(i));
    if (entry.proposals > 0) ++sequence.drafts.proposals_in_flight;
  }
}

void Speculator::RunAhead(int steps_in_flight, int room, v1::Step& step,
                          StepInFlight& flight) {
  if (!options_.speculation || std::ssize(running_) >= options_.stages) return;
  double best = steps_in_flight < options_.stages ? kLeastChanceToFillAStage
                                                  : kLeastChanceToQueue;
  SequenceState* chosen = nullptr;
  speculation::Draft guesses;
  for (const auto& [urgency, sequence] : running_) {
    // Masks are made for one chunk at a time.
    if (sequence->draws_in_flight == 0 || sequence->request.masked) continue;
    const std::vector<int32_t>& guessed = sequence->drafts.guessed;
    const speculation::Draft draft = DraftFor(
        *sequence, std::min(room, 1 + options_.speculation->most_guesses));
    if (draft.size() <= guessed.size() ||
        !std::ranges::equal(std::span(draft).first(guessed.size()), guessed, {},
                            &speculation::Guess::token))
      continue;
    const double chance = speculation::ChancesOf(draft)[guessed.size()];
    if (chance < best) continue;
    best = chance;
    chosen = sequence;
    guesses.assign(draft.begin() + std::ssize(guessed), draft.end());
  }
  if (chosen == nullptr) return;

  // It counts only if its first token is right, so it is sized as if that were.
  const Chances rest[] = {
      speculation::ChancesOf(std::span(guesses).subspan(1))};
  guesses.resize(1 + tuner_.Choose(rest, LoadOf(1, room - 1)).front());
  v1::Chunk chunk;
  chunk.set_slot(chosen->slot);
  chunk.set_position(chosen->planned);
  chunk.set_draws(true);
  StepInFlight::Entry entry = {.sequence = chosen,
                               .positions = {chosen->planned, chosen->planned},
                               .cuts = chosen->cuts,
                               .draws = true};
  Append(guesses, chunk, entry, flight.id);
  if (entry.draft == 0) return;
  ++chosen->steps_in_flight;
  ++chosen->draws_in_flight;
  *step.add_chunks() = std::move(chunk);
  flight.entries.push_back(std::move(entry));
}

void Speculator::Count(const StepInFlight::Entry& entry, int tokens) {
  const int accepted = std::max(0, tokens - 1);
  counts_.set_passes(counts_.passes() + 1);
  counts_.set_tokens(counts_.tokens() + tokens);
  if (entry.checked() == 0) return;
  counts_.set_drafts(counts_.drafts() + 1);
  counts_.set_draft_tokens(counts_.draft_tokens() + entry.checked());
  counts_.set_accepted_tokens(counts_.accepted_tokens() + accepted);
  auto& by_position = *counts_.mutable_accepted_by_position();
  by_position.Resize(net::kMaxDraftTokens, 0);
  for (int i = 0; i < accepted; ++i) ++by_position[i];
}

void Speculator::Discard(const StepInFlight::Entry& entry) {
  if (entry.proposals > 0) --entry.sequence->drafts.proposals_in_flight;
  if (entry.draft > 0) Count(entry, 0);
}

bool Speculator::Settle(const StepInFlight::Entry& entry) {
  SequenceState& sequence = *entry.sequence;
  Drafts& drafts = sequence.drafts;
  const auto& drawn = entry.result.tokens();
  const auto [wrong, guess] = std::ranges::mismatch(drawn, drafts.guessed);
  if (drawn.size() > 1 + entry.checked() || drawn.end() - wrong > 1)
    return false;
  Count(entry, drawn.size());
  if (entry.proposals > 0) {
    --drafts.proposals_in_flight;
    // A draft model may have a longer vocabulary.
    const auto& proposal = entry.result.proposal();
    const auto end = std::ranges::find_if_not(proposal, [&](int32_t token) {
      return Range{0, options_.vocabulary}.Contains(token);
    });
    drafts.proposed.Offer(sequence.tokens, sequence.known(),
                          {proposal.begin(), end});
  }

  const bool missed = wrong != drawn.end() && guess != drafts.guessed.end();
  if (missed || drawn.size() <= entry.checked()) {
    CutBack(sequence);
    return true;
  }
  drafts.guessed.erase(drafts.guessed.begin(), guess);
  if (entry.draft == 0) return true;
  if (const auto checkpoint = drafts.chunks.front().checkpoint)
    snapshots_.Release(*checkpoint);
  drafts.chunks.pop_front();
  return true;
}

void Speculator::CutBack(SequenceState& sequence) {
  Drafts& drafts = sequence.drafts;
  const int valid = sequence.known() - 1;
  auto last = drafts.chunks.rbegin();
  while (last->begin > valid) ++last;
  const std::optional<SnapshotId> checkpoint =
      std::exchange(last->checkpoint, std::nullopt);
  sequence.planned = checkpoint ? last->begin : valid;
  Forget(sequence);
  sequence.rewind = checkpoint;
  sequence.draws_in_flight = 0;
  ++sequence.cuts;
  // They may have been found after the wrong guesses.
  drafts.forced.Offer(sequence.tokens, sequence.known(), {});
}

void Speculator::Forget(SequenceState& sequence) {
  for (const Drafts::InFlight& chunk :
       std::exchange(sequence.drafts.chunks, {})) {
    if (chunk.checkpoint) snapshots_.Release(*chunk.checkpoint);
  }
  if (const auto checkpoint = std::exchange(sequence.rewind, std::nullopt))
    snapshots_.Release(*checkpoint);
  sequence.drafts.guessed.clear();
}

void Speculator::Time(const StepInFlight& flight, TimePoint now) {
  const TimePoint start =
      std::max(flight.planned, std::exchange(last_end_, now));
  speculation::Tuner::Timing timing = {
      .tokens = flight.tokens(),
      .seconds = Seconds(now - start) - flight.drafter_seconds,
      .overlapped = flight.overlaps && options_.stages > 1,
      .drafter_seconds = flight.drafter_seconds};
  for (const StepInFlight::Entry& entry : flight.entries) {
    if (entry.positions.begin < entry.sequence->prompt_size) return;
    timing.drafter_passes = std::max(timing.drafter_passes, entry.proposals);
  }
  tuner_.Observe(timing);
}

}  // namespace anyshard::scheduler
