// The weights, cache and state of the blocks that mix tokens.

#include <cmath>
#include <utility>

#include "common/model/builder.h"
#include "common/model/weight_specs.h"

namespace anyshard::model {
namespace {

// Queries, keys, values and gates, as far as there are any.
Segments AttentionInputs(const BlockSpec& block, const std::string& at,
                         const Attention& attention) {
  const Dim query = Owned(block, attention.heads.dim);
  const Dim key = Shared(block, attention.heads.dim);
  const Dim value = Shared(block, attention.value_dim);
  if (attention.fused_qkv != nullptr)
    return Stacked(at + attention.fused_qkv, {query, key, value});

  Segments inputs = {{at + "self_attn.q_proj", query}};
  if (attention.gated)
    inputs = Alternating(inputs[0].tensor, {query, query}, query.units);
  if (!attention.values_from_keys)
    inputs.insert(inputs.begin() + 1, {at + "self_attn.v_proj", value});
  inputs.insert(inputs.begin() + 1, {at + "self_attn.k_proj", key});
  if (const char* module = attention.head_gate)
    inputs.push_back({at + module, Owned(block)});
  return inputs;
}

void AddConvolution(BlockSpec& block, const Segments& modules, int64_t taps) {
  WeightSpec& convolution = AddVector(block, Role::kConvolution, modules);
  convolution.columns = Whole(taps);
  for (Segment& segment : convolution.segments)
    segment.shape.insert(segment.shape.end(), {1, taps});
}

}  // namespace

void ModelBuilder::Add(int layer, Attention attention) {
  const int64_t dim = attention.heads.dim;
  if (attention.value_dim == 0) attention.value_dim = dim;
  if (attention.scale == 0)
    attention.scale = 1 / std::sqrt(static_cast<float>(dim));
  const std::string at = At(layer);
  const std::string projection = at + attention.output;
  BlockSpec block{
      .kind = BlockKind::kAttention,
      .parameters = attention,
      .layer = layer,
      .owned = {"query heads", attention.heads.query},
      .shared = {"KV heads", attention.heads.kv},
      .cache = {.width = dim + attention.value_dim,
                .window = attention.window,
                .module = projection.substr(0, projection.rfind('.') + 1)}};
  const Dim hidden = Whole(spec.hidden);
  const Segments inputs = AttentionInputs(block, at, attention);
  const Segments output = {{projection, hidden}};

  const Norm& norm = attention.norm;
  AddNorm(block, Role::kInputNorm, norm, at + "input_layernorm", hidden);
  AddMatrix(block, Role::kInput, inputs, hidden);
  if (attention.qkv_bias) AddVector(block, Role::kInputBias, inputs, ".bias");
  if (attention.qk_norm) {
    const bool across = attention.norms_span_heads;
    AddNorm(block, Role::kQueryNorm, norm, at + attention.query_norm,
            across ? Owned(block, dim) : Whole(dim));
    AddNorm(block, Role::kKeyNorm, norm, at + attention.key_norm,
            across ? Shared(block, dim) : Whole(dim));
  }
  if (const char* sinks = attention.sinks)
    AddVector(block, Role::kSinks, {{at + sinks, Owned(block)}}, "");
  AddMatrix(block, Role::kOutput, output, Owned(block, attention.value_dim));
  if (attention.output_bias)
    AddVector(block, Role::kOutputBias, output, ".bias");
  if (const char* module = attention.output_norm)
    AddNorm(block, Role::kOutputNorm, norm, at + module, hidden);
  spec.blocks.push_back(std::move(block));
}

// The one latent is a shared unit, as a KV head is, and so is all that makes
// the latent: a rank with any head holds it whole.
void ModelBuilder::Add(int layer, const LatentAttention& latent) {
  const Indexer& indexer = latent.indexer;
  const int64_t rope_dim = latent.rope_dim();
  const std::string at = At(layer) + "self_attn.";
  BlockSpec block{
      .kind = BlockKind::kLatentAttention,
      .parameters = latent,
      .layer = layer,
      .owned = {"heads", latent.heads},
      .shared = {"latents", 1},
      // A rank that has no head here may have one in a later layer.
      .shared_by_all = indexer.carried && indexer.heads > 0,
      .cache = {.width = latent.rank + rope_dim + indexer.dim / indexer.pool,
                .module = at},
      .shared_state = indexer.pool > 1 ? 2 * indexer.pool * indexer.dim : 0};
  const Dim hidden = Whole(spec.hidden);
  const Dim key = Owned(block, latent.key_dim);
  const Dim value = Owned(block, latent.value_dim);

  Segments inputs = {
      {at + "kv_a_proj_with_mqa", Shared(block, latent.rank + rope_dim)}};
  Segments queries = {
      {at + (latent.query_rank > 0 ? "q_b_proj" : "q_proj"), key}};
  if (rope_dim > 0)
    queries = Alternating(queries[0].tensor, {key, Owned(block, rope_dim)},
                          latent.heads);
  if (indexer.heads > 0) {
    Append(inputs,
           {{at + "indexer.wk", Shared(block, indexer.dim)},
            {at + "indexer.weights_proj", Shared(block, indexer.heads)}});
    queries.push_back(
        {at + "indexer.wq_b", Shared(block, indexer.heads * indexer.dim)});
    const Segments norm = {{at + "indexer.k_norm", Whole(indexer.dim)}};
    AddVector(block, Role::kIndexNorm, norm);
    AddVector(block, Role::kIndexNormBias, norm, ".bias");
  }
  if (latent.query_rank > 0) {
    inputs.push_back({at + "q_a_proj", Shared(block, latent.query_rank)});
    AddNorm(block, Role::kQueryNorm, latent.norm, at + "q_a_layernorm",
            Whole(latent.query_rank));
    AddMatrix(block, Role::kQueryUp, queries, Whole(latent.query_rank));
  } else {
    Append(inputs, queries);
  }
  AddNorm(block, Role::kInputNorm, latent.norm, At(layer) + "input_layernorm",
          hidden);
  WeightSpec& input = AddMatrix(block, Role::kInput, inputs, hidden);
  if (indexer.pool > 1) {
    const std::string pooling = at + "indexer.index_kpool_compress_";
    input.segments.push_back({pooling + "gate", Shared(block, indexer.dim)});
    AddVector(block, Role::kPoolBias, {{pooling, Whole(indexer.pool)}}, "ape")
        .columns = Whole(indexer.dim);
  }
  AddNorm(block, Role::kKeyNorm, latent.norm, at + "kv_a_layernorm",
          Whole(latent.rank));

  const Segments up = Alternating(at + "kv_b_proj", {key, value}, latent.heads);
  AddMatrix(block, Role::kKeyUp, {up[0]}, Whole(latent.rank)).form =
      Form::kTransposedPerUnit;
  AddMatrix(block, Role::kValueUp, {up[1]}, Whole(latent.rank)).form =
      Form::kMatrixPerUnit;
  AddMatrix(block, Role::kOutput, {{at + "o_proj", hidden}}, value);
  spec.blocks.push_back(std::move(block));
}

void ModelBuilder::Add(int layer, const DeltaNet& delta_net) {
  const int64_t taps = delta_net.taps;
  BlockSpec block{
      .kind = BlockKind::kDeltaNet,
      .parameters = delta_net,
      .layer = layer,
      .owned = {"value heads", delta_net.value_heads},
      .shared = {"key heads", delta_net.key_heads},
      .owned_state = (delta_net.key_dim + taps - 1) * delta_net.value_dim,
      .shared_state = (taps - 1) * 2 * delta_net.key_dim};
  const std::string at = At(layer) + "linear_attn.";
  const Dim hidden = Whole(spec.hidden);
  const Dim key = Shared(block, delta_net.key_dim);
  const Dim value = Owned(block, delta_net.value_dim);
  const Dim one = Owned(block);

  Segments inputs;
  if (delta_net.fused) {
    inputs =
        Alternating(at + "in_proj_qkvz", {key, key, value, value}, key.units);
    const Segments b_a = Alternating(at + "in_proj_ba", {one, one}, key.units);
    Append(inputs, {b_a[1], b_a[0]});
  } else {
    inputs = Stacked(at + "in_proj_qkv", {key, key, value});
    Append(inputs, {{at + "in_proj_z", value},
                    {at + "in_proj_a", one},
                    {at + "in_proj_b", one}});
  }
  AddNorm(block, Role::kInputNorm, delta_net.norm,
          At(layer) + "input_layernorm", hidden);
  AddMatrix(block, Role::kInput, inputs, hidden);

  AddConvolution(block, Stacked(at + "conv1d", {key, key, value}), taps);

  AddVector(block, Role::kDecayLog, {{at + "A_log", one}}, "");
  AddVector(block, Role::kDecayBias, {{at + "dt_bias", one}}, "");
  // Unlike the block's other norm, this one has no offset.
  AddVector(block, Role::kValueNorm, {{at + "norm", Whole(value.width)}});
  AddMatrix(block, Role::kOutput, {{at + "out_proj", hidden}}, value);
  spec.blocks.push_back(std::move(block));
}

void ModelBuilder::Add(int layer, const KimiDelta& delta) {
  BlockSpec block{
      .kind = BlockKind::kDeltaNet,
      .parameters = delta,
      .layer = layer,
      .owned = {"linear heads", delta.heads},
      .shared = {"linear heads", delta.heads},
      .owned_state = (delta.dim + 3 * (delta.taps - 1)) * delta.dim};
  const std::string at = At(layer) + "self_attn.";
  const std::string decay = at + delta.decay_module;
  const Dim hidden = Whole(spec.hidden);
  const Dim heads = Owned(block, delta.dim);
  const Dim narrow = Whole(delta.dim);

  AddNorm(block, Role::kInputNorm, delta.norm, At(layer) + "input_layernorm",
          hidden);
  AddMatrix(block, Role::kInput,
            {{at + "q_proj", heads},
             {at + "k_proj", heads},
             {at + "v_proj", heads},
             {at + "b_proj", Owned(block)},
             {decay + "f_a_proj", narrow},
             {at + "g_a_proj", narrow}},
            hidden);
  AddMatrix(block, Role::kDecayUp, {{decay + "f_b_proj", heads}}, narrow);
  AddMatrix(block, Role::kGateUp, {{at + "g_b_proj", heads}}, narrow);

  Segments convolutions;
  for (const char* module : {"q_conv1d", "k_conv1d", "v_conv1d"})
    Append(convolutions, Stacked(at + module, {heads}));
  if (delta.one_convolution)
    convolutions = Stacked(at + "conv1d", {heads, heads, heads});
  AddConvolution(block, convolutions, delta.taps);
  AddVector(block, Role::kDecayLog, {{decay + "A_log", Owned(block)}}, "");
  AddVector(block, Role::kDecayBias, {{decay + "dt_bias", heads}}, "");
  AddVector(block, Role::kValueNorm, {{at + "o_norm", narrow}});
  AddMatrix(block, Role::kOutput, {{at + "o_proj", hidden}}, heads);
  spec.blocks.push_back(std::move(block));
}

}  // namespace anyshard::model
