#include "coordinator/planner/adapter_room.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_format.h"
#include "common/adapter/adapter.h"
#include "common/base/status.h"
#include "common/base/units.h"

namespace anyshard::planner {
namespace {

// Each further round sets aside this share more, so that there are few.
constexpr double kMarginPerRound = 0.02;

int64_t RoomOn(const RankPlan& rank, const model::ModelSpec& model,
               const DeploymentOptions& options) {
  int64_t one = 0;
  for (const Shard& shard : rank.shards) {
    one += adapter::AdapterBytes(model.blocks[shard.block], shard.owned,
                                 options.max_lora_rank, options.float32);
  }
  return options.max_loras * one;
}

int64_t StepRoom(const model::ModelSpec& model,
                 const DeploymentOptions& options) {
  v1::Capacity capacity;
  capacity.set_step_tokens(options.max_num_batched_tokens);
  capacity.set_adapters(options.max_loras);
  capacity.set_adapter_rank(options.max_lora_rank);
  return adapter::AdapterStepBytes(model, capacity);
}

}  // namespace

absl::StatusOr<Plan> PlanWithAdapters(const model::ModelSpec& model,
                                      const DeploymentOptions& options,
                                      PlanRequest& request) {
  if (options.max_loras == 0) return MakePlan(model, request);
  const int64_t for_steps = StepRoom(model, options);
  std::vector<int64_t> set_aside(request.ranks.size());
  for (int round = 0;; ++round) {
    ASSIGN_OR_RETURN(Plan plan, MakePlan(model, request));
    if (round > 0 && !plan.fits()) return plan;
    bool enough = true;
    for (const RankPlan& rank : plan.ranks) {
      if (!rank.memory_bytes) continue;
      const int64_t needed = RoomOn(rank, model, options) + for_steps;
      if (needed <= set_aside[rank.rank]) continue;
      enough = false;
      const int64_t more = needed - set_aside[rank.rank] +
                           static_cast<int64_t>(static_cast<double>(needed) *
                                                round * kMarginPerRound);
      set_aside[rank.rank] += more;
      request.ranks[rank.rank].memory_bytes =
          std::max<int64_t>(0, *rank.memory_bytes - more);
    }
    if (enough) return plan;
  }
}

int64_t AdapterRoomInAll(const model::ModelSpec& model,
                         const DeploymentOptions& options) {
  if (options.max_loras == 0) return 0;
  RankPlan whole;
  for (int b = 0; b < std::ssize(model.blocks); ++b)
    whole.shards.push_back({b, {0, model.blocks[b].owned.units}});
  return RoomOn(whole, model, options);
}

std::string DescribeAdapterRoom(const model::ModelSpec& model,
                                const DeploymentOptions& options,
                                const Plan& plan) {
  if (options.max_loras == 0) return "";
  int64_t most = 0;
  for (const RankPlan& rank : plan.ranks)
    most = std::max(most, RoomOn(rank, model, options));
  return absl::StrFormat(
      "Adapters take up to %s more on a rank, for --max-loras %d and "
      "--max-lora-rank %d.",
      FormatBytes(most + StepRoom(model, options)), options.max_loras,
      options.max_lora_rank);
}

}  // namespace anyshard::planner
