#include "worker/model/head.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/net/token_mask.h"
#include "worker/model/branch.h"

namespace anyshard::runner {

absl::StatusOr<Head> Head::Create(const RankContext& rank,
                                  const loader::LoadedBlock& block,
                                  Workspace& memory) {
  ASSIGN_OR_RETURN(const Sampler sampler,
                   Sampler::Create(rank, block.owned, memory));
  Head head(rank, block, sampler);
  ASSIGN_OR_RETURN(head.indices_, memory.MakeRecords<int32_t>(net::kLogitRows));
  ASSIGN_OR_RETURN(head.states_, memory.Make(DType::kF32, net::kLogitRows,
                                             rank.model.hidden));
  RETURN_IF_ERROR(head.CheckWeights());
  return head;
}

// NaN anywhere before the head spoils all of a token's logits, which the
// sampler notices. NaN in the head spoils only some, which it would pass over.
absl::Status Head::CheckWeights() {
  const View states = states_.Rows({0, 1});
  const View logits = sampler_.logits().Rows({0, 1});
  if (logits.size() == 0) return absl::OkStatus();
  Backend& backend = rank_.backend;
  backend.Upload(std::vector<float>(states.size(), 1).data(), states);
  Multiply(backend, block_->linear(model::Role::kInput), states,
           block_->vector(model::Role::kInputBias), logits);
  std::vector<float> values(logits.size());
  backend.Download(logits, values.data());
  RETURN_IF_ERROR(backend.Synchronize());
  // Minus infinity only bans a token.
  const auto bad = std::ranges::find_if(values, [](float value) {
    return std::isnan(value) || value > kMaxLogit;
  });
  if (bad == values.end()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "the checkpoint is damaged: the output weights of token ",
      block_->owned.begin + (bad - values.begin()), " hold NaN or infinity"));
}

View Head::States(const std::vector<int32_t>& tokens, const Batch& batch) {
  Backend& backend = rank_.backend;
  const Range rows = {0, std::ssize(tokens)};
  const View states = states_.Rows(rows);
  const View indices = UploadRecords(backend, tokens, indices_);
  backend.Run(ops::GatherRows{batch.residual.Columns({0, states.columns}),
                              indices, states});
  if (const View norm = block_->vector(model::Role::kInputNorm))
    backend.Run(ops::RmsNorm{states, norm, block_->spec->norm_epsilon, states});
  return states;
}

View Head::Logits(const std::vector<int32_t>& tokens, const Batch& batch) {
  Backend& backend = rank_.backend;
  const View states = States(tokens, batch);
  const View indices = indices_.Rows({0, states.rows});
  const View logits = sampler_.logits().Rows({0, states.rows});
  Multiply(backend, block_->linear(model::Role::kInput), states,
           block_->vector(model::Role::kInputBias), logits);
  if (batch.adapters != nullptr)
    batch.adapters->ProjectHead(*block_, indices, states, logits);
  if (const float cap = std::get<model::Head>(block_->spec->parameters).cap;
      cap > 0)
    backend.Run(ops::SoftCap{logits, cap});
  return logits;
}

absl::Status Head::Run(const Step& step, const SlotTable& slots,
                       const Batch& batch, const MaskSource& masks,
                       const ResultSink& early, StepResult& result) {
  RETURN_IF_ERROR(SendLogits(step, batch, early));
  RETURN_IF_ERROR(Pool(step, batch, result));

  std::vector<LogitRow> rows;
  std::vector<int32_t> tokens;  // For each of them, its row in the batch.
  // The rows point to their results, which therefore must not move.
  result.chunks.reserve(result.chunks.size() + step.chunks.size());
  int32_t first_token = 0;
  for (int index = 0; index < std::ssize(step.chunks); ++index) {
    const Chunk& chunk = step.chunks[index];
    const SamplingParams& sampling = slots.settings(chunk.slot).sampling;
    if (chunk.setup) masks_[chunk.slot].reset();
    if (chunk.setup && sampling.penalties)
      sampler_.SetHistory(chunk.slot, chunk.setup->history);
    if (chunk.draws || !chunk.targets.empty())
      result.chunks.push_back({.chunk = index});
    for (int i = 0; i < std::ssize(chunk.targets); ++i) {
      rows.push_back({&chunk, i, nullptr, &result.chunks.back()});
      tokens.push_back(first_token + i);
    }
    if (chunk.draws) {
      rows.push_back(
          {&chunk, chunk.size() - 1, &sampling, &result.chunks.back()});
      tokens.push_back(first_token + chunk.size() - 1);
    }
    first_token += chunk.size();
  }

  std::vector<Sampler::Answers> answers(
      CeilDiv(std::ssize(rows), net::kLogitRows));
  absl::Status status;
  for (int64_t first = 0; first < std::ssize(rows) && status.ok();
       first += net::kLogitRows) {
    const int64_t end = std::min(std::ssize(rows), first + net::kLogitRows);
    Logits({tokens.begin() + first, tokens.begin() + end}, batch);
    if (first == 0) RETURN_IF_ERROR(AwaitMasks(step, masks, rows));
    status =
        sampler_.Queue(std::span(rows).subspan(first, end - first),
                       batch.last_tokens, answers[first / net::kLogitRows]);
  }
  // Even after a failure, since downloads into `answers` may be queued.
  status.Update(rank_.backend.Synchronize());
  RETURN_IF_ERROR(status);
  for (const Sampler::Answers& some : answers) some.WriteResults();
  return absl::OkStatus();
}

