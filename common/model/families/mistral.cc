// Mistral is Llama with a sliding window, which Ministral has in some layers
// only. Mixtral has experts for its MLPs.

#include "common/model/families/families.h"

namespace anyshard::model {
namespace {

void BuildMistral(ModelBuilder& model) {
  const Norm norm = ReadNorm(model, 1e-6);
  const AttentionHeads heads = ReadHeads(model, {.kv = 8});
  const Rope rope = ReadRope(model, heads.dim);
  const std::vector<int64_t> windows = ReadWindows(model, 4096);
  const Mlp mlp = ReadMlp(model, norm);

  model.AddEmbedding();
  for (int layer = 0; layer < model.spec.layers; ++layer) {
    model.Add(layer, Attention{.norm = norm,
                               .heads = heads,
                               .rope = rope,
                               .window = windows[layer]});
    model.Add(layer, mlp);
  }
  model.AddHead(norm);
}

void BuildMixtral(ModelBuilder& model) {
  const Norm norm = ReadNorm(model, 1e-5);
  const AttentionHeads heads = ReadHeads(model, {.kv = 8});
  const Rope rope = ReadRope(model, heads.dim, {.theta = 1e6});
  const std::vector<int64_t> windows = ReadWindows(model, 0);
  const std::vector<bool> sparse = ReadSparseLayers(model);
  const Experts experts = ReadMixtralExperts(model, norm);
  const Mlp mlp = ReadMlp(model, norm, sparse);

  model.AddEmbedding();
  for (int layer = 0; layer < model.spec.layers; ++layer) {
    model.Add(layer, Attention{.norm = norm,
                               .heads = heads,
                               .rope = rope,
                               .window = windows[layer]});
    sparse[layer] ? model.Add(layer, experts) : model.Add(layer, mlp);
  }
  model.AddHead(norm);
}

}  // namespace

const Family kMistral = {.model_type = "mistral",
                         .architectures = {"MistralForCausalLM"},
                         .max_positions = 131072,
                         .build = BuildMistral};
const Family kMinistral = {
    .model_type = "ministral",
    .architectures = {"MinistralForCausalLM", "MistralForCausalLM"},
    .max_positions = 131072,
    .build = BuildMistral};
const Family kMixtral = {.model_type = "mixtral",
                         .architectures = {"MixtralForCausalLM"},
                         .max_positions = 131072,
                         .build = BuildMixtral};

}  // namespace anyshard::model
