#include "common/model/builder.h"

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"

namespace anyshard::model {
namespace {

// cuBLAS's fastest kernels take only multiples of 8 rows, and the CPU's work on
// panels of 64.
constexpr int64_t kVocabularyAtom = 64;
constexpr int64_t kMlpAtom = 128;

using Segments = std::vector<Segment>;

Dim Whole(int64_t size) { return {.units = size}; }
Dim Owned(const BlockSpec& block, int64_t width = 1) {
  return {Follows::kOwnedAxis, block.owned.units, width};
}
Dim Shared(const BlockSpec& block, int64_t width) {
  return {Follows::kSharedAxis, block.shared.units, width};
}

int64_t TotalSize(const std::vector<Dim>& parts) {
  int64_t size = 0;
  for (const Dim& part : parts) size += part.size();
  return size;
}

// The segments of a module whose rows are `parts`, one after another.
Segments Stacked(const std::string& module, const std::vector<Dim>& parts) {
  Segments segments;
  int64_t first = 0;
  for (const Dim& part : parts) {
    segments.push_back({module, part, {TotalSize(parts)}, first});
    first += part.size();
  }
  return segments;
}

// Likewise if they take turns, a unit of each.
Segments Alternating(const std::string& module, const std::vector<Dim>& parts) {
  const int64_t pitch = TotalSize(parts) / parts.front().units;
  Segments segments;
  int64_t first = 0;
  for (const Dim& part : parts) {
    segments.push_back({module, part, {TotalSize(parts)}, first, pitch});
    first += part.width;
  }
  return segments;
}

void Append(Segments& to, const Segments& more) {
  to.insert(to.end(), more.begin(), more.end());
}

// Here and below, modules are named without ".weight" or ".bias".
WeightSpec& AddVector(BlockSpec& block, Role role, Segments modules,
                      const char* suffix = ".weight") {
  for (Segment& module : modules) module.tensor += suffix;
  return block.weights.emplace_back(
      WeightSpec{.role = role, .segments = std::move(modules)});
}

WeightSpec& AddMatrix(BlockSpec& block, Role role, Segments modules,
                      Dim columns) {
  WeightSpec& weight = AddVector(block, role, std::move(modules));
  weight.form = Form::kMatrix;
  weight.columns = columns;
  for (Segment& segment : weight.segments) {
    if (!segment.shape.empty()) segment.shape.push_back(columns.size());
  }
  return weight;
}

void AddNorm(BlockSpec& block, Role role, const Norm& norm,
             const std::string& module, int64_t size) {
  block.norm_epsilon = norm.epsilon;
  AddVector(block, role, {{module, Whole(size)}}).offset = norm.offset;
}

// The projections of an MLP whose tensors' names start with `at`.
void AddMlpWeights(BlockSpec& block, const std::string& at, const Mlp& mlp,
                   Dim hidden) {
  block.min_atom = kMlpAtom;
  const Dim width = Owned(block);
  const Segments gate_up =
      mlp.fused_gate_up != nullptr
          ? Stacked(at + mlp.fused_gate_up, {width, width})
          : Segments{{at + "gate_proj", width}, {at + "up_proj", width}};
  const Segments down = {{at + "down_proj", hidden}};
  AddMatrix(block, Role::kInput, gate_up, hidden);
  if (mlp.bias) AddVector(block, Role::kInputBias, gate_up, ".bias");
  AddMatrix(block, Role::kOutput, down, width);
  if (mlp.bias) AddVector(block, Role::kOutputBias, down, ".bias");
}

// `at` starts the names of the layer's experts. If `fused`, they all lie in two
// tensors.
void AddExpertWeights(BlockSpec& block, const std::string& at, bool fused,
                      const Experts& experts, Dim hidden) {
  const Dim width = Owned(block);
  const std::string own = absl::StrCat(at, block.expert, ".");
  AddMatrix(block, Role::kInput, {{own + experts.gate, width}}, hidden);
  AddMatrix(block, Role::kUp, {{own + experts.up, width}}, hidden);
  AddMatrix(block, Role::kOutput, {{own + experts.down, hidden}}, width);
  if (!fused) return;
  const std::vector<int64_t> shape = {experts.count, 2 * experts.width,
                                      hidden.units};
  const int64_t gates = 2 * experts.width * block.expert;
  block.weights[0].segments = {{at + "gate_up_proj", width, shape, gates}};
  block.weights[1].segments = {
      {at + "gate_up_proj", width, shape, gates + experts.width}};
  block.weights[2].segments = {{at + "down_proj",
                                hidden,
                                {experts.count, hidden.units, experts.width},
                                hidden.units * block.expert}};
}

}  // namespace

std::string ModelBuilder::At(int layer) const {
  return absl::StrCat(prefix, "layers.", layer, ".");
}

void ModelBuilder::AddEmbedding(const char* module) {
  BlockSpec block{.kind = BlockKind::kEmbedding,
                  .owned = {"vocabulary rows", spec.vocabulary},
                  .min_atom = kVocabularyAtom,
                  .use = 0};
  AddMatrix(block, Role::kEmbedding, {{prefix + module, Owned(block)}},
            Whole(spec.hidden));
  spec.blocks.push_back(std::move(block));
}

void ModelBuilder::Add(int layer, const Attention& attention) {
  const int64_t dim = attention.heads.dim;
  BlockSpec block{.kind = BlockKind::kAttention,
                  .parameters = attention,
                  .layer = layer,
                  .owned = {"query heads", attention.heads.query},
                  .shared = {"KV heads", attention.heads.kv},
                  .cache = {.width = 2 * dim,
                            .window = attention.window,
                            .module = At(layer) + "self_attn."}};
  const std::string at = At(layer);
  const Dim hidden = Whole(spec.hidden);
  const Dim query = Owned(block, dim);
  const Dim kv = Shared(block, dim);

  // Queries, keys, values and, if there are any, gates.
  Segments inputs = {{at + "self_attn.q_proj", query}};
  if (attention.gated) inputs = Alternating(inputs[0].tensor, {query, query});
  inputs.insert(inputs.begin() + 1,
                {{at + "self_attn.k_proj", kv}, {at + "self_attn.v_proj", kv}});
  if (attention.fused_qkv != nullptr)
    inputs = Stacked(at + attention.fused_qkv, {query, kv, kv});
  const Segments output = {{at + attention.output, hidden}};

  const Norm& norm = attention.norm;
  AddNorm(block, Role::kInputNorm, norm, at + "input_layernorm", spec.hidden);
  AddMatrix(block, Role::kInput, inputs, hidden);
  if (attention.qkv_bias) AddVector(block, Role::kInputBias, inputs, ".bias");
  if (attention.qk_norm) {
    AddNorm(block, Role::kQueryNorm, norm, at + attention.query_norm, dim);
    AddNorm(block, Role::kKeyNorm, norm, at + attention.key_norm, dim);
  }
  AddMatrix(block, Role::kOutput, output, query);
  if (attention.output_bias)
    AddVector(block, Role::kOutputBias, output, ".bias");
  if (const char* module = attention.output_norm)
    AddNorm(block, Role::kOutputNorm, norm, at + module, spec.hidden);
  spec.blocks.push_back(std::move(block));
}

// The one latent is a shared unit, as a KV head is, and so is all that makes
// the latent: a rank with any head holds it whole.
void ModelBuilder::Add(int layer, const LatentAttention& latent) {
  const Indexer& indexer = latent.indexer;
  const int64_t rope_dim = latent.rope->channels();
  BlockSpec block{.kind = BlockKind::kLatentAttention,
                  .parameters = latent,
                  .layer = layer,
                  .owned = {"heads", latent.heads},
                  .shared = {"latents", 1},
                  .cache = {.width = latent.rank + rope_dim + indexer.dim,
                            .module = At(layer) + "self_attn."}};
  const std::string at = At(layer) + "self_attn.";
  const Dim hidden = Whole(spec.hidden);
  const Dim key = Owned(block, latent.key_dim);
  const Dim value = Owned(block, latent.value_dim);

  Segments inputs = {
      {at + "kv_a_proj_with_mqa", Shared(block, latent.rank + rope_dim)}};
  Segments queries =
      Alternating(at + (latent.query_rank > 0 ? "q_b_proj" : "q_proj"),
                  {key, Owned(block, rope_dim)});
  if (indexer.top_k > 0) {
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
            latent.query_rank);
    AddMatrix(block, Role::kQueryUp, queries, Whole(latent.query_rank));
  } else {
    Append(inputs, queries);
  }
  AddNorm(block, Role::kInputNorm, latent.norm, At(layer) + "input_layernorm",
          spec.hidden);
  AddMatrix(block, Role::kInput, inputs, hidden);
  AddNorm(block, Role::kKeyNorm, latent.norm, at + "kv_a_layernorm",
          latent.rank);