absl::Status Head::AwaitMasks(const Step& step, const MaskSource& source,
                              std::span<LogitRow> rows) {
  const int64_t count = std::ranges::count_if(step.chunks, &Chunk::masked);
  if (count == 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(StepMasks given, source());
  const int64_t words = net::MaskWordsOf(block_->owned).size();
  if (given.step_id != step.id || std::ssize(given.masks) != count ||
      std::ranges::any_of(given.masks, [&](const auto& mask) {
        return mask && std::ssize(*mask) != words;
      })) {
    return absl::InternalError(
        absl::StrCat("the masks do not fit step ", step.id));
  }
  auto next = given.masks.begin();
  for (LogitRow& row : rows) {
    if (!row.draws() || !row.chunk->masked) continue;
    std::optional<std::vector<uint32_t>>& mask = masks_[row.chunk->slot];
    if (auto& changed = *next++) mask = std::move(changed);
    if (mask) row.mask = &*mask;
  }
  return absl::OkStatus();
}

absl::Status Head::Pool(const Step& step, const Batch& batch,
                        StepResult& result) {
  // Multiples of 2^-28 add up exactly in F64, and so in any order.
  constexpr double kScale = 0x1p28;
  const int64_t hidden = states_.columns;
  std::vector<int32_t> tokens;
  std::vector<size_t> owners;  // For each of them, an index into the result.
  int64_t first_token = 0;
  for (int index = 0; index < std::ssize(step.chunks); ++index) {
    const Range pooled = step.chunks[index].pooled.Shifted(first_token);
    first_token += step.chunks[index].size();
    if (pooled.empty()) continue;
    for (int64_t token = pooled.begin; token < pooled.end; ++token)
      tokens.push_back(static_cast<int32_t>(token));
    owners.resize(tokens.size(), result.chunks.size());
    result.chunks.push_back(
        {.chunk = index, .state_sum = std::vector<double>(hidden)});
  }
  std::vector<float> states;
  for (int64_t first = 0; first < std::ssize(tokens);
       first += net::kLogitRows) {
    const int64_t end = std::min(std::ssize(tokens), first + net::kLogitRows);
    states.resize((end - first) * hidden);
    rank_.backend.Download(
        States({tokens.begin() + first, tokens.begin() + end}, batch),
        states.data());
    RETURN_IF_ERROR(rank_.backend.Synchronize());
    for (int64_t row = first; row < end; ++row) {
      ChunkResult& owner = result.chunks[owners[row]];
      for (int64_t i = 0; i < hidden; ++i) {
        const float value = states[(row - first) * hidden + i];
        owner.not_finite |= !std::isfinite(value);
        owner.state_sum[i] += std::rint(value * kScale) / kScale;
      }
    }
  }
  return absl::OkStatus();
}

absl::Status Head::SendLogits(const Step& step, const Batch& batch,
                              const ResultSink& sink) {
  // A message is copied several times on its way out, so it has fewer rows.
  constexpr int kRows = net::kLogitRows / 4;
  int32_t first_token = 0;
  for (int index = 0; index < std::ssize(step.chunks); ++index) {
    const int count = step.chunks[index].size();
    for (int first = 0; step.chunks[index].logits && first < count;
         first += kRows) {
      std::vector<int32_t> tokens(std::min(kRows, count - first));
      std::iota(tokens.begin(), tokens.end(), first_token + first);
      const View logits = Logits(tokens, batch);

      StepResult message = {step.id, {{.chunk = index}}, /*more=*/true};
      LogitsPart& part = message.chunks.front().logits.emplace(
          LogitsPart{.first_row = first,
                     .first_id = static_cast<int32_t>(block_->owned.begin),
                     .columns = static_cast<int32_t>(logits.columns)});
      part.values.resize(logits.bytes());
      rank_.backend.Download(logits, part.values.data());
      RETURN_IF_ERROR(rank_.backend.Synchronize());
      sink(std::move(message));
    }
    first_token += count;
  }
  return absl::OkStatus();
}

}  // namespace anyshard::runner
