#include "coordinator/planner/capacity.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/model/slicing.h"

namespace anyshard::planner {
namespace {

// Cache slots are numbered in 32 bits.
constexpr int64_t kMaxPages = (int64_t{1} << 31) / model::kPageTokens - 1;

// How many copies of a sequence's recurrent state to make room for, out of
// `wanted`. Beyond the first they get half of the memory that is free, but none
// that the longest sequence needs.
int64_t CountStates(const Plan& plan, int64_t context, int64_t wanted) {
  for (const RankPlan& rank : plan.ranks) {
    if (!rank.memory_bytes || rank.state_bytes_per_seq == 0) continue;
    const int64_t free = *rank.memory_bytes - rank.fixed_bytes();
    const int64_t cache =
        RoundUp(std::max<int64_t>(context, 1), model::kPageTokens) *
        rank.kv_bytes_per_token;
    wanted =
        std::min(wanted, 1 + std::clamp<int64_t>(free - cache, 0, free / 2) /
                                 rank.state_bytes_per_seq);
  }
  return wanted;
}

int64_t CountPages(const DeploymentOptions& options, const Plan& plan,
                   int64_t states) {
  int64_t pages = model::kMaxPositions / model::kPageTokens;
  for (const RankPlan& rank : plan.ranks) {
    if (rank.kv_bytes_per_token == 0) continue;
    const int64_t page_bytes = rank.kv_bytes_per_token * model::kPageTokens;
    if (rank.memory_bytes) {
      pages = std::min(pages, (*rank.memory_bytes - rank.weight_bytes -
                               states * rank.state_bytes_per_seq) /
                                  page_bytes);
    }
    if (options.kv_cache_bytes)
      pages = std::min(pages, *options.kv_cache_bytes / page_bytes);
  }
  return std::min(pages, kMaxPages);
}

}  // namespace

bool HasState(const Plan& plan) {
  return std::any_of(
      plan.ranks.begin(), plan.ranks.end(),
      [](const RankPlan& rank) { return rank.state_bytes_per_seq > 0; });
}

absl::StatusOr<v1::Capacity> SizeCapacity(const model::ModelSpec& model,
                                          const DeploymentOptions& options,
                                          const Plan& plan) {
  int64_t slots = options.max_num_seqs;
  int64_t snapshots = 0;
  if (HasState(plan)) {
    const int64_t states = CountStates(plan, options.max_model_len,
                                       slots + options.state_snapshots);
    // When they have to compete, snapshots get a quarter.
    snapshots = std::min<int64_t>(options.state_snapshots,
                                  std::max(states / 4, states - slots));
    slots = std::min(slots, states - snapshots);
  }

  const int64_t pages = CountPages(options, plan, slots + snapshots);
  const int64_t room = pages * model::kPageTokens;
  if (room == 0)
    return absl::ResourceExhaustedError(
        "--kv-cache-memory-bytes leaves no room for one page of the KV cache");
  if (room < options.max_model_len) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the KV cache has room for %d tokens, but one sequence needs %d: lower "
        "--max-model-len, or give it more memory",
        room, options.max_model_len));
  }
  const int64_t context = options.max_model_len > 0
                              ? options.max_model_len
                              : std::min(room, model.max_positions);
  v1::Capacity capacity;
  capacity.set_context_tokens(static_cast<int32_t>(context));
  capacity.set_pages(static_cast<int32_t>(std::min(
      pages,
      options.max_num_seqs * (CeilDiv(context, model::kPageTokens) + 1))));
  capacity.set_slots(static_cast<int32_t>(slots));
  capacity.set_snapshots(static_cast<int32_t>(snapshots));
  capacity.set_step_tokens(options.max_num_batched_tokens);
  capacity.set_adapters(options.max_loras);
  capacity.set_adapter_rank(options.max_lora_rank);
  return capacity;
}

}  // namespace anyshard::planner
