#include "common/model/builder.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/model/weight_specs.h"

namespace anyshard::model {
namespace {

// cuBLAS's fastest kernels take only multiples of 8 rows, and the CPU's work on
// panels of 64.
constexpr int64_t kRowAtom = 64;

void RenameTensors(const ModelBuilder::Renamings& parts, ModelSpec& model) {
  for (BlockSpec& block : model.blocks) {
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

// Each rank makes some channels of every stream.
BlockSpec FusionOf(const Predictor& names, const std::string& at,
                   const ModelSpec& model) {
  BlockSpec block{.kind = BlockKind::kFusion,
                  .owned = {"residual channels", model.hidden},
                  .min_atom = kRowAtom};
  const Dim hidden = Whole(model.hidden);
  AddNorm(block, Role::kInputNorm, names.norm, at + names.embedding_norm,
          hidden);
  AddNorm(block, Role::kStateNorm, names.norm, at + names.state_norm,
          names.norm_for_each_stream ? Whole(model.residual_width()) : hidden);
  const char* of_streams = names.stream_projection;
  AddMatrix(block, Role::kInput, {{at + names.projection, Owned(block)}},
            of_streams != nullptr ? hidden : Whole(2 * model.hidden));
  if (of_streams != nullptr)
    AddMatrix(block, Role::kStateInput, {{at + of_streams, Owned(block)}},
              hidden);
  return block;
}

}  // namespace

std::string ModelBuilder::At(int layer) const {
  if (!only_layer.empty()) return only_layer;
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
                  .min_atom = kRowAtom,
                  .use = 0};
  AddMatrix(block, Role::kEmbedding,
            {{prefix + embedding.module, Owned(block)}}, Whole(spec.hidden));
  spec.blocks.push_back(std::move(block));
}

void ModelBuilder::Rename(const Renamings& parts) {
  RenameTensors(parts, spec);
  if (predictor) RenameTensors(parts, *predictor);
}

void ModelBuilder::AddHead(const Norm& norm, float cap) {
  BlockSpec block{.kind = BlockKind::kHead,
                  .parameters = Head{cap},
                  .layer = spec.layers - 1,
                  .owned = {"vocabulary rows", spec.vocabulary},
                  .min_atom = kRowAtom};
  if (input_norms)
    AddNorm(block, Role::kInputNorm, norm, prefix + "norm", Whole(spec.hidden));
  AddMatrix(block, Role::kInput, {{head, Owned(block)}}, Whole(spec.hidden));
  spec.blocks.push_back(std::move(block));
}

void ModelBuilder::AddPredictor(
    const Predictor& names,
    absl::FunctionRef<void(ModelBuilder& next)> add_layer) {
  if (!wants_predictor) return;
  const std::string at = names.at != nullptr ? names.at : At(spec.layers);
  ModelBuilder next{
      .config = config,
      .json = json,
      .is_stored = is_stored,
      .prefix = at,
      .head = head,
      .spec = {.architecture = spec.architecture,
               .layers = 1,
               .hidden = spec.hidden,
               .vocabulary = spec.vocabulary,
               .max_positions = spec.max_positions,
               .streams = names.stream_projection != nullptr ? spec.streams
                                                             : StreamsSpec(),
               .blocks = {spec.blocks.front()},
               .skipped_prefixes = {""}},
      .input_norms = input_norms,
      .only_layer = at + names.layer};
  next.spec.blocks.push_back(FusionOf(names, at, next.spec));
  add_layer(next);
  next.AddHead(names.norm);
  if (input_norms) {
    next.spec.blocks.back().weights.front().segments.front().tensor =
        absl::StrCat(at, names.last_norm, ".weight");
  }
  predictor = std::move(next.spec);
}

}  // namespace anyshard::model
