#include "coordinator/scheduler/scheduler.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"

namespace anyshard::scheduler {

struct Scheduler::Sequence {
  SequenceId id;
  SequenceRequest request;      // Without its prompt, which starts `tokens`.
  std::vector<int32_t> tokens;  // All that the coordinator has heard of.
  int prompt_size;
  Prefix root{};
  int reported =
      0;  // Prompt tokens whose scores, logits or traces are delivered.
  std::optional<TimePoint> started;
  int cached_tokens = 0;
  int computed = 0;  // As in PausedSequence.
  bool ended = false;

  // While it runs.
  int slot = -1;
  std::vector<PageId> pages;
  int planned = 0;  // Positions that are computed or in flight.
  int published = 0;
  Prefix prefix{};  // Through the published pages.
  bool history_sent = false;
  int steps_in_flight = 0;
  int draws_in_flight = 0;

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
  int drawn() const { return known() - prompt_size + draws_in_flight; }
  bool inspects() const {
    return (request.prompt_logprobs || request.logits || request.trace) &&
           reported < prompt_size;
  }
  PagePool::Tokens Page(int page) const {
    return PagePool::Tokens(&tokens[size_t{model::kPageTokens} * page],
                            model::kPageTokens);
  }
};

struct Scheduler::StepInFlight {
  struct Entry {
    Sequence* sequence;
    Range positions;
    bool draws;
    v1::ChunkResult result;
  };
  uint64_t id;
  int replies_awaited = 1;
  std::vector<Entry> entries;  // One for each chunk.
};

struct Scheduler::CacheHit {
  std::vector<PageId> pages;
  Prefix prefix{};  // Through them.
  std::optional<SnapshotPool::Hit> snapshot;
  // Where the tokens part from others that are cached, if they do.
  int fork = 0;
};

namespace {

// Pipeline stages get smaller chunks, so that a single prompt occupies them
// all, but none so small that reading the weights outweighs the arithmetic.
constexpr int kMinPipelineTokens = 128;

int MaxCachedPages(const SchedulerOptions& options) {
  return options.prefix_caching ? options.capacity.pages() / 4 : 0;
}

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
      pages_(options.capacity.pages(), MaxCachedPages(options)),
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
  sequence->root = EmptyPrefix(request.cache_salt,
                               request.adapter ? request.adapter->digest : "");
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
  for (; !sequence.pages.empty(); sequence.pages.pop_back())
    pages_.Release(sequence.pages.back());
  if (const auto saved = std::exchange(sequence.unpublished, std::nullopt))
    snapshots_.Release(saved->snapshot);
  if (sequence.slot >= 0)
    free_slots_.push_back(std::exchange(sequence.slot, -1));
}

bool Scheduler::IsReady(const Sequence& sequence) const {
  if (sequence.planned < sequence.known()) return true;
  // With one stage every rank learns each drawn token, so the next step need
  // not wait for the coordinator to hear of it.
  return options_.stages == 1 && sequence.draws_in_flight > 0 &&
         sequence.drawn() < sequence.request.max_tokens &&
         sequence.planned < options_.capacity.context_tokens();
}

// Gives each running sequence the page for its next token, preempting the least
// urgent ones if need be. False if that has to wait for the steps in flight.
bool Scheduler::GrowRunning() {
  for (auto next = running_.begin(); next != running_.end();) {
    Sequence& sequence = *next->second;
    if (!IsReady(sequence) ||
        sequence.planned < std::ssize(sequence.pages) * model::kPageTokens) {
      ++next;
    } else if (pages_.available() > 0) {
      sequence.pages.push_back(pages_.Take());
    } else if (!in_flight_.empty()) {
      return false;
    } else {
      const auto victim = std::prev(running_.end());
      if (victim == next) ++next;
      Unload(*victim->second);
      waiting_.insert(running_.extract(victim));
      ++preemptions_;
    }
  }
  return true;
}

Scheduler::CacheHit Scheduler::LookUp(const Sequence& sequence) const {
  // The last token is computed even if it is cached: its logits are needed.
  const int usable = options_.prefix_caching && !sequence.inspects()
                         ? (sequence.known() - 1) / model::kPageTokens
                         : 0;
  Prefix prefix = sequence.root;
  CacheHit best{.prefix = prefix};
  size_t best_pages = 0;
  for (int page = 0; page < usable; ++page) {
    const auto hit = pages_.Find(prefix, sequence.Page(page));
    if (!hit) break;
    best.pages.push_back(hit->page);
    prefix = hit->prefix;
    const auto snapshot = snapshots_.Find(prefix);
    if (options_.recurrent && !snapshot) continue;
    best.prefix = prefix;
    best.snapshot = snapshot;
    best_pages = best.pages.size();
  }
  if (pages_.IsContinued(prefix))
    best.fork = static_cast<int>(best.pages.size()) * model::kPageTokens;
  best.pages.resize(best_pages);
  return best;
}

// How many tokens a waiting sequence has in common with the one behind it.
int Scheduler::SharedWithNextInLine(const Sequence& sequence) const {
  const auto next = waiting_.upper_bound(sequence.urgency());
  if (next == waiting_.end() || next->second->root != sequence.root) return 0;
  const std::vector<int32_t>& own = sequence.tokens;
  const std::vector<int32_t>& other = next->second->tokens;
  return static_cast<int>(
      std::mismatch(own.begin(), own.end(), other.begin(), other.end()).first -
      own.begin());
}

bool Scheduler::Admit(Sequence& sequence, TimePoint now) {
  if (free_slots_.empty()) return false;
  CacheHit hit = LookUp(sequence);
  // The step that is being planned saves it: the next one can start from there.
  if (hit.snapshot && hit.snapshot->step > last_step_) return false;
  std::vector<PageId>& pages = hit.pages;
  const int64_t wanted =
      CeilDiv(sequence.known(), model::kPageTokens) -
      std::count_if(pages.begin(), pages.end(),
                    [&](PageId page) { return pages_.IsInUse(page); });
  // Without a page to spare for each of the others, this one would soon be
  // preempted.
  if (wanted + std::ssize(running_) > pages_.available()) return false;

  for (const PageId page : pages) pages_.Retain(page);
  sequence.published = static_cast<int>(pages.size());
  sequence.planned = sequence.published * model::kPageTokens;
  while (std::ssize(pages) * model::kPageTokens < sequence.known())
    pages.push_back(pages_.Take());
  sequence.pages = std::move(pages);
  sequence.prefix = hit.prefix;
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
  sequence.history_sent = false;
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
    sequence.prefix = pages_.Publish(sequence.pages[page], sequence.prefix,
                                     sequence.Page(page));
    const int end = (page + 1) * model::kPageTokens;
    if (!sequence.unpublished || sequence.unpublished->position != end)
      continue;
    snapshots_.Publish(sequence.unpublished->snapshot, sequence.prefix);
    sequence.unpublished.reset();
    if (end >= sequence.prompt_size) sequence.answer_snapshot = sequence.prefix;
  }
}

