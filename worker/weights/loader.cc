#include "worker/weights/loader.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <string>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/model/slicing.h"
#include "common/model/table_binding.h"
#include "common/quant/input_tables.h"
#include "worker/weights/weight_slice.h"
#include "worker/weights/weight_store.h"

namespace anyshard::loader {
namespace {

// Loads one block.
class Loader {
 public:
  Loader(const checkpoint::TensorSource& source, Backend& backend,
         WeightStore& store)
      : source_(source), backend_(backend), store_(store), memory_(backend) {}

  // `twin`, if there is one, lends its matrix.
  absl::Status AddToStore(LoadedBlock& block, const LoadedBlock* twin) && {
    RETURN_IF_ERROR(NumberUnits(block));
    if (const model::NgramTable* table = block.spec->table()) {
      ASSIGN_OR_RETURN(block.table,
                       HostTable::Load(source_, *table, block.owned));
    }
    for (const model::WeightSpec& weight : block.spec->weights) {
      if (weight.is_matrix() && twin != nullptr) {
        block.linears[weight.role] = twin->linears.begin()->second;
      } else {
        RETURN_IF_ERROR(Load(weight, block));
      }
    }
    // A block may outlive this epoch, so no upload's failure may go unseen.
    RETURN_IF_ERROR(backend_.Synchronize());
    store_.Add(block, std::move(memory_),
               model::WeightBytes(*block.spec, block.owned, twin != nullptr));
    return absl::OkStatus();
  }

 private:
  // Comes before the block's weights.
  absl::Status NumberUnits(LoadedBlock& block) const {
    const quant::StoredLayout* layout = model::OrderOfUnits(*block.spec);
    if (layout == nullptr || block.owned.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::vector<int32_t> order,
                     quant::ReadOrder(source_, *layout));
    block.stored_units.assign(order.begin() + block.owned.begin,
                              order.begin() + block.owned.end);
    return absl::OkStatus();
  }

  absl::Status Load(const model::WeightSpec& weight, LoadedBlock& block) {
    if (weight.form == model::Form::kVector) {
      ASSIGN_OR_RETURN(block.vectors[weight.role], LoadVector(weight, block));
      return absl::OkStatus();
    }
    if (weight.form == model::Form::kIndices) {
      ASSIGN_OR_RETURN(const std::vector<int32_t> indices,
                       model::ReadIndices(source_, weight));
      View& view = block.vectors[weight.role];
      ASSIGN_OR_RETURN(
          view, memory_.Make(DType::kI32, weight.segments.front().rows.size(),
                             weight.columns->size()));
      backend_.Upload(indices.data(), view);
      return absl::OkStatus();
    }
    Linear& linear = block.linears[weight.role];
    const bool transposed = weight.form == model::Form::kTransposedPerUnit;
    for (const WeightSlice& slice : Pieces(weight, block)) {
      ASSIGN_OR_RETURN(
          std::shared_ptr<const Matrix> matrix,
          transposed ? LoadTransposed(slice) : LoadMatrix(slice, *block.spec));
      const int64_t rows = transposed ? slice.columns().size() : slice.rows();
      linear.pieces.push_back(
          {std::move(matrix), {linear.rows, linear.rows + rows}});
      linear.rows += rows;
      linear.columns = transposed ? slice.rows() : slice.columns().size();
    }
    return absl::OkStatus();
  }

