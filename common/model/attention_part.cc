// Grouped-query attention.

#include <utility>

#include "absl/strings/str_cat.h"
#include "common/model/builder.h"
#include "common/model/rope.h"

namespace anyshard::model {
namespace {

struct Attention {
  int64_t heads;
  int64_t kv_heads;
  bool qkv_bias;
  bool output_bias;
  bool qk_norm;
  std::vector<int64_t> windows;  // For each layer.
};

std::vector<int64_t> ReadWindows(const ModelBuilder& builder) {
  const ConfigReader& config = builder.config;
  const Family& family = builder.family;
  const int layers = builder.model.layers;
  std::vector<int64_t> windows(layers, 0);
  if (family.mixer == Mixer::kHybrid) return windows;
  const std::vector<std::string> types = ReadLayerTypes(
      builder, "layer_types", {"full_attention", "sliding_attention"});
  if (!family.sliding_window.Holds(config) || config.IsNull("sliding_window"))
    return windows;
  const int64_t window =
      config.Integer("sliding_window", 1, kMaxPositions, family.window);
  const int64_t first = family.max_window_layers == 0 || !types.empty()
                            ? 0
                            : config.Integer("max_window_layers", 0, kMaxLayers,
                                             family.max_window_layers);
  for (int64_t i = first; i < layers; ++i) {
    if (types.empty() || types[i] == "sliding_attention") windows[i] = window;
  }
  return windows;
}

int64_t ReadHeadDim(const ModelBuilder& builder, int64_t heads) {
  const ConfigReader& config = builder.config;
  const int64_t dim = config.Integer("head_dim", 2, kMaxHeadDim,
                                     builder.family.head_dim != 0
                                         ? builder.family.head_dim
                                         : builder.model.hidden / heads);
  if (dim >= 2 && dim <= kMaxHeadDim && dim % 2 == 0) return dim;
  if (config.Has("head_dim") || (!config.WasRefused("num_attention_heads") &&
                                 !config.WasRefused("hidden_size"))) {
    config.Refuse("head_dim",
                  absl::StrCat("a head must have an even size from 2 to ",
                               kMaxHeadDim, ", not ", dim));
  }
  return kMaxHeadDim;
}

// Queries, keys, values and, if there are any, gates.
std::vector<Segment> Inputs(const ModelBuilder& builder,
                            const BlockSpec& block) {
  const std::string at = builder.At(block.layer);
  const Dim query = Owned(block, builder.model.head_dim);
  const Dim kv = Shared(block, builder.model.head_dim);
  if (const char* fused = builder.family.names.fused_qkv)
    return Stacked(at + fused, {query, kv, kv});
  std::vector<Segment> inputs = {{at + "self_attn.q_proj", query}};
  if (builder.model.gated_attention)
    inputs = Alternating(inputs.front().tensor, {query, query});
  inputs.insert(inputs.begin() + 1,
                {{at + "self_attn.k_proj", kv}, {at + "self_attn.v_proj", kv}});
  return inputs;
}

BlockSpec Block(const ModelBuilder& builder, const Attention& attention,
                int layer) {
  const ModelSpec& model = builder.model;
  const Names& names = builder.family.names;
  const std::string at = builder.At(layer);
  BlockSpec block{.kind = BlockKind::kAttention,
                  .layer = layer,
                  .owned = {"query heads", attention.heads},
                  .shared = {"KV heads", attention.kv_heads},
                  .cache_width = 2 * model.head_dim,
                  .window = attention.windows[layer]};
  const std::vector<Segment> inputs = Inputs(builder, block);
  const std::vector<Segment> output = {
      {at + names.attention_output, builder.hidden()}};
  builder.AddNorm(block, Role::kInputNorm, at + "input_layernorm",
                  model.hidden);
  AddMatrix(block, Role::kInput, inputs, builder.hidden());
  if (attention.qkv_bias) AddBias(block, Role::kInputBias, inputs);
  if (attention.qk_norm) {
    builder.AddNorm(block, Role::kQueryNorm, at + names.query_norm,
                    model.head_dim);
    builder.AddNorm(block, Role::kKeyNorm, at + names.key_norm, model.head_dim);
  }
  AddMatrix(block, Role::kOutput, output, Owned(block, model.head_dim));
  if (attention.output_bias) AddBias(block, Role::kOutputBias, output);
  if (names.attention_output_norm != nullptr)
    builder.AddNorm(block, Role::kOutputNorm, at + names.attention_output_norm,
                    model.hidden);
  return block;
}

}  // namespace

Part ReadAttention(ModelBuilder& builder) {
  const ConfigReader& config = builder.config;
  const Family& family = builder.family;
  const int64_t heads = config.Integer("num_attention_heads", 1, kMaxHeads);
  const bool own_kv_heads =
      family.kv_heads == 0 || config.IsNull("num_key_value_heads");
  const int64_t kv_heads =
      config.Integer("num_key_value_heads", 1, kMaxHeads,
                     own_kv_heads ? heads : family.kv_heads);
  if (!config.WasRefused("num_attention_heads") && heads % kv_heads != 0) {
    config.Refuse("num_key_value_heads",
                  absl::StrCat("must divide num_attention_heads, ", heads));
  }
  builder.model.head_dim = ReadHeadDim(builder, heads);
  builder.model.gated_attention = family.mixer == Mixer::kHybrid;
  if (builder.model.gated_attention && !config.Flag("attn_output_gate", true)) {
    config.Refuse("attn_output_gate", "this architecture's attention is gated");
  }
  ReadRope(config, family, builder.model.head_dim, builder.model);
  Attention attention{.heads = heads,
                      .kv_heads = kv_heads,
                      .qkv_bias = family.qkv_bias.Holds(config),
                      .output_bias = family.output_bias.Holds(config),
                      .qk_norm = family.qk_norm.Holds(config),
                      .windows = ReadWindows(builder)};
  return [&builder, attention = std::move(attention)](int layer) {
    builder.model.blocks.push_back(Block(builder, attention, layer));
  };
}

}  // namespace anyshard::model
