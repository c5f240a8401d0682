#include "coordinator/scheduler/scheduler.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"

namespace anyshard::scheduler {

struct Scheduler::Sequence {
  SequenceId id;
  SequenceRequest request;      // Without its prompt, which starts `tokens`.
  std::vector<int32_t> tokens;  // All that the coordinator has heard of.
  int prompt_size;
  std::vector<Prefix> named;  // The start of what prefixes() returns.
  // Prompt tokens whose scores, logits, traces or states are delivered.
  int reported = 0;
  std::optional<TimePoint> started;
  int cached_tokens = 0;
  int computed = 0;  // As in PausedSequence.
  bool ended = false;
  MaskTracker masks;

  // While it runs.
  int slot = -1;
  bool slot_set_up = false;
  PageTables tables;
  int planned = 0;    // Positions that are computed or in flight.
  int published = 0;  // Pages.
  int steps_in_flight = 0;
  int draws_in_flight = 0;
  TokenMask slot_mask;   // The last that the workers were sent.
  bool overdue = false;  // Its draws in flight do not count.

  // While it runs, with recurrent state.
  struct Saved {
    SnapshotId snapshot;
    int position;
  };
  std::optional<SnapshotId> restore;  // Before its first chunk.
  std::vector<int> snapshot_points;   // In the prompt.
  int last_snapshot_at = 0;
  std::optional<Saved> unpublished;  // Until its last token is known.
  std::optional<Prefix> answer_snapshot;

