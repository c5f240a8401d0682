#ifndef ANYSHARD_COMMON_MODEL_BUILDER_H_
#define ANYSHARD_COMMON_MODEL_BUILDER_H_

#include <initializer_list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/base/config_reader.h"
#include "common/model/architectures.h"

namespace anyshard::model {

// A model while its family describes it. A field that is refused reads as a
// harmless value, so a family goes on to the end and need check for no errors.
struct ModelBuilder {
  const ConfigReader& config;  // Of the text model.
  const Json& json;            // What `config` reads.
  const IsStored& is_stored;
  std::string prefix;  // Of all tensors but the head's, such as "model.".
  std::string head = "lm_head";
  ModelSpec spec;           // The family finds all of it set but the blocks.
  bool input_norms = true;  // False where connections normalize instead.
  bool wants_predictor = false;
  std::optional<ModelSpec> predictor;
  std::string only_layer;  // In a predictor's builder: what At returns.

  // The start of the names of a layer's tensors.
  std::string At(int layer) const;
  // Whether there is a checkpoint, and a layer of it has this tensor.
  bool Stores(int layer, absl::string_view tensor) const;
  // Passes over modules outside the text model, such as a vision tower.
  void Skip(std::initializer_list<const char*> modules);

  // These append blocks with their weights, cache and state, and are called in
  // the order in which the blocks run.
  void AddEmbedding(const Embedding& embedding = {});
  void Add(int layer, Attention attention);
  void Add(int layer, const LatentAttention& latent);
  void Add(int layer, const CompressedAttention& attention);
  void Add(int layer, const Mamba& mamba);
  void Add(int layer, const DeltaNet& delta_net);
  void Add(int layer, const KimiDelta& delta);
  void Add(int layer, const Mlp& mlp);
  void Add(int layer, Experts experts);
  void Add(int layer, const HyperConnection& connection);
  void Add(int layer, const GatedConnection& connection);
  void Add(int layer, const DepthAttention& connection);
  void Add(int layer, const Ngrams& ngrams);
  void AddHead(const Norm& norm, float cap = 0);
  // After the head. If it is wanted, `add_layer` adds its blocks as layer 0.
  void AddPredictor(const Predictor& names,
                    absl::FunctionRef<void(ModelBuilder& next)> add_layer);

  // Replaces parts of the names of all tensors so far, in one pass in which the
  // longest match wins.
  using Renamings = std::vector<std::pair<std::string, std::string>>;
  void Rename(const Renamings& parts);
};

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_BUILDER_H_
