#include "worker/model/runner.h"

#include <xxhash.h>

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "common/base/clock.h"
#include "worker/profile/step_tracer.h"
#include "worker/profile/timeline.h"

namespace anyshard::runner {
namespace {

// Each batch size is a CUDA graph, which takes device memory. A larger step
// runs for long enough to hide the time that it takes to queue.
constexpr int64_t kMostRepeatedSequences = 64;

// Every rank of a stage ends with the whole residual, so the ranks of the next
// stage take turns in whom they get it from.
int SourceOf(const ShardPlan& plan, int stage, int64_t rank) {
  const Range before = plan.stages[stage - 1];
  return static_cast<int>(before.begin + (rank - before.end) % before.size());
}

std::vector<int> SinksOf(const ShardPlan& plan) {
  std::vector<int> sinks;
  const int next = plan.stage + 1;
  if (next == std::ssize(plan.stages)) return sinks;
  for (int64_t rank = plan.stages[next].begin; rank < plan.stages[next].end;
       ++rank) {
    if (SourceOf(plan, next, rank) == plan.rank)
      sinks.push_back(static_cast<int>(rank));
  }
  return sinks;
}

bool IsInRange(const Chunk& chunk, const RankContext& rank) {
  const Capacity& capacity = rank.plan.capacity;
  for (const auto snapshot :
       {chunk.restore_snapshot, chunk.save_snapshot, chunk.checkpoint}) {
    if (snapshot && !Range{0, capacity.snapshots}.Contains(*snapshot))
      return false;
  }
  for (const int32_t token : chunk.tokens) {
    if (!Range{0, rank.model.vocabulary}.Contains(token)) return false;
  }
  const int most_proposals = chunk.draws ? net::kMaxDraftTokens : 0;
  return Range{0, most_proposals + 1}.Contains(chunk.proposals) &&
         Range{0, rank.model.vocabulary}.Contains(chunk.next_token) &&
         !(chunk.masked && chunk.certain() == 0) && chunk.pooled.begin >= 0 &&
         chunk.pooled.end <= chunk.size() && chunk.position >= 0 &&
         chunk.end() + chunk.proposals <= capacity.context_tokens &&
         Sampler::Accepts(chunk, rank.model.vocabulary);
}

}  // namespace

std::vector<int> PeersOf(const ShardPlan& plan) {
  std::vector<int> peers = SinksOf(plan);
  if (plan.stage > 0) peers.push_back(SourceOf(plan, plan.stage, plan.rank));
  const Range group = plan.stages[plan.stage];
  for (int64_t rank = group.begin; rank < group.end; ++rank) {
    if (rank != plan.rank) peers.push_back(static_cast<int>(rank));
  }
  return peers;
}

absl::StatusOr<std::unique_ptr<Runner>> Runner::Load(
    const model::ModelSpec& model, const ShardPlan& plan,
    loader::Sources sources, loader::WeightStore& store, Backend& backend,
    Collective& collective, profile::Timeline* timeline) {
  std::unique_ptr<Runner> runner(
      new Runner({model, plan, backend, collective, plan.stages[plan.stage]}));
  runner->timeline_ = timeline;
  ASSIGN_OR_RETURN(runner->blocks_,
                   loader::LoadBlocks(model, plan, sources, backend, store,
                                      runner->memory_));
  runner->reserve_.emplace(backend, plan.capacity, runner->blocks_);
  RETURN_IF_ERROR(runner->Allocate());
  RETURN_IF_ERROR(backend.Synchronize());
  return runner;
}

absl::Status Runner::Allocate() {
  const auto first_to_draft = std::ranges::find_if(
      blocks_, [](const auto& block) { return block.spec->drafts; });
  const std::vector drafting(first_to_draft, blocks_.end());
  blocks_.erase(first_to_draft, blocks_.end());
  ASSIGN_OR_RETURN(const Inputs inputs,
                   Inputs::Create(rank_, blocks_, memory_));
  inputs_.emplace(inputs);
  adapters_.emplace(rank_, blocks_);
  ASSIGN_OR_RETURN(adapter_products_,
                   lora::AdapterProducts::Create(*adapters_, memory_));
  ASSIGN_OR_RETURN(
      layers_, LayerStack::Create(rank_, blocks_,
                                  adapter_products_->spare_words(), memory_));
  if (blocks_.back().spec->kind == model::BlockKind::kHead) {
    ASSIGN_OR_RETURN(const Head head,
                     Head::Create(rank_, blocks_.back(),
                                  rank_.plan.capacity.slots, memory_));
    head_.emplace(head);
  }
  if (!drafting.empty()) {
    ASSIGN_OR_RETURN(drafter_,
                     Drafter::Create(rank_, *head_, drafting, memory_));
  }
  ASSIGN_OR_RETURN(slots_, SlotTable::Create(rank_, memory_));
  return absl::OkStatus();
}

// Kernels trust their indices, so a wrong step must not reach them.
bool Runner::UpdateSlots(const Step& step) {
  int64_t tokens = 0;
  absl::flat_hash_set<int32_t> taken;
  for (const Chunk& chunk : step.chunks) {
    if (!IsInRange(chunk, rank_) || !taken.insert(chunk.slot).second ||
        !slots_->Update(chunk))
      return false;
    const std::optional<int> adapter = slots_->settings(chunk.slot).adapter;
    if (adapter && !adapters_->Holds(*adapter)) return false;
    tokens += chunk.size();
  }
  return tokens <= rank_.plan.capacity.step_tokens;
}

lora::AdapterProducts* Runner::UploadAdapters(const Step& step) {
  bool any = false;
  std::vector<int32_t> by_token;
  for (const Chunk& chunk : step.chunks) {
    const std::optional<int> adapter = slots_->settings(chunk.slot).adapter;
    if (adapter) adapters_->Use(*adapter);
    any |= adapter.has_value();
    by_token.insert(by_token.end(), chunk.size(),
                    adapter.value_or(lora::AdapterProducts::kNone));
  }
  if (!any) return nullptr;
  adapter_products_->Upload(by_token);
  return adapter_products_.get();
}

absl::StatusOr<Batch> Runner::Upload(const Step& step) {
  if (!UpdateSlots(step))
    return absl::InternalError(
        absl::StrCat("step ", step.id, " does not fit the plan"));
  Batch batch = inputs_->Upload(step.chunks, *slots_);
  batch.output = layers_->OutputOf(batch);
  batch.adapters = UploadAdapters(step);
  return batch;
}

absl::Status Runner::Forward(const Batch& batch,
                             const LayerStack::Observer& observer) {
  const ShardPlan& plan = rank_.plan;
  inputs_->MakeAngles(batch);
  const View passed[] = {batch.residual, batch.carried};
  for (const View view : passed) {
    if (plan.stage == 0 || !view) continue;
    RETURN_IF_ERROR(rank_.collective.Receive(
        SourceOf(plan, plan.stage, plan.rank), view.address, view.bytes()));
  }
  RETURN_IF_ERROR(RunLayers(batch, observer));
  for (const int next : SinksOf(plan)) {
    for (const View view : passed) {
      if (!view) continue;
      RETURN_IF_ERROR(rank_.collective.Send(next, view.address, view.bytes()));
    }
  }
  return absl::OkStatus();
}

absl::Status Runner::RunLayers(const Batch& batch,
                               const LayerStack::Observer& observer) {
  if (timeline_ == nullptr) return layers_->Run(batch, observer);
  TimePoint start = Clock::now();
  return layers_->Run(batch, [&](int block) {
    absl::Status status = observer ? observer(block) : absl::OkStatus();
    const model::BlockSpec& spec = rank_.model.blocks[block];
    start = timeline_->Record(profile::Timeline::Kind::kBlock,
                              profile::SpanNameOf(spec.kind), start,
                              {{{"layer", spec.layer}}});
    return status;
  });
}

absl::Status Runner::RunHead(const Step& step, const Batch& batch,
                             const MaskSource& masks, const ResultSink& sink,
                             StepResult& result) {
  constexpr auto kBlock = profile::Timeline::Kind::kBlock;
  {
    const profile::Timeline::Span span(
        timeline_, kBlock, profile::SpanNameOf(model::BlockKind::kHead));
    RETURN_IF_ERROR(head_->Run(step, *slots_, batch, masks, sink, result));
  }
  if (drafter_ == nullptr) return absl::OkStatus();
  const profile::Timeline::Span span(
      timeline_, kBlock, profile::SpanNameOf(model::BlockKind::kFusion));
  const TimePoint start = Clock::now();
  RETURN_IF_ERROR(drafter_->Run(step, *slots_, batch, result));
  result.drafter_seconds = Seconds(Clock::now() - start);
  return absl::OkStatus();
}

absl::Status Runner::Run(const Step& step, const ResultSink& sink,
                         const MaskSource& masks) {
  const bool leads_stage = rank_.plan.rank == rank_.group.begin;
  const int64_t first_snapshot = rank_.plan.capacity.slots;
  ASSIGN_OR_RETURN(const Batch batch, Upload(step));
  reserve_->NoteUse(step);
  StepResult result = {step.id};

  for (const Chunk& chunk : step.chunks) {
    if (chunk.restore_snapshot)
      CopyState(rank_.backend, blocks_,
                first_snapshot + *chunk.restore_snapshot, chunk.slot);
  }
  RETURN_IF_ERROR(layers_->Fetch(batch));
  if (std::ranges::any_of(step.chunks, &Chunk::trace)) {
    RETURN_IF_ERROR(Forward(batch, [&](int block) {
      return leads_stage ? Trace(step, block, batch.residual, result)
                         : absl::OkStatus();
    }));
  } else if (batch.tokens.rows == batch.chunks.rows &&
             batch.chunks.rows <= kMostRepeatedSequences &&
             batch.checkpoints.copies.empty()) {
    // Decoding, whose calls depend on the number of sequences, and on whether
    // any has an adapter.
    const uint64_t key =
        2 * batch.tokens.rows + (batch.adapters != nullptr ? 1 : 0);
    RETURN_IF_ERROR(
        rank_.backend.Repeat(key, [&] { return Forward(batch, {}); }));
  } else {
    RETURN_IF_ERROR(Forward(batch, {}));
  }
  for (const Chunk& chunk : step.chunks) {
    if (chunk.save_snapshot)
      CopyState(rank_.backend, blocks_, chunk.slot,
                first_snapshot + *chunk.save_snapshot);
  }

  // The head's wait for the device also delivers this.
  rank_.backend.Download(layers_->overflows(), &sum_overflows_);
  rank_.backend.Zero(layers_->overflows());
  RETURN_IF_ERROR(head_ ? RunHead(step, batch, masks, sink, result)
                        : rank_.backend.Synchronize());

  if (!leads_stage) result.chunks.clear();  // They would repeat the leader's.
  if (step.all_ranks_reply || (head_ && leads_stage)) sink(std::move(result));
  return absl::OkStatus();
}

absl::Status Runner::Trace(const Step& step, int block, View residual,
                           StepResult& result) {
  Range rows;
  for (int index = 0; index < std::ssize(step.chunks); ++index) {
    rows = {rows.end, rows.end + step.chunks[index].size()};
    if (!step.chunks[index].trace) continue;
    std::vector<float> states(residual.Rows(rows).size());
    rank_.backend.Download(residual.Rows(rows), states.data());
    RETURN_IF_ERROR(rank_.backend.Synchronize());
    BlockTrace trace = {block};
    for (int64_t row = 0; row < rows.size(); ++row)
      trace.hashes.push_back(XXH3_64bits(&states[row * residual.columns],
                                         residual.columns * sizeof(float)));
    result.chunks.push_back({.chunk = index, .trace = std::move(trace)});
  }
  return absl::OkStatus();
}

}  // namespace anyshard::runner
