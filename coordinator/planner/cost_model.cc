#include "coordinator/planner/cost_model.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <tuple>

#include "common/base/range.h"
#include "common/model/slicing.h"
#include "coordinator/planner/dealer.h"

namespace anyshard::planner {
namespace {

// The typical request. Its prompt is one step of the default size.
constexpr double kPromptTokens = 512;
constexpr double kOutputTokens = 128;
// The scheduler's smallest chunk of a prompt.
constexpr double kMinPipelineTokens = 128;

// Each rank sends to each other, and a message takes the sender this share of
// the link's latency, but no more than the next line says.
constexpr double kSendShare = 0.5;
constexpr double kMaxSendSeconds = 10e-6;
// A stage gets its step from the coordinator, and has to wake up for it.
constexpr double kStageSeconds = 100e-6;
// Stages hold whole layers, so the slowest has about this many too many.
constexpr double kSpareLayers = 0.25;

// Of `count` sums of `sum_bytes` each, as UcxCollective does it.
double AllReduceSeconds(const StageSpeed& stage, double count,
                        double sum_bytes) {
  if (stage.ranks == 1) return 0;
  const LinkSpeed& link = stage.inner;
  const double others = stage.ranks - 1;
  const double round =
      link.latency +
      (others - 1) * std::min(kSendShare * link.latency, kMaxSendSeconds);
  // All of it to everyone.
  const double bytes = count * sum_bytes;
  if (others * bytes <= CostModel::kOneRoundBytes)
    return round + others * bytes / link.bytes_per_second;
  // A share to each, and the totals back as F32.
  const double sent = others / stage.ranks * (bytes + count * sizeof(float));
  return 2 * round * std::ceil(bytes / CostModel::kPieceBytes) +
         sent / link.bytes_per_second;
}

double Products(const model::BlockSpec& block, Range owned) {
  int64_t products = 0;
  for (const model::WeightSpec& weight : block.weights) {
    if (weight.is_matrix()) {
      products += model::RowsHeld(block, weight, owned) *
                  model::ColumnsHeld(block, weight, owned).size();
    }
  }
  return static_cast<double>(products);
}

double Bytes(const model::BlockSpec& block, Range owned) {
  return static_cast<double>(
      model::WeightBytes(block, owned, /*tie_held=*/false) +
      model::StateBytes(block, owned));
}

// If ranks have shards of the size of `owned`.
int Reductions(const model::BlockSpec& block, Range owned) {
  if (block.is_follower() || block.kind == model::BlockKind::kConnection)
    return 0;
  const bool cuts_groups = block.group > 0 && owned.size() % block.group != 0;
  return cuts_groups || block.kind == model::BlockKind::kNgrams ? 2 : 1;
}

// A model has up to tens of thousands of blocks, but few that differ in size.
struct Kind {
  const model::BlockSpec* block = nullptr;
  double count = 0;
};

std::vector<Kind> KindsOf(const model::ModelSpec& model) {
  std::map<std::tuple<model::BlockKind, int64_t, double, double, int64_t,
                      int64_t, bool>,
           Kind>
      found;
  for (const model::BlockSpec& block : model.blocks) {
    Kind& kind = found[{
        block.kind, block.owned.units, Bytes(block, {0, block.owned.units}),
        block.use, block.cache.window,
        block.cache.shared_with ? 0 : block.cache.width, block.drafts}];
    kind = {&block, kind.count + 1};
  }
  std::vector<Kind> kinds;
  for (const auto& [key, kind] : found) kinds.push_back(kind);
  return kinds;
}

}  // namespace

CostModel::CostModel(const model::ModelSpec& model, const Options& options)
    : layers_(model.layers),
      loads_(model, options.cache_dtype, options.wanted, options.tables_apart),
      hidden_(static_cast<double>(model.hidden)),
      carried_(static_cast<double>(
          model.residual_width() - model.hidden +
          model::CarriedLayout(model, options.wanted).columns())),
      sum_bytes_(static_cast<double>(SizeOf(options.sum_dtype))),
      cuts_(options.max_width + 1) {
  for (const auto& [pointer, count] : KindsOf(model)) {
    const model::BlockSpec& block = *pointer;
    if (options.tables_apart && block.table() != nullptr) continue;
    const Range all = {0, block.owned.units};
    if (block.is_sparse() && !block.drafts) {
      // They run several at a time, so no single one holds a rank up.
      experts_[block.use].bytes += count * Bytes(block, all);
      experts_[block.use].products += count * Products(block, all);
    }
    if (block.tied_to) {
      tied_bytes_ += Bytes(block, all) - static_cast<double>(model::WeightBytes(
                                             block, all, /*tie_held=*/true));
    }
    for (int width = 1; width <= options.max_width; ++width) {
      const Range most = LargestShard(block, width, options.whole_experts);
      const double holders = all.empty() ? width
                                         : static_cast<double>(all.end) /
                                               static_cast<double>(most.end);
      Cut& cut = cuts_[width];
      cut.footprint.weight_bytes +=
          count *
          (holders * Bytes(block, most) + (width - holders) * Bytes(block, {}));
      cut.footprint.cache_bytes +=
          (block.cache.shared_with ? 0 : count) * holders *
          model::CacheGroup{block.cache.window}.ShareHeld(options.wanted) *
          static_cast<double>(
              model::CacheBytesPerToken(block, most, options.cache_dtype));
      if (block.drafts) continue;  // It runs only as far as that pays.
      cut.reductions += count * Reductions(block, most);
      if (block.is_sparse()) continue;
      Work& work =
          block.kind == model::BlockKind::kHead ? cut.head : cut.layers;
      work.bytes += count * block.use * width * Bytes(block, most);
      work.products += count * block.use * width * Products(block, most);
    }
  }
}

Footprint CostModel::FootprintOf(int width, bool only_stage) const {
  Footprint footprint = cuts_[width].footprint;
  if (only_stage) footprint.weight_bytes -= tied_bytes_;
  return footprint;
}

double CostModel::StageSeconds(const StageSpeed& stage, double tokens) const {
  const Cut& cut = cuts_[stage.ranks];
  double bytes = cut.layers.bytes + cut.head.bytes;
  double per_token = cut.layers.products;
  for (const auto& [use, work] : experts_) {
    bytes += work.bytes * (1 - std::pow(1 - use, tokens));
    per_token += use * work.products;
  }
  // Most tokens of a long step need no logits.
  const double products =
      tokens * per_token +
      std::min<double>(tokens, kStreams) * cut.head.products;
  // Reading and multiplying overlap, but not perfectly.
  const double computing =
      std::hypot(bytes / stage.total.bytes_per_second,
                 products / stage.total.products_per_second);
  const double per_block =
      stage.total.block_seconds +
      AllReduceSeconds(stage, tokens * hidden_, sum_bytes_);
  return kStageSeconds + stage.share * (computing + cut.reductions * per_block);
}

CostModel::Passage CostModel::PassageOf(std::span<const StageSpeed> stages,
                                        double tokens, bool round_trip) const {
  if (stages.size() == 1) {
    const double own = StageSeconds(stages[0], tokens);
    return {.through = own, .interval = own};
  }
  const double activations =
      tokens * (hidden_ + carried_) * static_cast<double>(SizeOf(DType::kF32));
  // A drawn token goes back to the first stage by way of the coordinator.
  Passage passage = {.through =
                         round_trip ? 2 * stages.front().onward.latency : 0};
  for (const StageSpeed& stage : stages) {
    const double own = StageSeconds(stage, tokens);
    const double hop =
        &stage == &stages.back() ? 0 : stage.onward.SecondsFor(activations);
    passage.through += own + hop;
    passage.interval =
        std::max(passage.interval,
                 own * (1 + kSpareLayers / (stage.share * layers_)) + hop);
  }
  return passage;
}

Estimate CostModel::Of(std::span<const StageSpeed> stages) const {
  const auto depth = static_cast<double>(stages.size());
  const double token = PassageOf(stages, 1, /*round_trip=*/true).through;
  const double batches = std::min<double>(kStreams, depth);
  const double batched_token =
      PassageOf(stages, kStreams / batches, /*round_trip=*/true)
          .Steady(batches) /
      kStreams;

  // The scheduler cuts a prompt into chunks, so that the stages overlap.
  const double chunks = std::min(depth, kPromptTokens / kMinPipelineTokens);
  const Passage chunk =
      PassageOf(stages, kPromptTokens / chunks, /*round_trip=*/false);
  const double prompt = chunk.through + (chunks - 1) * chunk.interval;
  const double batched_prompt = chunk.Steady(kStreams * chunks) / kStreams;
  return {
      .decode_tokens_per_s = 1 / token,
      .prefill_tokens_per_s = kPromptTokens / prompt,
      .batch_tokens_per_s = 1 / batched_token,
      .seconds = std::sqrt((prompt + kOutputTokens * token) *
                           (batched_prompt + kOutputTokens * batched_token))};
}

}  // namespace anyshard::planner