  const Segments up = Alternating(at + "kv_b_proj", {key, value});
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

  Segments inputs = Stacked(at + "in_proj_qkv", {key, key, value});
  Append(inputs, {{at + "in_proj_z", value},
                  {at + "in_proj_a", Owned(block)},
                  {at + "in_proj_b", Owned(block)}});
  AddNorm(block, Role::kInputNorm, delta_net.norm,
          At(layer) + "input_layernorm", spec.hidden);
  AddMatrix(block, Role::kInput, inputs, hidden);

  WeightSpec& convolution = AddVector(
      block, Role::kConvolution, Stacked(at + "conv1d", {key, key, value}));
  convolution.columns = Whole(taps);
  for (Segment& segment : convolution.segments)
    segment.shape.insert(segment.shape.end(), {1, taps});

  AddVector(block, Role::kDecayLog, {{at + "A_log", Owned(block)}}, "");
  AddVector(block, Role::kDecayBias, {{at + "dt_bias", Owned(block)}}, "");
  // Unlike the block's other norm, this one has no offset.
  AddVector(block, Role::kValueNorm, {{at + "norm", Whole(value.width)}});
  AddMatrix(block, Role::kOutput, {{at + "out_proj", hidden}}, value);
  spec.blocks.push_back(std::move(block));
}

