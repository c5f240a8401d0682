#include "worker/model/runner.h"

#include <xxhash.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/model/slicing.h"
#include "common/net/conversions.h"
#include "worker/profile/step_tracer.h"
#include "worker/profile/timeline.h"

namespace anyshard::runner {
namespace {

// Each batch size is a CUDA graph, which takes device memory. A larger step
// runs for long enough to hide the time that it takes to queue.
constexpr int64_t kMostRepeatedSequences = 64;

// Every rank of a stage ends with the whole residual, so the ranks of the next
// stage take turns in whom they get it from.
int SourceOf(const v1::ShardPlan& plan, int stage, int64_t rank) {
  const Range before = net::FromWire(plan.stages(stage - 1));
  return static_cast<int>(before.begin + (rank - before.end) % before.size());
}

std::vector<int> SinksOf(const v1::ShardPlan& plan) {
  std::vector<int> sinks;
  const int next = plan.stage() + 1;
  if (next == plan.stages_size()) return sinks;
  for (int64_t rank = plan.stages(next).begin(); rank < plan.stages(next).end();
       ++rank) {
    if (SourceOf(plan, next, rank) == plan.rank())
      sinks.push_back(static_cast<int>(rank));
  }
  return sinks;
}

bool AllWithin(const google::protobuf::RepeatedField<int32_t>& values,
               int64_t end) {
  return std::all_of(values.begin(), values.end(), [&](int32_t value) {
    return Range{0, end}.Contains(value);
  });
}

// Kernels trust their indices, so a wrong step must not reach them.
bool IsValid(const v1::Step& step, const model::ModelSpec& model,
             const v1::Capacity& capacity, const lora::AdapterBank& adapters) {
  const Range snapshots = {0, capacity.snapshots()};
  int64_t tokens = 0;
  for (const v1::Chunk& chunk : step.chunks()) {
    const int64_t end = int64_t{chunk.position()} + net::TokenCount(chunk);
    tokens += net::TokenCount(chunk);
    if (chunk.position() < 0 || end > capacity.context_tokens() ||
        chunk.pages_size() != CeilDiv(end, model::kPageTokens) ||
        !Range{0, capacity.slots()}.Contains(chunk.slot()) ||
        (chunk.has_restore_snapshot() &&
         !snapshots.Contains(chunk.restore_snapshot())) ||
        (chunk.has_save_snapshot() &&
         !snapshots.Contains(chunk.save_snapshot())) ||
        (chunk.has_adapter() && !adapters.Holds(chunk.adapter())) ||
        !AllWithin(chunk.pages(), capacity.pages()) ||
        !AllWithin(chunk.tokens(), model.vocabulary) ||
        !Sampler::Accepts(chunk, model.vocabulary)) {
      return false;
    }
  }
  return tokens <= capacity.step_tokens() &&
         step.chunks_size() <= capacity.slots();
}

}  // namespace

std::vector<int> PeersOf(const v1::ShardPlan& plan) {
  std::vector<int> peers = SinksOf(plan);
  if (plan.stage() > 0)
    peers.push_back(SourceOf(plan, plan.stage(), plan.rank()));
  const Range group = net::FromWire(plan.stages(plan.stage()));
  for (int64_t rank = group.begin; rank < group.end; ++rank) {
    if (rank != plan.rank()) peers.push_back(static_cast<int>(rank));
  }
  return peers;
}

absl::StatusOr<std::unique_ptr<Runner>> Runner::Load(
    const model::ModelSpec& model, const v1::ShardPlan& plan,
    const checkpoint::TensorSource& source, loader::WeightStore& store,
    Backend& backend, Collective& collective, profile::Timeline* timeline) {
  std::unique_ptr<Runner> runner(
      new Runner({model, plan, backend, collective,
                  net::FromWire(plan.stages(plan.stage()))}));
  runner->timeline_ = timeline;
  ASSIGN_OR_RETURN(
      runner->blocks_,
      loader::LoadBlocks(model, plan, source, backend, store, runner->memory_));
  RETURN_IF_ERROR(runner->Allocate());
  RETURN_IF_ERROR(backend.Synchronize());
  return runner;
}

absl::Status Runner::Allocate() {
  const v1::Capacity& capacity = rank_.plan.capacity();
  const int64_t tokens = capacity.step_tokens();
  for (const loader::LoadedBlock& block : blocks_) {
    const model::RopeSpec* rope = block.spec->rope();
    if (rope == nullptr || frequencies_.contains(rope)) continue;
    ASSIGN_OR_RETURN(
        frequencies_[rope],
        memory_.Make(DType::kF32, 1, std::ssize(rope->frequencies)));
    rank_.backend.Upload(rope->frequencies.data(), frequencies_[rope]);
    ASSIGN_OR_RETURN(room_.angles[rope],
                     memory_.Make(DType::kF32, tokens, rope->channels()));
  }
  for (View* per_token : {&positions_, &room_.tokens, &room_.slots}) {
    ASSIGN_OR_RETURN(*per_token, memory_.MakeRecords<int32_t>(tokens));
  }
  ASSIGN_OR_RETURN(room_.last_tokens,
                   memory_.MakeRecords<int32_t>(capacity.slots()));
  ASSIGN_OR_RETURN(room_.chunks,
                   memory_.MakeRecords<ChunkInfo>(capacity.slots()));
  ASSIGN_OR_RETURN(room_.residual,
                   memory_.Make(DType::kF32, tokens, rank_.model.hidden));
  adapters_.emplace(rank_, blocks_);
  ASSIGN_OR_RETURN(adapter_products_,
                   lora::AdapterProducts::Create(*adapters_, memory_));
  ASSIGN_OR_RETURN(
      layers_, LayerStack::Create(rank_, blocks_,
                                  adapter_products_->spare_words(), memory_));
  if (blocks_.back().spec->kind == model::BlockKind::kHead) {
    ASSIGN_OR_RETURN(const Head head,
                     Head::Create(rank_, blocks_.back(), memory_));
    head_.emplace(head);
  }
  ASSIGN_OR_RETURN(room_.pages,
                   memory_.MakeRecords<int32_t>(
                       capacity.slots() *
                       CeilDiv(capacity.context_tokens(), model::kPageTokens)));
  return absl::OkStatus();
}

lora::AdapterProducts* Runner::UploadAdapters(const v1::Step& step) {
  bool any = false;
  for (const v1::Chunk& chunk : step.chunks()) {
    if (chunk.has_adapter()) adapters_->Use(chunk.adapter());
    any |= chunk.has_adapter();
  }
  if (!any) return nullptr;
  adapter_products_->Upload(step);
  return adapter_products_.get();
}

absl::StatusOr<Batch> Runner::Upload(const v1::Step& step) {
  if (!IsValid(step, rank_.model, rank_.plan.capacity(), *adapters_))
    return absl::InternalError(
        absl::StrCat("step ", step.id(), " does not fit the plan"));
  std::vector<int32_t> tokens, positions, slots, pages;
  std::vector<ChunkInfo> chunks;
  for (const v1::Chunk& chunk : step.chunks()) {
    chunks.push_back({.first_token = static_cast<int32_t>(tokens.size()),
                      .tokens = net::TokenCount(chunk),
                      .position = chunk.position(),
                      .page_table = static_cast<int32_t>(pages.size()),
                      .slot = chunk.slot()});
    pages.insert(pages.end(), chunk.pages().begin(), chunk.pages().end());
    for (int i = 0; i < net::TokenCount(chunk); ++i) {
      const int32_t position = chunk.position() + i;
      tokens.push_back(chunk.tokens().empty() ? -1 - chunk.slot()
                                              : chunk.tokens(i));
      positions.push_back(position);
      slots.push_back(chunk.pages(position / model::kPageTokens) *
                          model::kPageTokens +
                      position % model::kPageTokens);
    }
  }
  Backend& backend = rank_.backend;
  const Range rows = {0, std::ssize(tokens)};
  UploadRecords(backend, positions, positions_);
  UploadRecords(backend, pages, room_.pages);
  return Batch{.tokens = UploadRecords(backend, tokens, room_.tokens),
               .last_tokens = room_.last_tokens,
               .slots = UploadRecords(backend, slots, room_.slots),
               .angles = room_.angles,
               .chunks = UploadRecords(backend, chunks, room_.chunks),
               .pages = room_.pages,
               .residual = room_.residual.Rows(rows),
               .adapters = UploadAdapters(step)};
}

absl::Status Runner::Forward(const Batch& batch,
                             const LayerStack::Observer& observer) {
  const v1::ShardPlan& plan = rank_.plan;
  const View residual = batch.residual;
  const Range rows = {0, residual.rows};
  for (const auto& [rope, angles] : batch.angles) {
    rank_.backend.RopeAngles(positions_.Rows(rows), frequencies_.at(rope),
                             rope->magnitude, angles.Rows(rows));
  }
  if (plan.stage() > 0)
    RETURN_IF_ERROR(
        rank_.collective.Receive(SourceOf(plan, plan.stage(), plan.rank()),
                                 residual.address, residual.bytes()));
  RETURN_IF_ERROR(RunLayers(batch, observer));
  for (const int next : SinksOf(plan))
    RETURN_IF_ERROR(
        rank_.collective.Send(next, residual.address, residual.bytes()));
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

void Runner::CopyState(int64_t from, int64_t to) {
  for (const loader::LoadedBlock& block : blocks_) {
    if (block.state)
      rank_.backend.Copy(block.state.Rows({from, from + 1}),
                         block.state.Rows({to, to + 1}));
  }
}

absl::Status Runner::Run(const v1::Step& step, const ResultSink& sink) {
  const bool leads_stage = rank_.plan.rank() == rank_.group.begin;
  const int64_t first_snapshot = rank_.plan.capacity().slots();
  ASSIGN_OR_RETURN(const Batch batch, Upload(step));
  v1::StepResult result;

  for (const v1::Chunk& chunk : step.chunks()) {
    if (chunk.has_restore_snapshot())
      CopyState(first_snapshot + chunk.restore_snapshot(), chunk.slot());
  }
  if (std::ranges::any_of(step.chunks(), &v1::Chunk::trace)) {
    RETURN_IF_ERROR(Forward(batch, [&](int block) {
      return leads_stage ? Trace(step, block, batch.residual, result)
                         : absl::OkStatus();
    }));
  } else if (batch.tokens.rows == batch.chunks.rows &&
             batch.chunks.rows <= kMostRepeatedSequences) {
    // Decoding, whose calls depend on the number of sequences, and on whether
    // any has an adapter.
    const uint64_t key =
        2 * batch.tokens.rows + (batch.adapters != nullptr ? 1 : 0);
    RETURN_IF_ERROR(
        rank_.backend.Repeat(key, [&] { return Forward(batch, {}); }));
  } else {
    RETURN_IF_ERROR(Forward(batch, {}));
  }
  for (const v1::Chunk& chunk : step.chunks()) {
    if (chunk.has_save_snapshot())
      CopyState(chunk.slot(), first_snapshot + chunk.save_snapshot());
  }
  if (head_) {
    const profile::Timeline::Span span(
        timeline_, profile::Timeline::Kind::kBlock,
        profile::SpanNameOf(model::BlockKind::kHead));
    RETURN_IF_ERROR(head_->Run(step, batch, sink, result));
  }

  int32_t overflows = 0;
  rank_.backend.Download(layers_->overflows(), &overflows);
  rank_.backend.Zero(layers_->overflows());
  RETURN_IF_ERROR(rank_.backend.Synchronize());
  sum_overflows_ = overflows;

  if (!leads_stage) result.Clear();  // It would repeat the leader's.
  result.set_step_id(step.id());
  if (step.all_ranks_reply() || (head_ && leads_stage)) sink(std::move(result));
  return absl::OkStatus();
}

absl::Status Runner::Trace(const v1::Step& step, int block, View residual,
                           v1::StepResult& result) {
  Range rows;
  for (int index = 0; index < step.chunks_size(); ++index) {
    rows = {rows.end, rows.end + net::TokenCount(step.chunks(index))};
    if (!step.chunks(index).trace()) continue;
    std::vector<float> states(residual.Rows(rows).size());
    rank_.backend.Download(residual.Rows(rows), states.data());
    RETURN_IF_ERROR(rank_.backend.Synchronize());
    v1::ChunkResult& entry = *result.add_chunks();
    entry.set_chunk(index);
    v1::BlockTrace& trace = *entry.add_traces();
    trace.set_block(block);
    for (int64_t row = 0; row < rows.size(); ++row)
      trace.add_hashes(XXH3_64bits(&states[row * residual.columns],
                                   residual.columns * sizeof(float)));
  }
  return absl::OkStatus();
}

}  // namespace anyshard::runner
