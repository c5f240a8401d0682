// Multi-head latent attention. Its one latent is a shared unit, as a KV head
// is, and so is all that makes the latent: a rank with any head holds it whole.

#include <cmath>

#include "absl/strings/str_cat.h"
#include "common/model/builder.h"
#include "common/model/rope.h"

namespace anyshard::model {
namespace {

constexpr int64_t kMaxIndexTopK = 1 << 16;

BlockSpec Block(const ModelBuilder& builder, int64_t heads, int layer) {
  const ModelSpec& model = builder.model;
  const LatentSpec& latent = model.latent;
  const int64_t rope_dim = 2 * std::ssize(model.rope.frequencies);
  const std::string at = builder.At(layer) + "self_attn.";
  BlockSpec block{.kind = BlockKind::kLatentAttention,
                  .layer = layer,
                  .owned = {"heads", heads},
                  .shared = {"latents", 1},
                  .cache_width = latent.rank + rope_dim + latent.index_dim};
  const auto append = [](std::vector<Segment>& to,
                         const std::vector<Segment>& more) {
    to.insert(to.end(), more.begin(), more.end());
  };

  std::vector<Segment> inputs = {
      {at + "kv_a_proj_with_mqa", Shared(block, latent.rank + rope_dim)}};
  std::vector<Segment> queries =
      Alternating(at + (latent.query_rank > 0 ? "q_b_proj" : "q_proj"),
                  {Owned(block, model.head_dim), Owned(block, rope_dim)});
  if (latent.index_top_k > 0) {
    append(inputs,
           {{at + "indexer.wk", Shared(block, latent.index_dim)},
            {at + "indexer.weights_proj", Shared(block, latent.index_heads)}});
    append(queries, {{at + "indexer.wq_b",
                      Shared(block, latent.index_heads * latent.index_dim)}});
    const std::vector<Segment> norm = {
        {at + "indexer.k_norm", Whole(latent.index_dim)}};
    AddVector(block, Role::kIndexNorm, norm);
    AddBias(block, Role::kIndexNormBias, norm);
  }
  if (latent.query_rank > 0) {
    append(inputs, {{at + "q_a_proj", Shared(block, latent.query_rank)}});
    builder.AddNorm(block, Role::kQueryNorm, at + "q_a_layernorm",
                    latent.query_rank);
    AddMatrix(block, Role::kQueryUp, queries, Whole(latent.query_rank));
  } else {
    append(inputs, queries);
  }
  builder.AddNorm(block, Role::kInputNorm,
                  builder.At(layer) + "input_layernorm", model.hidden);
  AddMatrix(block, Role::kInput, inputs, builder.hidden());
  builder.AddNorm(block, Role::kKeyNorm, at + "kv_a_layernorm", latent.rank);

  const std::vector<Segment> up = Alternating(
      at + "kv_b_proj",
      {Owned(block, model.head_dim), Owned(block, latent.value_dim)});
  AddMatrix(block, Role::kKeyUp, {up[0]}, Whole(latent.rank)).form =
      Form::kTransposedPerUnit;
  AddMatrix(block, Role::kValueUp, {up[1]}, Whole(latent.rank)).form =
      Form::kMatrixPerUnit;
  AddMatrix(block, Role::kOutput, {{at + "o_proj", builder.hidden()}},
            Owned(block, latent.value_dim));
  return block;
}

void ReadIndexer(const ModelBuilder& builder, int64_t rope_dim,
                 LatentSpec& latent) {
  const ConfigReader& config = builder.config;
  latent.index_top_k = config.Integer("index_topk", 1, kMaxIndexTopK, 2048);
  latent.index_heads = config.Integer("index_n_heads", 1, kMaxHeads, 64);
  latent.index_dim =
      config.Integer("index_head_dim", rope_dim, kMaxHeadDim, 128);
  if (latent.index_dim < rope_dim)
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
  ReadLayerTypes(builder, "indexer_types", {"full"});
  if (config.Flag("indexer_rope_interleave", false))
    config.Refuse("indexer_rope_interleave",
                  "this architecture's indexer pairs the halves of a head");
  if (!config.Flag("rope_interleave", true))
    config.Refuse("rope_interleave", "this architecture's rope is interleaved");
}

}  // namespace

Part ReadLatentAttention(ModelBuilder& builder) {
  const ConfigReader& config = builder.config;
  ModelSpec& model = builder.model;
  LatentSpec& latent = model.latent;
  const int64_t heads = config.Integer("num_attention_heads", 1, kMaxHeads);
  const int64_t rope_dim =
      config.Integer("qk_rope_head_dim", 2, kMaxHeadDim, 64);
  if (rope_dim % 2 != 0) config.Refuse("qk_rope_head_dim", "must be even");
  if (config.Flag("attention_bias", false))
    config.Refuse("attention_bias",
                  "latent attention is implemented without biases");
  model.head_dim = config.Integer("qk_nope_head_dim", 1, kMaxHeadDim, 128);
  latent.query_rank = config.IsNull("q_lora_rank")
                          ? 0
                          : config.Integer("q_lora_rank", 1, kMaxHidden, 1536);
  latent.rank = config.Integer("kv_lora_rank", 1, kMaxHeadDim, 512);
  latent.value_dim = config.Integer("v_head_dim", 1, kMaxHeadDim, 128);
  const double gain = ReadRope(config, builder.family, rope_dim, model);
  latent.scale =
      static_cast<float>(gain * gain / std::sqrt(model.head_dim + rope_dim));
  if (builder.family.mixer == Mixer::kIndexedLatent) {
    ReadIndexer(builder, rope_dim, latent);
    ReadLayerTypes(builder, "layer_types",
                   {"indexed_attention", "deepseek_sparse_attention"});
  }
  return [&builder, heads](int layer) {
    builder.model.blocks.push_back(Block(builder, heads, layer));
  };
}

}  // namespace anyshard::model
