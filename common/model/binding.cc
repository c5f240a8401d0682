#include "common/model/binding.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "common/base/status.h"
#include "common/model/slicing.h"
#include "common/quant/layout_finder.h"

namespace anyshard::model {
namespace {

// The name of the one matrix of an embedding or a head.
std::string& MatrixName(BlockSpec& block) {
  const auto matrix =
      std::find_if(block.weights.begin(), block.weights.end(),
                   [](const WeightSpec& weight) { return weight.is_matrix(); });
  return matrix->segments.front().tensor;
}

// The module that `tensor` is the weight of. Empty for a bare parameter.
std::string ModuleName(absl::string_view tensor) {
  return std::string(absl::ConsumeSuffix(&tensor, ".weight") ? tensor : "");
}

// What `segment` is part of, if that is something that can be quantized.
std::optional<quant::Module> ModuleOf(const BlockSpec& block,
                                      const WeightSpec& weight,
                                      const Segment& segment) {
  const std::vector<int64_t> shape = StoredShape(weight, segment);
  quant::Module module = {.name = ModuleName(segment.tensor),
                          .rows = shape.front(),
                          .columns = shape.back()};
  if (!weight.is_matrix() || shape.size() != 2 || module.name.empty())
    return std::nullopt;
  if (block.kind == BlockKind::kHead) module.kind = quant::Module::Kind::kHead;
  if (block.kind == BlockKind::kEmbedding || block.tied_to)
    module.kind = quant::Module::Kind::kEmbedding;
  return module;
}

// The groups along the rows of each unit of `segment`, if transposing it leaves
// a scale for each row and group.
std::optional<int64_t> TransposedGroup(const Segment& segment,
                                       const quant::StoredLayout& layout) {
  const int64_t group = layout.coding.group_rows;
  if (!layout.transform.empty() || group % quant::kQuantBlock != 0)
    return std::nullopt;
  const int64_t pitch = segment.pitch > 0 ? segment.pitch : segment.rows.width;
  if (group > 0 && (segment.first_row % group != 0 || pitch % group != 0))
    return std::nullopt;
  return group;
}

void Encode(const WeightSpec& weight,
            std::shared_ptr<const quant::StoredLayout> layout,
            Segment& segment) {
  Encoding encoding = {.format = layout->coding.format,
                       .scaling = layout->scaling()};
  if (weight.form == Form::kTransposedPerUnit) {
    if (const std::optional<int64_t> group =
            TransposedGroup(segment, *layout)) {
      encoding.scaling.group = *group;
    } else {
      encoding = Encoding::Floats(DType::kF32);
    }
  }
  encoding.layout = std::move(layout);
  segment.encoding = std::move(encoding);
}

// The experts of a layer go through one product, which has one atom.
void ShareAtomsAmongExperts(ModelSpec& model) {
  std::vector<int64_t> atoms(model.layers, 1);
  for (const BlockSpec& block : model.blocks) {
    if (block.kind == BlockKind::kExpert)
      atoms[block.layer] = std::lcm(atoms[block.layer], AtomUnits(block));
  }
  for (BlockSpec& block : model.blocks) {
    if (block.kind == BlockKind::kExpert) block.min_atom = atoms[block.layer];
  }
}

// Recipes pass over routers and the few rows that make gates, though their
// configs often do not say so.
bool IsUsuallyFloat(const WeightSpec& weight, const quant::Module& module) {
  constexpr int64_t kNarrow = 64;
  return weight.stays_float || (weight.segments.size() > 1 &&
                                module.rows * kNarrow <= module.columns);
}

void AssumeLayouts(const quant::Scheme& scheme, const BlockSpec& block,
                   WeightSpec& weight) {
  for (Segment& segment : weight.segments) {
    const std::optional<quant::Module> module =
        ModuleOf(block, weight, segment);
    if (!module || IsUsuallyFloat(weight, *module)) continue;
    const quant::Coding* coding = scheme.Expected(*module);
    if (coding == nullptr ||
        !quant::StoredLayout::Suits(*coding, module->columns))
      continue;
    if (module->kind == quant::Module::Kind::kEmbedding &&
        (coding->shuffled || coding->rounds > 0))
      continue;
    auto layout = std::make_shared<quant::StoredLayout>(
        *coding, module->name, module->rows, module->columns,
        scheme.UsualScales(segment.encoding.stored));
    // Linears with one input get one order.
    if (layout->groups) layout->transform = weight.segments.front().tensor;
    Encode(weight, std::move(layout), segment);
  }
}

// Samples tell most tensors apart quickly, but not a head in which only the
// rows of a few added tokens were trained.
absl::StatusOr<bool> AreEqual(const checkpoint::Checkpoint& checkpoint,
                              const std::string& a, const std::string& b) {
  if (a == b) return true;
  ASSIGN_OR_RETURN(const uint64_t hash_of_a, checkpoint.SampleHash(a));
  ASSIGN_OR_RETURN(const uint64_t hash_of_b, checkpoint.SampleHash(b));
  const int64_t size = checkpoint.tensors().at(a).bytes;
  if (hash_of_a != hash_of_b || checkpoint.tensors().at(b).bytes != size)
    return false;
  constexpr int64_t kPiece = int64_t{4} << 20;
  std::string of_a;
  std::string of_b;
  for (int64_t begin = 0; begin < size; begin += kPiece) {
    const Range piece = {begin, std::min(size, begin + kPiece)};
    of_a.resize(piece.size());
    of_b.resize(piece.size());
    RETURN_IF_ERROR(checkpoint.ReadBytes(a, size, {0, 1}, piece, of_a.data()));
    RETURN_IF_ERROR(checkpoint.ReadBytes(b, size, {0, 1}, piece, of_b.data()));
    if (of_a != of_b) return false;
  }
  return true;
}

class Binder {
 public:
  Binder(const checkpoint::Checkpoint& checkpoint, const quant::Scheme& scheme,
         quant::Findings& found)
      : checkpoint_(checkpoint),
        found_(found),
        layouts_(checkpoint, scheme, found) {}

