#include "common/model/slicing.h"

#include <numeric>

#include "absl/strings/str_cat.h"
#include "common/quant/stored_layout.h"

namespace anyshard::model {
namespace {

// The layout of the block's kOutput, if its inputs are shuffled.
const quant::StoredLayout* ShuffledOutput(const BlockSpec& block) {
  const WeightSpec* output = block.Find(Role::kOutput);
  const quant::StoredLayout* layout =
      output != nullptr ? output->segments.front().encoding.layout.get()
                        : nullptr;
  return layout != nullptr && layout->groups ? layout : nullptr;
}

int64_t TransformBytes(const BlockSpec& block, const WeightSpec& weight,
                       Range owned) {
  if (weight.form == Form::kTransposedPerUnit) return 0;
  int64_t bytes = 0;
  const quant::StoredLayout* previous = nullptr;
  for (const Segment& segment : weight.segments) {
    const quant::StoredLayout* layout = segment.encoding.layout.get();
    if (layout == nullptr ||
        (previous != nullptr && previous->transform == layout->transform))
      continue;
    previous = layout;
    // The first expert is charged for what all share.
    if (layout->shares_rotation &&
        (block.expert > 0 || weight.role == Role::kUp))
      continue;
    if (SliceOf(block, segment.rows, owned).empty() ||
        layout == OrderOfUnits(block))
      continue;
    bytes += layout->TransformBytes(ColumnsHeld(block, weight, owned).size());
  }
  return bytes;
}

std::string NameOf(const BlockSpec& block) {
  switch (block.kind) {
    case BlockKind::kEmbedding:
      return "embedding";
    case BlockKind::kAttention:
    case BlockKind::kLatentAttention:
    case BlockKind::kCompressedAttention:
      return "attention";
    case BlockKind::kIndexer:
      return "indexer";
    case BlockKind::kMamba:
      return "Mamba";
    case BlockKind::kConnection:
      return "connection";
    case BlockKind::kNgrams:
      return "n-grams";
    case BlockKind::kNgramTable:
      return "n-gram table";
    case BlockKind::kLatentOutput:
      return "latent output";
    case BlockKind::kMlp:
      return "MLP";
    case BlockKind::kDeltaNet:
      return "DeltaNet";
    case BlockKind::kRouter:
      return "mixture of experts";
    case BlockKind::kExpert:
      return absl::StrCat("expert ", block.expert);
    case BlockKind::kSharedExpert:
      return "shared expert";
    case BlockKind::kFusion:
      return "fusion";
    case BlockKind::kHead:
      break;
  }
  return "output head";
}

}  // namespace

const quant::StoredLayout* OrderOfUnits(const BlockSpec& block) {
  // Only channels can be renumbered: a head has its place in the cache and its
  // group.
  return block.shared.units == 0 ? ShuffledOutput(block) : nullptr;
}

bool GathersOutputInputs(const BlockSpec& block) {
  return block.shared.units > 0 && ShuffledOutput(block) != nullptr;
}

int64_t AtomUnits(const BlockSpec& block) {
  int64_t units = block.min_atom;
  for (const WeightSpec& weight : block.weights) {
    if (!weight.columns || weight.columns->follows != Follows::kOwnedAxis)
      continue;
    for (const Segment& segment : weight.segments) {
      const int64_t granule = quant::InputGranule(segment.encoding.format,
                                                  segment.encoding.scaling);
      units =
          std::lcm(units, granule / std::gcd(granule, weight.columns->width));
    }
  }
  // The matrix of a group counts its granules from the group's first unit.
  const WeightSpec* inner = block.Find(Role::kInnerOutput);
  if (inner != nullptr && inner->form == Form::kMatrixPerGroup &&
      block.group % units != 0)
    return std::lcm(units, block.group);
  return units;
}

Range GroupsTouched(const BlockSpec& block, Range owned) {
  if (owned.empty()) return {};
  return {owned.begin / block.group, CeilDiv(owned.end, block.group)};
}

Range UnitsInGroup(const BlockSpec& block, int64_t group, Range owned) {
  return Range{group, group + 1}.Scaled(block.group).Intersect(owned);
}

const Dim& OutputColumns(const BlockSpec& block) {
  return *block.Find(Role::kOutput)->columns;
}

int64_t AtomInputs(const BlockSpec& block) {
  return AtomUnits(block) * OutputColumns(block).width;
}

Range SharedUnits(const BlockSpec& block, Range owned) {
  if (block.shared_by_all) return {0, block.shared.units};
  if (owned.empty() || block.shared.units == 0) return {};
  const int64_t group = block.owned.units / block.shared.units;
  return {owned.begin / group, CeilDiv(owned.end, group)};
}

Range SliceOf(const BlockSpec& block, const Dim& dim, Range owned) {
  switch (dim.follows) {
    case Follows::kOwnedAxis:
      return owned.Scaled(dim.width);
    case Follows::kSharedAxis:
      return SharedUnits(block, owned).Scaled(dim.width);
    case Follows::kNothing:
      break;
  }
  return {0, dim.size()};
}

int64_t RowsHeld(const BlockSpec& block, const WeightSpec& weight,
                 Range owned) {
  int64_t rows = 0;
  for (const Segment& segment : weight.segments)
    rows += SliceOf(block, segment.rows, owned).size();
  return rows;
}

Range ColumnsHeld(const BlockSpec& block, const WeightSpec& weight,
                  Range owned) {
  return weight.columns ? SliceOf(block, *weight.columns, owned) : Range{0, 1};
}

std::vector<Range> StoredRows(const Segment& segment, Range rows) {
  if (rows.empty()) return {};
  if (segment.pitch == 0) return {rows.Shifted(segment.first_row)};
  const int64_t width = segment.rows.width * segment.run;
  std::vector<Range> runs;
  for (int64_t run = rows.begin / width; run * width < rows.end; ++run) {
    runs.push_back(Range{run, run + 1}.Scaled(width).Intersect(rows).Shifted(
        segment.first_row + run * (segment.pitch - width)));
  }
  return runs;
}

std::vector<int64_t> StoredShape(const WeightSpec& weight,
                                 const Segment& segment) {
  if (!segment.shape.empty()) return segment.shape;
  if (!weight.columns) return {segment.rows.size()};
  return {segment.rows.size(), weight.columns->size()};
}

int64_t WeightBytes(const BlockSpec& block, Range owned, bool tie_held) {
  if (const NgramTable* table = block.table())
    return owned.size() * table->row_bytes();
  int64_t bytes = 0;
  for (const WeightSpec& weight : block.weights) {
    if (weight.is_matrix() && tie_held) continue;
    bytes += TransformBytes(block, weight, owned);
    for (const Segment& segment : weight.segments) {
      int64_t rows = SliceOf(block, segment.rows, owned).size();
      int64_t columns = ColumnsHeld(block, weight, owned).size();
      if (weight.form == Form::kTransposedPerUnit) {
        rows = owned.size() * columns;
        columns = segment.rows.width;
      }
      bytes += quant::MatrixBytes(segment.encoding.format, rows, columns,
                                  segment.encoding.scaling);
    }
  }
  return bytes;
}

int64_t CacheBytesPerToken(const BlockSpec& block, Range owned, DType cache) {
  return SharedUnits(block, owned).size() * block.cache.width * SizeOf(cache);
}

int64_t StateBytes(const BlockSpec& block, Range owned) {
  return (owned.size() * block.owned_state +
          SharedUnits(block, owned).size() * block.shared_state) *
         SizeOf(DType::kF32);
}

bool IsStoredQuantized(const ModelSpec& model) {
  for (const BlockSpec& block : model.own_blocks()) {
    for (const WeightSpec& weight : block.weights) {
      for (const Segment& segment : weight.segments) {
        if (segment.encoding.layout != nullptr) return true;
      }
    }
  }
  return false;
}

int64_t ParameterCount(const ModelSpec& model) {
  int64_t count = 0;
  for (const BlockSpec& block : model.own_blocks()) {
    if (const NgramTable* table = block.table())
      count += block.owned.units * table->width;
    for (const WeightSpec& weight : block.weights) {
      if ((weight.is_matrix() && block.tied_to) ||
          weight.form == Form::kIndices)
        continue;
      count += RowsHeld(block, weight, {0, block.owned.units}) *
               (weight.columns ? weight.columns->size() : 1);
    }
  }
  return count;
}

std::string Describe(const BlockSpec& block) {
  if (block.drafts) return absl::StrCat("drafter's ", NameOf(block));
  if (block.kind == BlockKind::kEmbedding || block.kind == BlockKind::kHead)
    return NameOf(block);
  return absl::StrCat("layer ", block.layer, " ", NameOf(block));
}

}  // namespace anyshard::model
