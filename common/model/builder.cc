#include "common/model/builder.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/model/weight_specs.h"

namespace anyshard::model {
namespace {

// cuBLAS's fastest kernels take only multiples of 8 rows, and the CPU's work on
// panels of 64.
constexpr int64_t kVocabularyAtom = 64;

}  // namespace

std::string ModelBuilder::At(int layer) const {
  // transformers gives them this name when it saves Kimi K2.5.
  const bool renamed =
      is_stored && is_stored(prefix + "blocks.0.input_layernorm.weight");
  return absl::StrCat(prefix, renamed ? "blocks." : "layers.", layer, ".");
}

bool ModelBuilder::Stores(int layer, absl::string_view tensor) const {
  return is_stored && is_stored(absl::StrCat(At(layer), tensor));
}

void ModelBuilder::Skip(std::initializer_list<const char*> modules) {
  for (const char* parent : {"", "model.", "model.language_model.",
                             "language_model.", "language_model.model."}) {
    for (const char* module : modules)
      spec.skipped_prefixes.push_back(absl::StrCat(parent, module, "."));
  }
}

void ModelBuilder::AddEmbedding(const Embedding& embedding) {
  BlockSpec block{.kind = BlockKind::kEmbedding,
                  .parameters = embedding,
                  .owned = {"vocabulary rows", spec.vocabulary},
                  .min_atom = kVocabularyAtom,
                  .use = 0};
  AddMatrix(block, Role::kEmbedding,
            {{prefix + embedding.module, Owned(block)}}, Whole(spec.hidden));
  spec.blocks.push_back(std::move(block));
}

void ModelBuilder::Rename(
    const std::vector<std::pair<std::string, std::string>>& parts) {
  for (BlockSpec& block : spec.blocks) {
    absl::StrReplaceAll(parts, &block.cache.module);
    for (WeightSpec& weight : block.weights) {
      for (Segment& segment : weight.segments) {
        std::string name = absl::StrReplaceAll(segment.tensor, parts);
        if (name != segment.tensor && !block.is_sparse())
          segment.alias = std::move(segment.tensor);
        segment.tensor = std::move(name);
      }
    }
  }
}

void ModelBuilder::AddHead(const Norm& norm, float cap) {
  BlockSpec block{.kind = BlockKind::kHead,
                  .parameters = Head{cap},
                  .layer = spec.layers - 1,
                  .owned = {"vocabulary rows", spec.vocabulary},
                  .min_atom = kVocabularyAtom};
  if (input_norms)
    AddNorm(block, Role::kInputNorm, norm, prefix + "norm", Whole(spec.hidden));
  AddMatrix(block, Role::kInput, {{head, Owned(block)}}, Whole(spec.hidden));
  spec.blocks.push_back(std::move(block));
}

}  // namespace anyshard::model
