#include "common/model/attention_fields.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "absl/algorithm/container.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/model/config_fields.h"

namespace anyshard::model {

AttentionHeads ReadHeads(const ModelBuilder& model, AttentionHeads defaults) {
  const ConfigReader& config = model.config;
  const int64_t query = config.Integer("num_attention_heads", 1, kMaxHeads);
  const char* kv_key =
      FirstKey(config, {"num_key_value_heads", "num_attention_groups"});
  if (defaults.kv == 0 || config.IsNull(kv_key)) defaults.kv = query;
  int64_t kv = config.Integer(kv_key, 1, kMaxHeads, defaults.kv);
  if (query % kv != 0) {
    if (!config.WasRefused("num_attention_heads"))
      config.Refuse(kv_key,
                    absl::StrCat("must divide num_attention_heads, ", query));
    kv = 1;
  }

  if (defaults.dim == 0) defaults.dim = model.spec.hidden / query;
  const int64_t dim = config.Integer("head_dim", 2, kMaxHeadDim, defaults.dim);
  if (dim >= 2 && dim <= kMaxHeadDim && dim % 2 == 0) return {query, kv, dim};
  if (config.Has("head_dim") || (!config.WasRefused("num_attention_heads") &&
                                 !config.WasRefused("hidden_size"))) {
    config.Refuse("head_dim",
                  absl::StrCat("a head must have an even size from 2 to ",
                               kMaxHeadDim, ", not ", dim));
  }
  return {query, kv, kMaxHeadDim};
}

AttentionHeads ReadOtherHeads(const ConfigReader& config, AttentionHeads usual,
                              HeadKeys keys, std::optional<int64_t> dim) {
  AttentionHeads heads = {
      .query = config.Integer(keys.query, 1, kMaxHeads, usual.query),
      .kv = config.Integer(keys.kv, 1, kMaxHeads, usual.kv),
      .dim = config.Integer(keys.dim, 2, kMaxHeadDim, dim.value_or(usual.dim))};
  if (heads.query % heads.kv != 0) {
    config.Refuse(config.Has(keys.kv) ? keys.kv : keys.query,
                  absl::StrCat(heads.query, " query heads cannot share ",
                               heads.kv, " KV heads equally"));
    heads.kv = 1;
  }
  if (heads.dim % 2 != 0) {
    config.Refuse(keys.dim, "must be even");
    heads.dim = kMaxHeadDim;
  }
  return heads;
}

HeadsByType ReadHeadsByType(const ModelBuilder& model,
                            const std::vector<int64_t>& windows,
                            AttentionHeads usual, HeadsByType published) {
  constexpr char kKey[] = "per_layer_config";
  if (!model.config.Has(kKey)) return published;
  const std::optional<ConfigReader> layers = model.config.Object(kKey);
  if (!layers) return {usual, usual};

  constexpr HeadKeys kKeys = {"num_attention_heads", "num_key_value_heads",
                              "head_dim"};
  std::vector<AttentionHeads> heads(windows.size(), usual);
  for (const std::string& name : layers->Keys()) {
    const std::optional<ConfigReader> own = layers->Object(name);
    if (!own) continue;
    size_t layer = 0;
    if (!absl::SimpleAtoi(name, &layer) || layer >= heads.size()) {
      layers->Refuse(name, "there is no layer of that number");
      break;
    }
    heads[layer] = ReadOtherHeads(*own, usual, kKeys);
    for (const std::string& key : own->Keys()) {
      if (key != kKeys.query && key != kKeys.kv && key != kKeys.dim)
        own->Refuse(key, "only the heads may differ from layer to layer");
    }
  }

  HeadsByType result = {usual, usual};
  const auto of_type = [&](size_t layer) -> AttentionHeads& {
    return windows[layer] > 0 ? result.sliding : result.full;
  };
  for (size_t i = 0; i < heads.size(); ++i) of_type(i) = heads[i];
  for (size_t i = 0; i < heads.size(); ++i) {
    if (of_type(i) == heads[i]) continue;
    model.config.Refuse(kKey, "layers of one type must have the same heads");
    break;
  }
  return result;
}

std::vector<int64_t> ReadWindows(
    const ModelBuilder& model, int64_t window,
    const std::function<bool(int layer)>& is_full) {
  const std::vector<std::string> types = ReadLayerTypes(model);
  std::vector<int64_t> windows(
      model.spec.layers,
      model.config.IsNull("sliding_window")
          ? 0
          : model.config.Integer("sliding_window", 1, kMaxPositions, window));
  bool lacks_window = false;
  for (int layer = 0; layer < model.spec.layers; ++layer) {
    if (types.empty() ? is_full && is_full(layer)
                      : types[layer] == "full_attention") {
      windows[layer] = 0;
    } else {
      lacks_window = windows[layer] == 0;
    }
  }
  // These families' two types of layer differ in more than the window.
  if (is_full && lacks_window)
    model.config.Refuse("sliding_window", "some layers have a window");
  return windows;
}

std::vector<int64_t> ReadQwenWindows(const ModelBuilder& model,
                                     std::optional<int64_t> max_window_layers) {
  const ConfigReader& config = model.config;
  if (!config.Flag("use_sliding_window", false)) {
    ReadLayerTypes(model);
    return std::vector<int64_t>(model.spec.layers);
  }
  std::vector<int64_t> windows = ReadWindows(model, 4096);
  if (max_window_layers && windows.back() > 0 &&
      !config.WasRefused("layer_types") &&
      config.TextList("layer_types").empty()) {
    const int64_t full =
        config.Integer("max_window_layers", 0, kMaxLayers, max_window_layers);
    std::fill_n(windows.begin(), std::min(full, std::ssize(windows)), 0);
  }
  return windows;
}

LatentAttention ReadLatentSizes(const ModelBuilder& model,
                                const LatentAttention& defaults) {
  const ConfigReader& config = model.config;
  LatentAttention latent{
      .norm = defaults.norm,
      .heads = config.Integer("num_attention_heads", 1, kMaxHeads),
      .query_rank = config.IsNull("q_lora_rank")
                        ? 0
                        : config.Integer("q_lora_rank", 1, kMaxHidden,
                                         defaults.query_rank),
      .rank = config.Integer("kv_lora_rank", 1, kMaxHeadDim, defaults.rank),
      .key_dim =
          config.Integer("qk_nope_head_dim", 1, kMaxHeadDim, defaults.key_dim),
      .value_dim =
          config.Integer("v_head_dim", 1, kMaxHeadDim, defaults.value_dim)};
  if (config.Flag("attention_bias", false))
    config.Refuse("attention_bias",
                  "latent attention is implemented without biases");
  latent.scale = static_cast<float>(1 / std::sqrt(latent.key_dim));
  return latent;
}

LatentAttention ReadLatentAttention(ModelBuilder& model,
                                    const LatentAttention& defaults,
                                    RopeOptions rope) {
  const ConfigReader& config = model.config;
  LatentAttention latent = ReadLatentSizes(model, defaults);
  const int64_t rope_dim =
      config.Integer("qk_rope_head_dim", 2, kMaxHeadDim, 64);
  if (rope_dim % 2 != 0) config.Refuse("qk_rope_head_dim", "must be even");
  rope.interleaved = config.Flag("rope_interleave", true);
  rope.unrotated = latent.key_dim;
  RopeReader reader(model, rope_dim, rope);
  latent.rope = reader.Read();
  const double gain = reader.ReadLatentGain();
  latent.scale =
      static_cast<float>(gain * gain / std::sqrt(latent.key_dim + rope_dim));
  return latent;
}

Indexer ReadIndexer(const ModelBuilder& model, const LatentAttention& latent,
                    int64_t heads) {
  const ConfigReader& config = model.config;
  const int64_t rope_dim = latent.rope_dim();
  const Indexer indexer{
      .top_k = config.Integer("index_topk", 1, kMaxTopK, 2048),
      .heads = config.Integer("index_n_heads", 1, kMaxHeads, heads),
      .dim = config.Integer("index_head_dim", std::max<int64_t>(rope_dim, 1),
                            kMaxHeadDim, 128)};
  if (indexer.dim < rope_dim)
    config.Refuse("index_head_dim", "must be at least qk_rope_head_dim");
  if (latent.query_rank == 0)
    config.Refuse("q_lora_rank", "the indexer needs a query latent");
  if (latent.rope == nullptr) return indexer;
  if (!latent.rope->interleaved)
    config.Refuse("rope_interleave", "this architecture's rope is interleaved");
  ReadLayerTypes(model, "layer_types", {"indexed_attention"});
  return indexer;
}

int64_t ReadPool(const ConfigReader& config, const char* key, int64_t usual,
                 std::initializer_list<int64_t> dims) {
  constexpr int64_t kMaxPool = 4096;
  const int64_t pool = config.Integer(key, 1, kMaxPool, usual);
  const int64_t room = std::min<int64_t>(pool, kPageTokens);
  if (kPageTokens % room == 0 && pool % room == 0 &&
      absl::c_all_of(dims, [&](int64_t dim) { return dim % room == 0; }))
    return pool;
  config.Refuse(
      key, absl::StrCat(
               "pools of ", pool,
               " tokens must divide a page of 16, or fill whole pages, and ",
               room, " must divide the size of the heads that are pooled"));
  return 1;
}

// Related models have these keys, but the same tensors.
void RefuseSharedIndexers(const ModelBuilder& model) {
  constexpr char kEveryLayer[] =
      "only an indexer in every layer is implemented";
  const ConfigReader& config = model.config;
  if (config.Integer("index_topk_freq", 1, kMaxLayers, 1) != 1)
    config.Refuse("index_topk_freq", kEveryLayer);
  if (config.Has("index_topk_pattern"))
    config.Refuse("index_topk_pattern", kEveryLayer);
  ReadLayerTypes(model, "indexer_types", {"full"});
}

}  // namespace anyshard::model