  // Writers keep either side of a tie, or both.
  absl::Status SettleTies(ModelSpec& model) {
    for (BlockSpec& block : model.blocks) {
      const std::string own = block.tied_to ? ValuesOf(MatrixName(block)) : "";
      if (own.empty()) continue;
      std::string& source = MatrixName(model.blocks[*block.tied_to]);
      if (ValuesOf(source).empty()) source = MatrixName(block);
      ASSIGN_OR_RETURN(const bool equal,
                       AreEqual(checkpoint_, ValuesOf(source), own));
      if (!equal) block.tied_to.reset();
      // This accounts for the tensors of a redundant copy.
      for (WeightSpec& weight : block.weights) Bind(block, weight);
    }
    BindTies(model);
    return absl::OkStatus();
  }

  void Bind(const BlockSpec& block, WeightSpec& weight) {
    for (Segment& segment : weight.segments) {
      const std::optional<quant::Module> module =
          ModuleOf(block, weight, segment);
      if (!module || layouts_.CodesOf(module->name).empty()) {
        BindFloats(weight, segment);
      } else if (std::shared_ptr<const quant::StoredLayout> layout =
                     layouts_.Find(*module)) {
        if (module->kind == quant::Module::Kind::kEmbedding &&
            !layout->transform.empty())
          found_.wrong.insert(
              layout->codes.tensor +
              " is an embedding, and so cannot be shuffled or rotated");
        Encode(weight, std::move(layout), segment);
      }
    }
  }

 private:
  // The stored tensor with the values or codes of the matrix `tensor`, if any.
  std::string ValuesOf(const std::string& tensor) const {
    return checkpoint_.tensors().contains(tensor)
               ? tensor
               : layouts_.CodesOf(ModuleName(tensor));
  }

  void BindFloats(const WeightSpec& weight, Segment& segment) {
    const auto entry = checkpoint_.tensors().find(segment.tensor);
    if (entry == checkpoint_.tensors().end()) {
      found_.missing.insert(segment.tensor);
      return;
    }
    found_.used.insert(segment.tensor);
    const checkpoint::StoredTensor& stored = entry->second;
    if (const std::vector<int64_t> shape = StoredShape(weight, segment);
        stored.shape != shape) {
      found_.WrongShape(segment.tensor, stored, shape);
    } else if (stored.dtype != DType::kF32 && stored.dtype != DType::kF16 &&
               stored.dtype != DType::kBF16) {
      found_.WrongType(segment.tensor, stored, "F32, F16 or BF16");
    } else if (weight.is_matrix()) {
      segment.encoding = Encoding::Floats(*stored.dtype);
    }
  }

  const checkpoint::Checkpoint& checkpoint_;
  quant::Findings& found_;
  quant::LayoutFinder layouts_;
};

bool IsSkipped(const ModelSpec& model, absl::string_view name) {
  return absl::c_any_of(model.skipped_prefixes,
                        [&](const std::string& prefix) {
                          return absl::StartsWith(name, prefix);
                        }) ||
         absl::c_any_of(model.skipped_suffixes, [&](const std::string& suffix) {
           return absl::EndsWith(name, suffix);
         });
}

void AppendList(absl::string_view title, const std::set<std::string>& items,
                std::string& out) {
  constexpr size_t kShown = 5;
  if (items.empty()) return;
  const auto last = std::next(items.begin(),
                              static_cast<int>(std::min(kShown, items.size())));
  absl::StrAppend(&out, "\n  ", title, ": ",
                  absl::StrJoin(items.begin(), last, "; "));
  if (items.size() > kShown)
    absl::StrAppend(&out, "; and ", items.size() - kShown, " more");
}

}  // namespace

void BindTies(ModelSpec& model) {
  for (BlockSpec& block : model.blocks) {
    if (block.tied_to)
      MatrixName(block) = MatrixName(model.blocks[*block.tied_to]);
  }
}

void AssumeScheme(const quant::Scheme& scheme, ModelSpec& model) {
  if (scheme.rules.empty()) return;
  for (BlockSpec& block : model.blocks) {
    for (WeightSpec& weight : block.weights)
      AssumeLayouts(scheme, block, weight);
  }
  ShareAtomsAmongExperts(model);
}

absl::Status BindCheckpoint(const checkpoint::Checkpoint& checkpoint,
                            ModelSpec& model, const quant::Scheme& scheme) {
  quant::Findings found;
  Binder binder(checkpoint, scheme, found);
  RETURN_IF_ERROR(binder.SettleTies(model));
  for (BlockSpec& block : model.blocks) {
    for (WeightSpec& weight : block.weights) binder.Bind(block, weight);
  }
  ShareAtomsAmongExperts(model);
  std::set<std::string> unused;
  for (const auto& entry : checkpoint.tensors()) {
    const std::string& name = entry.first;
    if (!found.used.contains(name) && !IsSkipped(model, name))
      unused.insert(name);
  }

  std::string report;
  AppendList("missing", found.missing, report);
  AppendList("different", found.wrong, report);
  AppendList("stored but not part of the model", unused, report);
  if (report.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the weights do not match config.json; check that both come "
                   "from the same model",
                   report));
}

}  // namespace anyshard::model