bool Scheduler::HasSnapshotAt(const Sequence& sequence, int position) const {
  if (position > sequence.known()) return false;
  Prefix prefix = sequence.prefix;
  for (int page = sequence.published; page < position / model::kPageTokens;
       ++page) {
    const auto hit = pages_.Find(prefix, sequence.Page(page));
    if (!hit) return false;
    prefix = hit->prefix;
  }
  return snapshots_.Find(prefix).has_value();
}

// Has a chunk that could go on to `end` save a snapshot, if one is due. Returns
// where the chunk ends: state can be copied only there.
int Scheduler::PlanSnapshot(Sequence& sequence, int end, v1::Chunk& chunk) {
  const auto save = [&](int position, std::optional<Prefix> outdated) {
    if (HasSnapshotAt(sequence, position)) return false;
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
  if (request.adapter) chunk.set_adapter(request.adapter->slot);
  if (begin < sequence.known())
    chunk.mutable_tokens()->Add(tokens + begin, tokens + end);
  chunk.mutable_pages()->Add(
      sequence.pages.begin(),
      sequence.pages.begin() + CeilDiv(end, model::kPageTokens));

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

  if (end >= sequence.known() && request.max_tokens > 0) {
    v1::Sampler& sampler = *chunk.mutable_sampler() = request.sampler;
    sampler.mutable_bias()->insert(request.bias.begin(), request.bias.end());
    if (sequence.drawn() < request.min_tokens) {
      for (const int32_t id : request.stop_ids)
        (*sampler.mutable_bias())[id] = -std::numeric_limits<float>::infinity();
    }
    if (sampler.has_penalties() &&
        !std::exchange(sequence.history_sent, true)) {
      sampler.mutable_history()->mutable_prompt()->Add(
          tokens, tokens + sequence.prompt_size);
      sampler.mutable_history()->mutable_output()->Add(
          tokens + sequence.prompt_size, sequence.tokens.end());
    }
    ++sequence.draws_in_flight;
  }

  flight.entries.push_back({&sequence, {begin, end}, chunk.has_sampler()});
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

  step.set_id(flight->id = ++last_step_);
  if (step.all_ranks_reply()) flight->replies_awaited = options_.ranks;
  in_flight_.push_back(std::move(flight));
  return step;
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

    if (entry.draws) {
      if (!result.has_token() ||
          !Range{0, options_.vocabulary}.Contains(result.token()))
        return absl::InternalError("a worker drew no valid token");
      update.token = result.token();
      if (result.has_token_score())
        update.token_score = std::move(*result.mutable_token_score());
      sequence.tokens.push_back(result.token());
      --sequence.draws_in_flight;
      Publish(sequence);
    }
    if (update.token && std::count(request.stop_ids.begin(),
                                   request.stop_ids.end(), *update.token) > 0) {
      update.finish = v1::FINISH_REASON_STOP;
    } else if (entry.positions.end >= sequence.prompt_size &&
               sequence.known() - sequence.prompt_size == request.max_tokens) {
      update.finish = v1::FINISH_REASON_LENGTH;
    }

    const bool finished = update.finish != v1::FINISH_REASON_UNSPECIFIED;
    if (inspected || entry.draws || finished)
      updates.push_back(std::move(update));
    if (finished) End(sequence);
  }
  return absl::OkStatus();
}

SchedulerStats Scheduler::stats() const {
  return {.running = static_cast<int>(running_.size()),
          .waiting = static_cast<int>(waiting_.size()),
          .pages_in_use = pages_.in_use(),
          .pages_cached = pages_.cached(),
          .snapshots_cached = snapshots_.cached(),
          .preemptions = preemptions_};
}

}  // namespace anyshard::scheduler
