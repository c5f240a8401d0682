// Ling 2.0 has the shape of GLM-4.5, under other names.

#include "common/model/families/families.h"

namespace anyshard::model {
namespace {

void BuildBailingMoe(ModelBuilder& model) {
  const ConfigReader& config = model.config;
  const Norm norm = ReadNorm(model, 1e-6);
  const AttentionHeads heads = ReadHeads(model, {.kv = 4, .dim = 128});
  const int64_t rotated = config.Integer("rotary_dim", 2, heads.dim, heads.dim);
  if (rotated % 2 != 0) config.Refuse("rotary_dim", "must be even");
  const Attention attention{
      .norm = norm,
      .heads = heads,
      .rope = ReadRope(model, heads.dim, {.theta = 6e5, .channels = rotated}),
      .qkv_bias = config.Flag("use_qkv_bias", false),
      .output_bias = config.Flag("use_bias", false),
      .qk_norm = config.Flag("use_qk_norm", true),
      .fused_qkv = "attention.query_key_value",
      .query_norm = "attention.query_layernorm",
      .key_norm = "attention.key_layernorm",
      .output = "attention.dense"};
  ReadLayerTypes(model);
  const std::vector<bool> sparse = ReadSparseLayers(model, 1);
  Experts experts =
      ReadDeepSeekExperts(model, norm, {.groups = 8, .kept_groups = 4});
  experts.router_bias = "gate.expert_bias";
  if (experts.router.chosen == 1) experts.router.normalize = false;
  const Mlp mlp = ReadMlp(model, norm, sparse);

  model.AddEmbedding({.module = "word_embeddings"});
  for (int layer = 0; layer < model.spec.layers; ++layer) {
    model.Add(layer, attention);
    sparse[layer] ? model.Add(layer, experts) : model.Add(layer, mlp);
  }
  model.AddHead(norm);
}

}  // namespace

const Family kBailingMoe = {.model_type = "bailing_moe",
                            .architectures = {"BailingMoeV2ForCausalLM"},
                            .max_positions = 32768,
                            .build = BuildBailingMoe};

}  // namespace anyshard::model