  std::pair<int, SequenceId> urgency() const { return {request.priority, id}; }
  int known() const { return static_cast<int>(tokens.size()); }
  int generated() const { return known() - prompt_size; }
  int drawn() const { return generated() + draws_in_flight; }
  // The pooled positions that are not yet delivered.
  Range unpooled() const {
    return {std::max<int64_t>(request.pooled.begin, reported),
            request.pooled.end};
  }
  bool inspects() const {
    return (request.prompt_logprobs || request.logits || request.trace) &&
           reported < prompt_size;
  }
  // Through the last page that `tokens` fill.
  Prefixes prefixes() {
    while (named.size() * model::kPageTokens <= tokens.size()) {
      const auto page =
          std::span(tokens).subspan((named.size() - 1) * model::kPageTokens);
      named.push_back(Extend(named.back(), page.first<model::kPageTokens>()));
    }
    return named;
  }
  void SetUpSlot(v1::SlotSetup& setup) const;
};

void Scheduler::Sequence::SetUpSlot(v1::SlotSetup& setup) const {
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

struct Scheduler::StepInFlight {
  struct Entry {
    Sequence* sequence;
    Range positions;
    bool draws;
    bool pools;
    std::optional<int> mask;  // The size of the output that its draw follows.
    v1::ChunkResult result;
  };
  uint64_t id;
  bool lacks_masks = false;
  int replies_awaited = 1;
  std::vector<Entry> entries;  // One for each chunk.
};

struct Scheduler::CacheHit {
  int pages = 0;
  std::optional<SnapshotPool::Hit> snapshot;
  // Where the tokens part from others that are cached, if they do.
  int fork = 0;
};

namespace {

// Pipeline stages get smaller chunks, so that a single prompt occupies them
// all, but none so small that reading the weights outweighs the arithmetic.
constexpr int kMinPipelineTokens = 128;

// Puts the ranks' columns together, leaving out the first `skipped` rows.
absl::StatusOr<std::vector<float>> JoinLogits(const v1::ChunkResult& result,
                                              int64_t rows, int64_t skipped,
                                              int64_t vocabulary) {
  std::vector<float> logits(rows * vocabulary);
  int64_t filled = 0;
  for (const v1::LogitsPart& part : result.logits()) {
    if (part.columns() <= 0) continue;
    const size_t row_bytes = part.columns() * sizeof(float);
    const auto part_rows =
        static_cast<int64_t>(part.values().size() / row_bytes);
    if (part.first_row() < 0 || part.first_row() + part_rows > rows ||
        part.first_id() < 0 ||
        int64_t{part.first_id()} + part.columns() > vocabulary)
      break;
    for (int64_t row = 0; row < part_rows; ++row) {
      std::memcpy(
          &logits[(part.first_row() + row) * vocabulary + part.first_id()],
          part.values().data() + row * row_bytes, row_bytes);
    }
    filled += part_rows * part.columns();
  }
  if (filled != std::ssize(logits))
    return absl::InternalError(
        "the workers' logits do not cover the vocabulary");
  logits.erase(logits.begin(), logits.begin() + skipped * vocabulary);
  return logits;
}

}  // namespace

Scheduler::Scheduler(const SchedulerOptions& options)
    : options_(options),
      cache_(options.capacity, options.prefix_caching),
      snapshots_(options.recurrent && options.prefix_caching
                     ? options.capacity.snapshots()
                     : 0) {
  for (int slot = options.capacity.slots(); slot-- > 0;)
    free_slots_.push_back(slot);
}

Scheduler::~Scheduler() = default;

void Scheduler::Resume(SequenceId id, PausedSequence paused) {
  SequenceRequest& request = paused.request;
  auto sequence = std::make_unique<Sequence>();
  sequence->id = id;
  sequence->tokens = std::exchange(request.prompt, {});
  sequence->prompt_size = sequence->known();
  for (const int32_t token : std::exchange(request.output, {}))
    sequence->tokens.push_back(token);
  sequence->reported = request.reported;
  sequence->started = paused.started;
  sequence->cached_tokens = paused.cached_tokens;
  sequence->computed = paused.computed;
  sequence->named = {EmptyPrefix(
      request.cache_salt, request.adapter ? request.adapter->digest : "")};
  sequence->request = std::move(request);
  waiting_[sequence->urgency()] = sequence.get();
  sequences_[id] = std::move(sequence);
}

PausedSequence Scheduler::Pause(SequenceId id) {
  Sequence& sequence = *sequences_.at(id);
  PausedSequence paused{.request = sequence.request,
                        .started = sequence.started,
                        .cached_tokens = sequence.cached_tokens,
                        .computed = sequence.computed,
                        .on_new_ground = sequence.steps_in_flight > 0 &&
                                         sequence.planned > sequence.computed};
  const auto prompt_end = sequence.tokens.begin() + sequence.prompt_size;
  paused.request.prompt.assign(sequence.tokens.begin(), prompt_end);
  paused.request.output.assign(prompt_end, sequence.tokens.end());
  paused.request.reported = sequence.reported;
  End(sequence);
  return paused;
}

bool Scheduler::HasOutgrownContext(SequenceId id) const {
  return sequences_.at(id)->known() > options_.capacity.context_tokens();
}

void Scheduler::Cancel(SequenceId id) {
  if (const auto found = sequences_.find(id); found != sequences_.end())
    End(*found->second);
}

void Scheduler::End(Sequence& sequence) {
  sequence.ended = true;
  waiting_.erase(sequence.urgency());
  running_.erase(sequence.urgency());
  if (sequence.steps_in_flight > 0) return;
  Unload(sequence);
  sequences_.erase(SequenceId{sequence.id});
}

void Scheduler::Unload(Sequence& sequence) {
  cache_.Release(sequence.tables);
  sequence.slot_mask = {};
  sequence.overdue = false;
  if (const auto saved = std::exchange(sequence.unpublished, std::nullopt))
    snapshots_.Release(saved->snapshot);
  if (sequence.slot >= 0)
    free_slots_.push_back(std::exchange(sequence.slot, -1));
}

bool Scheduler::IsReady(const Sequence& sequence) const {
  if (sequence.overdue || (!sequence.masks.is_quick() &&
                           sequence.masks.Find(sequence.drawn()) == nullptr))
    return false;
  if (sequence.planned < sequence.known()) return true;
  // With one stage every rank learns each drawn token, so the next step need
  // not wait for the coordinator to hear of it.
  return options_.stages == 1 && sequence.draws_in_flight > 0 &&
         sequence.drawn() < sequence.request.max_tokens &&
         sequence.planned < options_.capacity.context_tokens();
}

// Gives each running sequence the pages for its next chunk, preempting the
// least urgent ones if need be. False if that has to wait for the steps in
// flight.
bool Scheduler::GrowRunning() {
  for (auto next = running_.begin(); next != running_.end();) {
    Sequence& sequence = *next->second;
    if (!IsReady(sequence) ||
        cache_.Grow(std::max(sequence.known(), sequence.planned + 1),
                    sequence.tables)) {
      ++next;
    } else if (!in_flight_.empty()) {
      return false;
    } else {
      const auto victim = std::prev(running_.end());
      if (victim == next) ++next;
      Preempt(*victim->second);
    }
  }
  return true;
}

void Scheduler::Preempt(Sequence& sequence) {
  Unload(sequence);
  waiting_.insert(running_.extract(sequence.urgency()));
  ++preemptions_;
}

Scheduler::CacheHit Scheduler::LookUp(Sequence& sequence) const {
  if (!options_.prefix_caching || sequence.inspects()) return {};
  const Prefixes prefixes = sequence.prefixes();
  // The last token is computed even if it is cached: its logits are needed.
  const Range unpooled = sequence.unpooled();
  const int64_t first_needed =
      unpooled.empty() ? sequence.known() - 1 : unpooled.begin;
  const std::vector<int> hits =
      cache_.Hits(prefixes.first(first_needed / model::kPageTokens + 1));
  CacheHit best;
  if (cache_.IsContinued(prefixes[hits.back()]))
    best.fork = hits.back() * model::kPageTokens;
  for (auto pages = hits.rbegin(); pages != hits.rend(); ++pages) {
    best.pages = *pages;
    best.snapshot = snapshots_.Find(prefixes[*pages]);
    if (best.snapshot || !options_.recurrent) break;
  }
  return best;
}

// How many tokens a waiting sequence has in common with the one behind it.
int Scheduler::SharedWithNextInLine(const Sequence& sequence) const {
  const auto next = waiting_.upper_bound(sequence.urgency());
  if (next == waiting_.end() || next->second->named[0] != sequence.named[0])
    return 0;
  const std::vector<int32_t>& own = sequence.tokens;
  const std::vector<int32_t>& other = next->second->tokens;
  return static_cast<int>(
      std::mismatch(own.begin(), own.end(), other.begin(), other.end()).first -
      own.begin());
}

bool Scheduler::Admit(Sequence& sequence, TimePoint now) {
  if (free_slots_.empty()) return false;
  const CacheHit hit = LookUp(sequence);
  // The step that is being planned saves it: the next one can start from there.
  if (hit.snapshot && hit.snapshot->step > last_step_) return false;
  // Without a page to spare for each of the others, this one would soon be
  // preempted.
  if (!cache_.Admit(Prefixes(sequence.named).first(hit.pages + 1),
                    sequence.known(), std::ssize(running_), sequence.tables))
    return false;

  sequence.published = hit.pages;
  sequence.planned = hit.pages * model::kPageTokens;
  if (hit.snapshot) {
    sequence.restore = hit.snapshot->snapshot;
    snapshots_.MarkRestored(*sequence.restore);
  }
  sequence.last_snapshot_at = sequence.planned;
  // Prompts that are scored come with others that are, and none of them can
  // hit.
  if (snapshots_.capacity() > 0 && !sequence.inspects()) {
    sequence.snapshot_points = PromptSnapshotPoints(
        options_.spacing, sequence.planned, sequence.prompt_size,
        {hit.fork, SharedWithNextInLine(sequence)});
  }
  sequence.slot = free_slots_.back();
  free_slots_.pop_back();
  sequence.slot_set_up = false;
  if (!sequence.started) {
    sequence.started = now;
    sequence.cached_tokens = sequence.planned;
  }
  running_.insert(waiting_.extract(sequence.urgency()));
  return true;
}

void Scheduler::Publish(Sequence& sequence) {
  if (!options_.prefix_caching) return;
  for (int& page = sequence.published;
       page < std::min(sequence.planned, sequence.known()) / model::kPageTokens;
       ++page) {
    const Prefixes prefixes = sequence.prefixes();
    cache_.Publish(prefixes, page, sequence.tables);
    const int end = (page + 1) * model::kPageTokens;
    if (!sequence.unpublished || sequence.unpublished->position != end)
      continue;
    snapshots_.Publish(sequence.unpublished->snapshot, prefixes[page + 1]);
    sequence.unpublished.reset();
    if (end >= sequence.prompt_size)
      sequence.answer_snapshot = prefixes[page + 1];
  }
}

// Has a chunk that could go on to `end` save a snapshot, if one is due. Returns
// where the chunk ends: state can be copied only there.
int Scheduler::PlanSnapshot(Sequence& sequence, int end, v1::Chunk& chunk) {
  const auto save = [&](int position, std::optional<Prefix> outdated) {
    if (position <= sequence.known() &&
        snapshots_.Find(sequence.prefixes()[position / model::kPageTokens]))
      return false;
    const auto snapshot = snapshots_.Take(last_step_ + 1, outdated);
    if (!snapshot) return false;
    chunk.set_save_snapshot(*snapshot);
    sequence.unpublished = {*snapshot, position};
    sequence.last_snapshot_at = position;
    return true;
  };
  for (const int point : sequence.snapshot_points) {
    if (point > sequence.planned && point <= end && save(point, std::nullopt))
      return point;
  }
  // Where an answer ends is known too late, so one snapshot trails it. Many a
  // template drops the answer's reasoning, so prompts have the first claim.
  if (end >= sequence.prompt_size &&
      end % options_.spacing.answer_interval == 0 &&
      end - sequence.last_snapshot_at >= options_.spacing.min_gain &&
      2 * std::ssize(running_) <= snapshots_.capacity())
    save(end, sequence.answer_snapshot);
  return end;
}

// Returns the number of tokens added.
int Scheduler::AddChunk(Sequence& sequence, int budget, v1::Step& step,
                        StepInFlight& flight) {
  const SequenceRequest& request = sequence.request;
  const auto tokens = sequence.tokens.begin();
  const int begin = sequence.planned;
  v1::Chunk& chunk = *step.add_chunks();
  if (const auto snapshot = std::exchange(sequence.restore, std::nullopt))
    chunk.set_restore_snapshot(*snapshot);
  const int end = PlanSnapshot(
      sequence, begin + std::clamp(sequence.known() - begin, 1, budget), chunk);
  chunk.set_slot(sequence.slot);
  chunk.set_position(begin);
  if (!std::exchange(sequence.slot_set_up, true))
    sequence.SetUpSlot(*chunk.mutable_setup());
  if (begin < sequence.known())
    chunk.mutable_tokens()->Add(tokens + begin, tokens + end);
  KvCache::AddChanges(end, sequence.tables, chunk);

  if (sequence.inspects() && sequence.reported < end &&
      end <= sequence.prompt_size) {
    chunk.set_logits(request.logits);
    chunk.set_trace(request.trace);
    if (request.logits || request.trace) step.set_all_ranks_reply(true);
    if (request.prompt_logprobs) {
      chunk.mutable_scoring()->set_alternatives(*request.prompt_logprobs);
      chunk.mutable_scoring()->mutable_targets()->Add(
          tokens + begin + 1, tokens + std::min(end + 1, sequence.prompt_size));
    }
  }

  if (const Range pooled = sequence.unpooled().Intersect({begin, end});
      !pooled.empty()) {
    chunk.mutable_pooling()->set_first(static_cast<int>(pooled.begin) - begin);
    chunk.mutable_pooling()->set_count(static_cast<int>(pooled.size()));
  }

  std::optional<int> mask;
  if (end >= sequence.known() && request.max_tokens > 0) {
    chunk.set_draws(true);
    chunk.set_masked(request.masked);
    if (request.masked) mask = sequence.drawn();
    flight.lacks_masks |= request.masked;
    ++sequence.draws_in_flight;
  }

  flight.entries.push_back(
      {&sequence, {begin, end}, chunk.draws(), chunk.has_pooling(), mask});
  ++sequence.steps_in_flight;
  sequence.planned = end;
  Publish(sequence);
  return end - begin;
}

std::optional<v1::Step> Scheduler::PlanStep(TimePoint now) {
  const int stages = options_.stages;
  if (std::ssize(in_flight_) > stages || !GrowRunning()) return std::nullopt;

  const int step_tokens = options_.capacity.step_tokens();
  int budget =
      std::min(step_tokens, std::max(kMinPipelineTokens, step_tokens / stages));
  v1::Step step;
  auto flight = std::make_unique<StepInFlight>();

  // Decoding goes first, so that no prompt delays a stream by more than a step.
  // Equal groups of streams take turns, one for each stage to work on.
  int64_t streams = CeilDiv(std::ssize(running_), stages);
  std::vector<Sequence*> prefilling;
  for (const auto& [urgency, sequence] : running_) {
    if (!IsReady(*sequence)) continue;
    if (sequence->planned + 1 < sequence->known()) {
      prefilling.push_back(sequence);
    } else if (budget > 0 && streams-- > 0) {
      budget -= AddChunk(*sequence, budget, step, *flight);
    }
  }
  for (auto next = prefilling.begin(); budget > 0;) {
    Sequence* first_waiting =
        waiting_.empty() ? nullptr : waiting_.begin()->second;
    const bool its_turn = first_waiting != nullptr &&
                          (next == prefilling.end() ||
                           first_waiting->urgency() < (*next)->urgency());
    if (its_turn && Admit(*first_waiting, now)) {
      budget -= AddChunk(*first_waiting, budget, step, *flight);
    } else if (next != prefilling.end()) {
      budget -= AddChunk(**next++, budget, step, *flight);
    } else {
      break;
    }
  }
  if (flight->entries.empty()) return std::nullopt;
  // No sooner, or a chunk could overwrite what another of this step reads.
  for (const StepInFlight::Entry& entry : flight->entries)
    cache_.Slide(entry.positions.end, entry.sequence->tables);

  step.set_id(flight->id = ++last_step_);
  if (step.all_ranks_reply()) flight->replies_awaited = options_.ranks;
  in_flight_.push_back(std::move(flight));
  return step;
}

MaskWork Scheduler::PlanMasks(TimePoint now) {
  MaskWork work;
  for (const auto& [urgency, sequence] : running_) {
    if (!sequence->request.masked) continue;
    if (std::optional<MaskQuery> query = sequence->masks.Ask(
            sequence->id,
            std::span(sequence->tokens).subspan(sequence->prompt_size), now))
      work.queries.push_back(*std::move(query));
  }
  for (const std::unique_ptr<StepInFlight>& flight : in_flight_) {
    if (!flight->lacks_masks) continue;
    std::optional<StepMasks> masks = TakeMasks(*flight, now);
    if (!masks) break;
    work.masks.push_back(*std::move(masks));
  }
  return work;
}

// Nothing while the step has to wait for any of them.
std::optional<StepMasks> Scheduler::TakeMasks(StepInFlight& flight,
                                              TimePoint now) {
  const auto needs_mask = [](const StepInFlight::Entry& entry) {
    return entry.mask && !entry.sequence->ended && !entry.sequence->overdue;
  };
  for (const StepInFlight::Entry& entry : flight.entries) {
    const MaskTracker& tracker = entry.sequence->masks;
    if (needs_mask(entry) && tracker.Find(*entry.mask) == nullptr &&
        !tracker.IsOverdue(now))
      return std::nullopt;
  }
  flight.lacks_masks = false;
  StepMasks masks = {flight.id};
  for (int chunk = 0; chunk < std::ssize(flight.entries); ++chunk) {
    const StepInFlight::Entry& entry = flight.entries[chunk];
    if (!entry.mask) continue;
    masks.entries.push_back({chunk});
    if (!needs_mask(entry)) continue;
    Sequence& sequence = *entry.sequence;
    const TokenMask* mask = sequence.masks.Find(*entry.mask);
    if (mask == nullptr) {
      sequence.overdue = true;
    } else if (mask->begin() != sequence.slot_mask.begin()) {
      masks.entries.back().mask = sequence.slot_mask = *mask;
    }
  }
  return masks;
}

void Scheduler::OnMask(SequenceId id, int output_size, TokenMask mask,
                       TimePoint now) {
  const auto found = sequences_.find(id);
  if (found == sequences_.end() || found->second->ended) return;
  found->second->masks.Take(output_size, std::move(mask), now);
  RestartIfAble(*found->second);
}

// Its slot has taken in a token that was drawn without its mask.
void Scheduler::RestartIfAble(Sequence& sequence) {
  if (sequence.overdue && sequence.steps_in_flight == 0 &&
      sequence.masks.Find(sequence.generated()) != nullptr)
    Preempt(sequence);
}

absl::StatusOr<std::vector<SequenceUpdate>> Scheduler::OnResult(
    v1::StepResult result) {
  const uint64_t place =
      in_flight_.empty() ? 0 : result.step_id() - in_flight_.front()->id;
  if (place >= in_flight_.size())
    return absl::InternalError(absl::StrCat("a worker answered step ",
                                            result.step_id(),
                                            ", which is not in flight"));
  StepInFlight& flight = *in_flight_[place];
  for (v1::ChunkResult& chunk : *result.mutable_chunks()) {
    if (!Range{0, std::ssize(flight.entries)}.Contains(chunk.chunk()))
      return absl::InternalError(
          "a worker answered a chunk that does not exist");
    flight.entries[chunk.chunk()].result.MergeFrom(chunk);
  }
  if (!result.more()) --flight.replies_awaited;

  std::vector<SequenceUpdate> updates;
  for (; !in_flight_.empty() && in_flight_.front()->replies_awaited <= 0;
       in_flight_.pop_front()) {
    RETURN_IF_ERROR(Retire(*in_flight_.front(), updates));
  }
  return updates;
}

absl::Status Scheduler::Retire(StepInFlight& flight,
                               std::vector<SequenceUpdate>& updates) {
  for (StepInFlight::Entry& entry : flight.entries) {
    Sequence& sequence = *entry.sequence;
    const SequenceRequest& request = sequence.request;
    v1::ChunkResult& result = entry.result;
    --sequence.steps_in_flight;
    if (sequence.ended) {
      End(sequence);
      continue;
    }

    sequence.computed =
        std::max(sequence.computed, static_cast<int>(entry.positions.end));
    SequenceUpdate update{.id = sequence.id,
                          .started = *sequence.started,
                          .cached_tokens = sequence.cached_tokens};
    update.not_finite = result.not_finite();
    const bool inspected =
        sequence.inspects() && sequence.reported < entry.positions.end;
    if (inspected) {
      const int64_t seen = sequence.reported - entry.positions.begin;
      for (int64_t i = seen; i < result.target_scores_size(); ++i)
        update.prompt_scores.push_back(
            std::move(*result.mutable_target_scores(static_cast<int>(i))));
      for (const v1::BlockTrace& trace : result.traces()) {
        if (seen < trace.hashes_size())
          update.traces[trace.block()].assign(trace.hashes().begin() + seen,
                                              trace.hashes().end());
      }
      if (request.logits) {
        ASSIGN_OR_RETURN(update.logits,
                         JoinLogits(result, entry.positions.size(), seen,
                                    options_.vocabulary));
      }
      sequence.reported = static_cast<int>(entry.positions.end);
    }

    if (entry.pools) {
      update.state_sum.assign(result.state_sum().begin(),
                              result.state_sum().end());
      sequence.reported = static_cast<int>(entry.positions.end);
    }

    if (entry.draws) --sequence.draws_in_flight;
    if (entry.draws && !sequence.overdue) {
      if (!result.has_token() ||
          !Range{0, options_.vocabulary}.Contains(result.token()))
        return absl::InternalError("a worker drew no valid token");
      update.token = result.token();
      if (result.has_token_score())
        update.token_score = std::move(*result.mutable_token_score());
      sequence.tokens.push_back(result.token());
      Publish(sequence);
    }
    if (update.token && std::count(request.stop_ids.begin(),
                                   request.stop_ids.end(), *update.token) > 0) {
      update.finish = v1::FINISH_REASON_STOP;
    } else if (entry.positions.end >= sequence.prompt_size &&
               sequence.generated() == request.max_tokens) {
      update.finish = v1::FINISH_REASON_LENGTH;
    }

    const bool finished = update.finish != v1::FINISH_REASON_UNSPECIFIED;
    if (inspected || entry.pools || update.token || finished)
      updates.push_back(std::move(update));
    if (finished) {
      End(sequence);
    } else {
      RestartIfAble(sequence);
    }
  }
  return absl::OkStatus();
}

SchedulerStats Scheduler::stats() const {
  return {.running = static_cast<int>(running_.size()),
          .waiting = static_cast<int>(waiting_.size()),
          .pages_in_use = cache_.in_use(),
          .pages_cached = cache_.cached(),
          .cache_usage = cache_.usage(),
          .snapshots_cached = snapshots_.cached(),
          .preemptions = preemptions_};
}

}  // namespace anyshard::scheduler