  std::vector<WeightSlice> Pieces(const model::WeightSpec& weight,
                                  const LoadedBlock& block) const {
    std::vector<WeightSlice> pieces;
    const auto add = [&](std::span<const model::Segment> segments,
                         Range owned) {
      pieces.emplace_back(source_, *block.spec, weight, segments, owned,
                          block.stored_units);
    };
    if (weight.form == model::Form::kMatrixPerGroup) {
      const Range groups = model::GroupsTouched(*block.spec, block.owned);
      for (int64_t group = groups.begin; group < groups.end; ++group)
        add(weight.segments,
            model::UnitsInGroup(*block.spec, group, block.owned));
      return pieces;
    }
    if (weight.form != model::Form::kMatrix) {
      for (int64_t unit = block.owned.begin; unit < block.owned.end; ++unit)
        add(weight.segments, {unit, unit + 1});
      return pieces;
    }
    for (auto first = weight.segments.begin();
         first != weight.segments.end();) {
      const auto end = std::find_if_not(
          first, weight.segments.end(), [&](const model::Segment& segment) {
            return AreEncodedAlike(*first, segment);
          });
      add({first, end}, block.owned);
      first = end;
    }
    return pieces;
  }

  absl::StatusOr<View> LoadVector(const model::WeightSpec& weight,
                                  const LoadedBlock& block) {
    const WeightSlice slice(source_, *block.spec, weight, weight.segments,
                            block.owned, block.stored_units);
    const int64_t columns = slice.columns().size();
    std::vector<float> values(slice.rows() * columns);
    RETURN_IF_ERROR(slice.Read({0, slice.rows()}, values.data()));
    if (weight.offset != 0) {
      for (float& value : values) value += weight.offset;
    }
    ASSIGN_OR_RETURN(const View view,
                     weight.columns
                         ? memory_.Make(DType::kF32, slice.rows(), columns)
                         : memory_.Make(DType::kF32, 1, slice.rows()));
    backend_.Upload(values.data(), view);
    return view;
  }

  absl::StatusOr<std::unique_ptr<Matrix>> LoadMatrix(
      const WeightSlice& slice, const model::BlockSpec& block) {
    const quant::StoredLayout* layout = slice.encoding().layout.get();
    if (layout == nullptr || slice.rows() == 0 || slice.columns().empty())
      return backend_.Load(slice.AsMatrix({}));
    ASSIGN_OR_RETURN(const std::vector<int32_t> order,
                     quant::ReadOrder(source_, *layout));
    MatrixSource matrix = slice.AsMatrix(order);
    // Renumbered units come in the right order by themselves.
    if (!layout->transform.empty() && layout != model::OrderOfUnits(block)) {
      ASSIGN_OR_RETURN(matrix.transform,
                       TransformOf(*layout, block, slice.columns(), order));
    }
    return backend_.Load(matrix);
  }

  absl::StatusOr<std::unique_ptr<Matrix>> LoadTransposed(
      const WeightSlice& slice) {
    ASSIGN_OR_RETURN(const MatrixSource matrix, slice.AsTransposedMatrix());
    return backend_.Load(matrix);
  }

  absl::StatusOr<std::shared_ptr<const InputTransform>> TransformOf(
      const quant::StoredLayout& layout, const model::BlockSpec& block,
      Range columns, std::span<const int32_t> order) {
    // A draft model's tensors have the same names as the model's.
    std::weak_ptr<const InputTransform>& known = store_.transform(
        (block.drafts ? "drafter " : "") + layout.transform, columns);
    if (std::shared_ptr held = known.lock()) return held;
    TransformSource transform = {.columns = columns.size()};
    if (layout.pairs) {
      ASSIGN_OR_RETURN(quant::Rotation rotation,
                       quant::ReadRotation(source_, layout, columns));
      transform.scales = std::move(rotation.scales);
      transform.group = layout.coding.group;
      transform.pairs = std::move(rotation.pairs);
      transform.angles = std::move(rotation.angles);
    } else {
      transform.picks.assign(order.begin() + columns.begin,
                             order.begin() + columns.end);
    }
    ASSIGN_OR_RETURN(std::shared_ptr<const InputTransform> loaded,
                     backend_.LoadTransform(transform));
    known = loaded;
    return loaded;
  }

