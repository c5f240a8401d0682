#ifndef ANYSHARD_COMMON_MODEL_BUILDER_H_
#define ANYSHARD_COMMON_MODEL_BUILDER_H_

#include <string>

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
  ModelSpec spec;      // The family finds all of it set but the blocks.

  // The start of the names of a layer's tensors.
  std::string At(int layer) const;

  // These append blocks with their weights, cache and state, and are called in
  // the order in which the blocks run.
  void AddEmbedding(const char* module = "embed_tokens");
  void Add(int layer, const Attention& attention);
  void Add(int layer, const LatentAttention& latent);
  void Add(int layer, const DeltaNet& delta_net);
  void Add(int layer, const Mlp& mlp);
  void Add(int layer, const Experts& experts);
  void AddHead(const Norm& norm);
};

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_BUILDER_H_
