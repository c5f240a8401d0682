// The text model of GLM-5.3-Flash. Its residual has several streams. Most
// layers have Kimi's delta attention, and the others latent attention without a
// rope, whose indexer scores pools of tokens.

#include "common/model/families/families.h"
#include "nlohmann/json.hpp"

namespace anyshard::model {
namespace {

// Its publisher groups these fields, and transformers saves them apart too.
KimiDelta ReadKimiDelta(const ModelBuilder& model, const Norm& norm) {
  constexpr int64_t kMaxDim = 256;
  constexpr int64_t kMaxTaps = 8;
  const ConfigReader& config = model.config;
  KimiDelta delta{
      .norm = norm,
      .heads = config.Integer("linear_num_heads", 1, kMaxHeads, 64),
      .dim = config.Integer("linear_head_dim", 1, kMaxDim, 128),
      .taps = config.Integer("linear_conv_kernel_dim", 1, kMaxTaps, 4)};
  const auto read_floor = [](const ConfigReader& holder, const Json& json,
                             const char* key, float usual) -> float {
    if (!holder.Has(key)) return holder.IsNull(key) ? 0 : usual;
    const Json& value = json.at(key);
    if (value.is_number() && value < 0 && value >= -80)
      return value.get<float>();
    holder.Refuse(key, "must be null, or a negative number from -80 on");
    return usual;
  };
  delta.decay_floor = read_floor(config, model.json, "linear_lower_bound", -5);

  constexpr char kGroup[] = "linear_attn_config";
  const std::optional<ConfigReader> group = config.Object(kGroup);
  if (!group) return delta;
  delta.heads = group->Integer("num_heads", 1, kMaxHeads, delta.heads);
  delta.dim = group->Integer("head_dim", 1, kMaxDim, delta.dim);
  delta.taps =
      group->Integer("short_conv_kernel_size", 1, kMaxTaps, delta.taps);
  delta.decay_floor = read_floor(*group, model.json.at(kGroup),
                                 "gate_lower_bound", delta.decay_floor);
  if (delta.decay_floor == 0 && group->Flag("safe_gate", true))
    delta.decay_floor = -5;
  return delta;
}

Indexer ReadPooledIndexer(const ModelBuilder& model,
                          const LatentAttention& latent) {
  const ConfigReader& config = model.config;
  Indexer indexer = ReadIndexer(model, latent, 32);
  RefuseSharedIndexers(model);
  RequireFlag(config, "index_kpool_compress", true);
  RequireFlag(config, "index_kpool_always_select_tail", true);
  indexer.pool = config.Integer("index_kpool", 2, kPageTokens, 16);
  if (kPageTokens % indexer.pool != 0 || indexer.dim % indexer.pool != 0 ||
      indexer.top_k % indexer.pool != 0) {
    config.Refuse("index_kpool",
                  "must divide 16, index_head_dim and index_topk");
  }
  return indexer;
}

void BuildGlm5Next(ModelBuilder& model) {
  const ConfigReader& config = model.config;
  const Norm norm = ReadNorm(model, 1e-5);
  RequireFlag(config, "mhc", true);
  RequireFlag(config, "mla_use_nope", true);
  model.spec.streams = {
      .count = config.Integer("hc_mult", 2, kMaxStreams, 4),
      .rounds =
          static_cast<int>(config.Integer("hc_sinkhorn_iters", 1, 1000, 20)),
      .epsilon = static_cast<float>(config.Number("hc_eps", 1e-6))};
  const bool as_held = model.Stores(0, "attn_hc.fn");

  const std::vector<std::string> types =
      ReadLayerTypes(model, "layer_types",
                     {"linear_attention", "deepseek_sparse_attention",
                      "indexed_attention", "full_attention"});
  KimiDelta delta = ReadKimiDelta(model, norm);
  if (as_held) delta.decay_module = "forget_gate.";
  delta.one_convolution = as_held;
  LatentAttention latent = ReadLatentSizes(model, {.norm = norm,
                                                   .query_rank = 1536,
                                                   .rank = 512,
                                                   .key_dim = 256,
                                                   .value_dim = 256});
  if (config.Integer("qk_rope_head_dim", 0, kMaxHeadDim, 0) != 0)
    config.Refuse("qk_rope_head_dim", "this architecture has no rope");
  latent.inner_epsilon = norm.epsilon;
  latent.indexer = ReadPooledIndexer(model, latent);

  const auto limit = static_cast<float>(config.Number("swiglu_limit", 10));
  const std::vector<bool> sparse = ReadSparseLayers(model, 3);
  Experts experts = ReadDeepSeekExperts(model, norm, {.scale = 2.5});
  Mlp mlp = ReadMlp(model, norm, sparse);
  mlp.glu = {.gate_limit = limit, .up_limit = limit};
  experts.glu = experts.shared_glu = mlp.glu;

  model.AddEmbedding();
  for (int layer = 0; layer < model.spec.layers; ++layer) {
    const bool linear =
        types.empty() ? layer % 4 != 3 : types[layer] == "linear_attention";
    linear ? model.Add(layer, delta) : model.Add(layer, latent);
    model.ConnectStreams(layer, as_held ? "attn_hc." : "hc_attn_");
    sparse[layer] ? model.Add(layer, experts) : model.Add(layer, mlp);
    model.ConnectStreams(layer, as_held ? "ffn_hc." : "hc_ffn_");
  }
  model.AddHead(norm);
  model.Skip({"visual"});
}

}  // namespace

const Family kGlm5Next = {.model_type = "glm5_next",
                          .architectures = {"Glm5NextForConditionalGeneration"},
                          .max_positions = 1048576,
                          .build = BuildGlm5Next};

}  // namespace anyshard::model
