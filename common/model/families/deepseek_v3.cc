// DeepSeek V3 has latent attention, and experts after its first few layers.
// V3.2 adds an indexer.

#include <cmath>

#include "common/model/families/families.h"

namespace anyshard::model {
namespace {

LatentAttention ReadLatentAttention(ModelBuilder& model) {
  const ConfigReader& config = model.config;
  LatentAttention latent{
      .norm = ReadNorm(model, 1e-6),
      .heads = config.Integer("num_attention_heads", 1, kMaxHeads),
      .query_rank = config.IsNull("q_lora_rank")
                        ? 0
                        : config.Integer("q_lora_rank", 1, kMaxHidden, 1536),
      .rank = config.Integer("kv_lora_rank", 1, kMaxHeadDim, 512),
      .key_dim = config.Integer("qk_nope_head_dim", 1, kMaxHeadDim, 128),
      .value_dim = config.Integer("v_head_dim", 1, kMaxHeadDim, 128)};
  if (config.Flag("attention_bias", false))
    config.Refuse("attention_bias",
                  "latent attention is implemented without biases");
  const int64_t rope_dim =
      config.Integer("qk_rope_head_dim", 2, kMaxHeadDim, 64);
  if (rope_dim % 2 != 0) config.Refuse("qk_rope_head_dim", "must be even");
  RopeReader rope(model, rope_dim,
                  {.interleaved = config.Flag("rope_interleave", true)});
  latent.rope = rope.Read();
  const double gain = rope.ReadLatentGain();
  latent.scale =
      static_cast<float>(gain * gain / std::sqrt(latent.key_dim + rope_dim));
  return latent;
}

Indexer ReadIndexer(const ModelBuilder& model, const LatentAttention& latent) {
  constexpr int64_t kMaxTopK = 1 << 16;
  const ConfigReader& config = model.config;
  const int64_t rope_dim = latent.rope->channels();
  const Indexer indexer{
      .top_k = config.Integer("index_topk", 1, kMaxTopK, 2048),
      .heads = config.Integer("index_n_heads", 1, kMaxHeads, 64),
      .dim = config.Integer("index_head_dim", rope_dim, kMaxHeadDim, 128)};
  if (indexer.dim < rope_dim)
    config.Refuse("index_head_dim", "must be at least qk_rope_head_dim");
  if (latent.query_rank == 0)
    config.Refuse("q_lora_rank", "the indexer needs a query latent");
  // Related models have these keys, but the same tensors.
  constexpr char kEveryLayer[] =
      "only an indexer in every layer is implemented";
  if (config.Integer("index_topk_freq", 1, kMaxLayers, 1) != 1)
    config.Refuse("index_topk_freq", kEveryLayer);
  if (config.Has("index_topk_pattern"))
    config.Refuse("index_topk_pattern", kEveryLayer);
  ReadLayerTypes(model, "indexer_types", {"full"});
  if (config.Flag("indexer_rope_interleave", false))
    config.Refuse("indexer_rope_interleave",
                  "this architecture's indexer pairs the halves of a head");
  if (!latent.rope->interleaved)
    config.Refuse("rope_interleave", "this architecture's rope is interleaved");
  ReadLayerTypes(model, "layer_types",
                 {"indexed_attention", "deepseek_sparse_attention"});
  return indexer;
}

void BuildDeepSeekV3(ModelBuilder& model) {
  LatentAttention attention = ReadLatentAttention(model);
  if (model.spec.architecture == kDeepSeekV32.model_type)
    attention.indexer = ReadIndexer(model, attention);
  const Norm norm = attention.norm;
  const std::vector<bool> sparse = ReadSparseLayers(model, 3);
  const Experts experts = ReadDeepSeekExperts(
      model, norm, {.groups = 8, .kept_groups = 4, .scale = 2.5});
  const Mlp mlp = ReadMlp(model, norm, sparse);

  model.AddEmbedding();
  for (int layer = 0; layer < model.spec.layers; ++layer) {
    model.Add(layer, attention);
    sparse[layer] ? model.Add(layer, experts) : model.Add(layer, mlp);
  }
  model.AddHead(norm);
}

}  // namespace

const Family kDeepSeekV3 = {.model_type = "deepseek_v3",
                            .architectures = {"DeepseekV3ForCausalLM"},
                            .max_positions = 4096,
                            .build = BuildDeepSeekV3};
const Family kDeepSeekV32 = {.model_type = "deepseek_v32",
                             .architectures = {"DeepseekV32ForCausalLM"},
                             .max_positions = 163840,
                             .build = BuildDeepSeekV3};

}  // namespace anyshard::model
