#include "common/model/builder.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "absl/strings/str_cat.h"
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
  for (const char* parent : {"", "model.", "model.language_model."}) {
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

void ModelBuilder::ConnectStreams(int layer, const char* start) {
  BlockSpec& block = *std::find_if_not(spec.blocks.rbegin(), spec.blocks.rend(),
                                       std::mem_fn(&BlockSpec::follows_router));
  const std::string at = At(layer) + start;
  const Dim weights = Whole(spec.streams.weights());
  AddMatrix(block, Role::kStreamLogits, {{at, weights}},
            Whole(spec.residual_width()), "fn")
      .stays_float = true;
  AddVector(block, Role::kStreamScales, {{at, Whole(3)}}, "scale");
  AddVector(block, Role::kStreamBases, {{at, weights}}, "base");
}

void ModelBuilder::AddHead(const Norm& norm, float cap) {
  BlockSpec block{.kind = BlockKind::kHead,
                  .parameters = Head{cap},
                  .layer = spec.layers - 1,
                  .owned = {"vocabulary rows", spec.vocabulary},
                  .min_atom = kVocabularyAtom};
  AddNorm(block, Role::kInputNorm, norm, prefix + "norm", Whole(spec.hidden));
  AddMatrix(block, Role::kInput, {{head, Owned(block)}}, Whole(spec.hidden));
  spec.blocks.push_back(std::move(block));
}

}  // namespace anyshard::model
