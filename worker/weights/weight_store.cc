#include "worker/weights/weight_store.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/net/conversions.h"
#include "common/net/model_source.h"

namespace anyshard::loader {

void WeightStore::NarrowTo(const model::ModelSpec& model,
                           const v1::ShardPlan& plan) {
  // A CPU matrix is bound to its kernel, which depends on `float32`.
  std::string origin = absl::StrCat(plan.numerics().float32(), " ",
                                    net::ContentHash(plan.model()));
  if (origin != origin_) Clear();
  origin_ = std::move(origin);

  std::map<int, Range> wanted;
  for (const v1::BlockShard& shard : plan.shards())
    wanted[shard.block()] = net::FromWire(shard.owned());
  const auto is_wanted = [&](int index, Range owned) {
    return wanted.contains(index) && wanted.at(index) == owned;
  };
  const size_t freed = std::erase_if(blocks_, [&](const auto& entry) {
    const LoadedBlock& block = entry.second.block;
    if (!is_wanted(block.index, block.owned)) return true;
    // The plan has no room for a second copy of a tied matrix.
    const std::optional<int> twin = model.blocks.at(block.index).tied_to;
    return twin && is_wanted(*twin, block.owned) &&
           !ShareAMatrix(block.index, *twin);
  });
  if (freed > 0) holding_.reset();
}

bool WeightStore::ShareAMatrix(int block, int twin) const {
  if (!blocks_.contains(twin)) return false;
  const auto pieces = [&](int index) -> const std::vector<Linear::Piece>& {
    return blocks_.at(index).block.linears.begin()->second.pieces;
  };
  return std::ranges::equal(pieces(block), pieces(twin), {},
                            &Linear::Piece::matrix, &Linear::Piece::matrix);
}

void WeightStore::Clear() {
  blocks_.clear();
  transforms_.clear();
  holding_.reset();
}

bool WeightStore::Fill(LoadedBlock& block) const {
  const auto found = blocks_.find(block.index);
  if (found == blocks_.end()) return false;
  const model::BlockSpec* spec = block.spec;
  block = found->second.block;
  block.spec = spec;
  return true;
}

void WeightStore::Add(const LoadedBlock& block, runner::Workspace memory,
                      int64_t bytes) {
  Entry entry = {block, std::move(memory)};
  entry.block.spec = nullptr;
  blocks_.emplace(block.index, std::move(entry));
  bytes_loaded_ += bytes;
}

absl::Status WeightStore::ForEachMatrix(
    absl::FunctionRef<absl::Status(const Matrix&)> visit) const {
  for (const auto& [index, entry] : blocks_) {
    for (const auto& [role, linear] : entry.block.linears) {
      for (const Linear::Piece& piece : linear.pieces)
        RETURN_IF_ERROR(visit(*piece.matrix));
    }
  }
  return absl::OkStatus();
}

void WeightStore::NoteComplete(const v1::ShardPlan& plan) {
  holding_.emplace();
  holding_->set_plan_id(plan.id());
  holding_->set_rank(plan.rank());
  *holding_->mutable_stages() = plan.stages();
}

}  // namespace anyshard::loader
