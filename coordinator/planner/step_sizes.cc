#include "coordinator/planner/step_sizes.h"

#include <algorithm>
#include <vector>

#include "common/base/units.h"
#include "common/model/slicing.h"
#include "coordinator/planner/dealer.h"
#include "coordinator/planner/machine_shares.h"
#include "coordinator/planner/memory_model.h"
#include "coordinator/planner/stages.h"

namespace anyshard::planner {
namespace {

constexpr int kGpuStepTokens = 2048;
constexpr int kLargeGpuStepTokens = 8192;
constexpr int64_t kLargeGpuBytes = 70 * kGiB;
constexpr int kMostLogitRows = 512;

// For a long prefill, a GPU widens a quantized matrix to BF16 in one half of
// its scratch. With less room it does so in strips.
int64_t ScratchForWholeMatrices(const model::ModelSpec& model, int ranks) {
  constexpr int64_t kTile = 256;
  int64_t most = 0;
  for (const model::BlockSpec& block : model.blocks) {
    if (block.is_sparse() || block.kind == model::BlockKind::kEmbedding ||
        block.kind == model::BlockKind::kHead || block.table() != nullptr)
      continue;
    const Range owned = LargestShard(block, ranks, /*whole_experts=*/false);
    for (const model::WeightSpec& weight : block.weights) {
      if (weight.form != model::Form::kMatrix ||
          !quant::HasScales(weight.segments.front().encoding.format))
        continue;
      most = std::max(
          most,
          RoundUp(model::RowsHeld(block, weight, owned), kTile) *
              RoundUp(model::ColumnsHeld(block, weight, owned).size(), kTile));
    }
  }
  return 2 * most * SizeOf(DType::kBF16);
}

// On all ranks together.
struct Budget {
  double all = 0;
  double cache = 0;
};

// With one sequence of `context`.
Budget BytesNeeded(const model::ModelSpec& model,
                   const DeploymentOptions& options, int64_t context,
                   bool tables_apart) {
  const Load load = LayerLoads(model, options.cache_dtype(),
                               {options.step_tokens(), context}, tables_apart)
                        .Of({0, model.layers});
  const double cache = load.cache_bytes * static_cast<double>(context);
  const int64_t reserved =
      options.ranks() * std::ranges::max(ReservedBytes(model, options));
  return {load.weight_bytes + cache + static_cast<double>(reserved), cache};
}

// What small steps need, and a quarter of what they leave.
Budget BytesAllowed(const model::ModelSpec& model,
                    const DeploymentOptions& options,
                    std::span<const v1::Registration> workers,
                    bool tables_apart) {
  // Any of the workers may get a rank.
  const int64_t memory = std::ranges::min(ShareMachines(options, workers), {},
                                          &Share::memory_bytes)
                             .memory_bytes;
  const Budget least = BytesNeeded(
      model, options, std::max(options.max_model_len, model::kPageTokens),
      tables_apart);
  const Budget wanted =
      BytesNeeded(model, options, options.WantedContext(model), tables_apart);
  const auto quarter = [&](int64_t on_a_rank, double needed) {
    return (static_cast<double>(on_a_rank) * options.ranks() - needed) / 4;
  };
  return {wanted.all + quarter(memory, least.all),
          wanted.cache +
              quarter(options.kv_cache_bytes.value_or(memory), least.cache)};
}

}  // namespace

DeploymentOptions SizeSteps(const model::ModelSpec& model,
                            DeploymentOptions options,
                            std::span<const v1::Registration> workers) {
  if (!workers.front().has_gpu()) return options;
  DeploymentOptions base = options;
  if (options.automatic || options.ranks() > std::ssize(workers))
    base.stage_widths = {static_cast<int>(workers.size())};
  const bool apart = std::ranges::all_of(workers, KeepsTablesApart);
  const Budget allowed = BytesAllowed(model, base, workers, apart);

  DeploymentOptions larger = base;
  larger.logit_rows =
      std::clamp<int>(options.max_num_seqs, net::kMinLogitRows, kMostLogitRows);
  if (!options.IsExact(workers.front()) && !options.float32) {
    larger.scratch_bytes =
        ScratchForWholeMatrices(model, std::ranges::min(base.stage_widths));
  }
  const bool large = std::ranges::all_of(workers, [](const auto& worker) {
    return worker.gpu().total_bytes() >= kLargeGpuBytes;
  });
  for (int tokens = options.max_num_batched_tokens.value_or(
           large ? kLargeGpuStepTokens : kGpuStepTokens);
       tokens >= base.step_tokens(); tokens /= 2) {
    larger.max_num_batched_tokens = tokens;
    const Budget needed =
        BytesNeeded(model, larger, options.WantedContext(model), apart);
    if (needed.all > allowed.all || needed.cache > allowed.cache) continue;
    larger.stage_widths = options.stage_widths;
    return larger;
  }
  return options;
}

}  // namespace anyshard::planner