  const checkpoint::TensorSource& source_;
  Backend& backend_;
  WeightStore& store_;
  runner::Workspace memory_;  // Of its vectors.
};

absl::StatusOr<LoadedBlock> Locate(const model::ModelSpec& model,
                                   const runner::BlockShard& shard) {
  const Range owned = shard.owned;
  if (shard.block < 0 || shard.block >= std::ssize(model.blocks) ||
      owned.Intersect({0, model.blocks[shard.block].owned.units}) != owned) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the plan's shard of block %d lies outside the model", shard.block));
  }
  return LoadedBlock{
      .index = shard.block, .spec = &model.blocks[shard.block], .owned = owned};
}

// The block among `loaded` whose matrix `block` can use, if any.
const LoadedBlock* FindTwin(const std::vector<LoadedBlock>& loaded,
                            const LoadedBlock& block) {
  if (!block.spec->tied_to) return nullptr;
  for (const LoadedBlock& other : loaded) {
    if (other.index == block.spec->tied_to && other.owned == block.owned)
      return &other;
  }
  return nullptr;
}

absl::Status MakeRoomForSequences(const runner::ShardPlan& plan,
                                  runner::Workspace& memory,
                                  std::span<const LoadedBlock> stage,
                                  LoadedBlock& block) {
  const runner::Capacity& capacity = plan.capacity;
  if (const int source =
          block.spec->cache.shared_with.value_or(-1) - stage.front().index;
      source >= 0) {
    block.cache = stage[source].cache;
    block.fills_cache = false;
  } else if (block.spec->cache.width > 0) {
    const int64_t width = model::SharedUnits(*block.spec, block.owned).size() *
                          block.spec->cache.width;
    const auto pool = std::ranges::find(
        capacity.pools, block.spec->cache.window,
        [](const runner::CachePool& other) { return other.group.window; });
    if (pool == capacity.pools.end()) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "the plan has no cache group for block %d", block.index));
    }
    ASSIGN_OR_RETURN(
        block.cache,
        memory.Make(model::CacheDType(plan.float32, plan.fp8_cache),
                    pool->pages, width * model::kPageTokens, kCacheSlack));
    block.cache_scales = {block.spec->cache.key_scale,
                          block.spec->cache.value_scale};
  }
  if (const int64_t bytes = model::StateBytes(*block.spec, block.owned);
      bytes > 0) {
    ASSIGN_OR_RETURN(
        block.state,
        memory.Make(DType::kF32, capacity.slots + capacity.snapshots,
                    bytes / SizeOf(DType::kF32)));
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<int32_t> HeldIndices(const LoadedBlock& block,
                                 const model::Dim& dim) {
  if (dim.follows == model::Follows::kOwnedAxis && !block.stored_units.empty())
    return block.stored_units;
  const Range held = model::SliceOf(*block.spec, dim, block.owned);
  std::vector<int32_t> indices(held.size());
  std::iota(indices.begin(), indices.end(), static_cast<int32_t>(held.begin));
  return indices;
}

absl::StatusOr<std::vector<LoadedBlock>> LoadBlocks(
    const model::ModelSpec& model, const runner::ShardPlan& plan,
    Sources sources, Backend& backend, WeightStore& store,
    runner::Workspace& memory) {
  std::vector<LoadedBlock> blocks;
  for (const runner::BlockShard& shard : plan.shards) {
    ASSIGN_OR_RETURN(LoadedBlock block, Locate(model, shard));
    if (!store.Fill(block)) {
      const bool apart = block.spec->drafts && sources.draft_model != nullptr;
      RETURN_IF_ERROR(
          Loader(apart ? *sources.draft_model : sources.model, backend, store)
              .AddToStore(block, FindTwin(blocks, block)));
    }
    block.keeps_groups = shard.keeps_groups;
    blocks.push_back(std::move(block));
  }
  // After all weights, so that those lie back to back.
  for (LoadedBlock& block : blocks)
    RETURN_IF_ERROR(MakeRoomForSequences(plan, memory, blocks, block));
  return blocks;
}

}  // namespace anyshard::loader
