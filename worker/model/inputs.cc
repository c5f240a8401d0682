#include "worker/model/inputs.h"

#include <algorithm>
#include <vector>

namespace anyshard::runner {

absl::StatusOr<Inputs> Inputs::Create(
    const RankContext& rank, std::span<const loader::LoadedBlock> blocks,
    Workspace& memory) {
  const Capacity& capacity = rank.plan.capacity;
  const int64_t tokens = capacity.step_tokens;
  Inputs inputs(rank);
  Batch& room = inputs.room_;
  for (const loader::LoadedBlock& block : blocks) {
    for (const model::RopeSpec* rope : block.spec->ropes()) {
      View& frequencies = inputs.frequencies_[rope];
      if (frequencies) continue;
      ASSIGN_OR_RETURN(frequencies, memory.Make(DType::kF32, 1,
                                                std::ssize(rope->frequencies)));
      rank.backend.Upload(rope->frequencies.data(), frequencies);
      ASSIGN_OR_RETURN(room.angles[rope],
                       memory.Make(DType::kF32, tokens, rope->channels()));
    }
  }
  for (View* per_token : {&room.positions, &room.tokens}) {
    ASSIGN_OR_RETURN(*per_token, memory.MakeRecords<int32_t>(tokens));
  }
  ASSIGN_OR_RETURN(room.last_tokens,
                   memory.MakeRecords<int32_t>(capacity.slots));
  for (View* per_slot :
       {&room.chunks, &room.checkpoints.before, &room.checkpoints.after}) {
    ASSIGN_OR_RETURN(*per_slot, memory.MakeRecords<ChunkInfo>(capacity.slots));
  }
  ASSIGN_OR_RETURN(room.residual, memory.Make(DType::kF32, tokens,
                                              rank.model.residual_width()));
  if (const int64_t columns =
          model::CarriedLayout(rank.model, capacity.limits()).columns();
      columns > 0) {
    ASSIGN_OR_RETURN(room.carried, memory.Make(DType::kI32, tokens, columns));
  }
  return inputs;
}

Batch Inputs::Upload(std::span<const Chunk> chunks,
                     const SlotTable& slots) const {
  std::vector<int32_t> tokens, positions;
  std::vector<ChunkInfo> infos;
  for (const Chunk& chunk : chunks) {
    infos.push_back({.first_token = static_cast<int32_t>(tokens.size()),
                     .tokens = chunk.size(),
                     .position = chunk.position,
                     .page_table = slots.TableStart(chunk.slot),
                     .slot = chunk.slot});
    for (int i = 0; i < chunk.size(); ++i) {
      tokens.push_back(chunk.tokens.empty() ? -1 - chunk.slot
                                            : chunk.tokens[i]);
      positions.push_back(chunk.position + i);
    }
  }
  Backend& backend = rank_.backend;
  const Range rows = {0, std::ssize(tokens)};
  return {.tokens = UploadRecords(backend, tokens, room_.tokens),
          .positions = UploadRecords(backend, positions, room_.positions),
          .last_tokens = room_.last_tokens,
          .angles = room_.angles,
          .chunks = UploadRecords(backend, infos, room_.chunks),
          .checkpoints = UploadCheckpoints(chunks, infos),
          .caches = slots.UploadPlaces(chunks),
          .residual = room_.residual.Rows(rows),
          .carried = room_.carried.Rows(rows)};
}

Checkpoints Inputs::UploadCheckpoints(std::span<const Chunk> chunks,
                                      std::span<const ChunkInfo> whole) const {
  Checkpoints checkpoints;
  std::vector<ChunkInfo> before, after;
  for (size_t i = 0; i < chunks.size(); ++i) {
    const Chunk& chunk = chunks[i];
    ChunkInfo part = whole[i];
    if (chunk.checkpoint) part.tokens = chunk.certain();
    if (part.tokens > 0) before.push_back(part);
    if (!chunk.checkpoint) continue;
    part.first_token += part.tokens;
    part.position += part.tokens;
    part.tokens = chunk.draft;
    if (part.tokens > 0) after.push_back(part);
    checkpoints.copies.push_back(
        {chunk.slot, part.first_token,
         rank_.plan.capacity.slots + *chunk.checkpoint});
  }
  if (checkpoints.copies.empty())
    return {.before = room_.chunks.Rows({0, std::ssize(whole)})};
  checkpoints.before =
      UploadRecords(rank_.backend, before, room_.checkpoints.before);
  checkpoints.after =
      UploadRecords(rank_.backend, after, room_.checkpoints.after);
  return checkpoints;
}

void Inputs::MakeAngles(const Batch& batch) const {
  for (const auto& [rope, angles] : batch.angles) {
    rank_.backend.Run(
        ops::RopeAngles{batch.positions, frequencies_.at(rope), rope->magnitude,
                        angles.Rows({0, batch.positions.rows}), rope->lag});
  }
}

void CopyState(Backend& backend, std::span<const loader::LoadedBlock> blocks,
               int64_t from, int64_t to) {
  for (const loader::LoadedBlock& block : blocks) {
    if (block.state)
      backend.Copy(block.state.Rows({from, from + 1}),
                   block.state.Rows({to, to + 1}));
  }
}

}  // namespace anyshard::runner