void ModelBuilder::Add(int layer, const Mlp& mlp) {
  BlockSpec block{.kind = BlockKind::kMlp,
                  .parameters = mlp,
                  .layer = layer,
                  .owned = {"MLP channels", mlp.width}};
  const std::string at = At(layer);
  AddNorm(block, Role::kInputNorm, mlp.norm, at + "post_attention_layernorm",
          spec.hidden);
  if (const char* module = mlp.output_norm)
    AddNorm(block, Role::kOutputNorm, mlp.norm, at + module, spec.hidden);
  AddMlpWeights(block, at + "mlp.", mlp, Whole(spec.hidden));
  spec.blocks.push_back(std::move(block));
}

// Each expert is a block, and is cut as an MLP is.
void ModelBuilder::Add(int layer, const Experts& experts) {
  const bool fused =
      is_stored && is_stored(At(layer) + "mlp.experts.gate_up_proj");
  const std::string at = At(layer) + (fused ? "mlp" : experts.module) + ".";
  const Dim hidden = Whole(spec.hidden);

  BlockSpec router{
      .kind = BlockKind::kRouter, .parameters = experts, .layer = layer};
  AddNorm(router, Role::kInputNorm, experts.norm,
          At(layer) + "post_attention_layernorm", spec.hidden);
  AddMatrix(router, Role::kInput, {{at + "gate", Whole(experts.count)}}, hidden)
      .stays_float = true;
  if (const char* bias = experts.router_bias)
    AddVector(router, Role::kRouterBias, {{at + bias, Whole(experts.count)}},
              "");
  spec.blocks.push_back(std::move(router));

  for (int expert = 0; expert < experts.count; ++expert) {
    BlockSpec block{.kind = BlockKind::kExpert,
                    .layer = layer,
                    .expert = expert,
                    .owned = {"expert channels", experts.width},
                    .min_atom = kMlpAtom,
                    .use = static_cast<double>(experts.router.chosen) /
                           static_cast<double>(experts.count)};
    AddExpertWeights(block, at + "experts.", fused, experts, hidden);
    spec.blocks.push_back(std::move(block));
  }

  if (experts.shared_width == 0) return;
  BlockSpec shared{.kind = BlockKind::kSharedExpert,
                   .layer = layer,
                   .owned = {"shared channels", experts.shared_width}};
  AddMlpWeights(shared, at + experts.shared + ".", Mlp{}, hidden);
  if (const char* gate = experts.shared_gate) {
    AddMatrix(shared, Role::kOutputGate, {{at + gate, Whole(1)}}, hidden)
        .stays_float = true;
  }
  spec.blocks.push_back(std::move(shared));
}

void ModelBuilder::AddHead(const Norm& norm) {
  BlockSpec block{.kind = BlockKind::kHead,
                  .layer = spec.layers - 1,
                  .owned = {"vocabulary rows", spec.vocabulary},
                  .min_atom = kVocabularyAtom};
  AddNorm(block, Role::kInputNorm, norm, prefix + "norm", spec.hidden);
  AddMatrix(block, Role::kInput, {{"lm_head", Owned(block)}},
            Whole(spec.hidden));
  spec.blocks.push_back(std::move(block));
}

}  // namespace anyshard::model
