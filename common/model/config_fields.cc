#include "common/model/config_fields.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace anyshard::model {

Norm ReadNorm(const ModelBuilder& model, double epsilon) {
  return {static_cast<float>(model.config.Number("rms_norm_eps", epsilon))};
}

AttentionHeads ReadHeads(const ModelBuilder& model, AttentionHeads defaults) {
  const ConfigReader& config = model.config;
  const int64_t query = config.Integer("num_attention_heads", 1, kMaxHeads);
  if (defaults.kv == 0 || config.IsNull("num_key_value_heads"))
    defaults.kv = query;
  const int64_t kv =
      config.Integer("num_key_value_heads", 1, kMaxHeads, defaults.kv);
  if (!config.WasRefused("num_attention_heads") && query % kv != 0) {
    config.Refuse("num_key_value_heads",
                  absl::StrCat("must divide num_attention_heads, ", query));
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

std::vector<std::string> ReadLayerTypes(const ModelBuilder& model,
                                        const std::string& key,
                                        const std::vector<std::string>& names) {
  const ConfigReader& config = model.config;
  std::vector<std::string> types = config.TextList(key);
  if (types.empty() || config.WasRefused("num_hidden_layers")) return {};
  const auto known = [&](const std::string& type) {
    return absl::c_linear_search(names, type);
  };
  if (std::ssize(types) == model.spec.layers && absl::c_all_of(types, known))
    return types;
  config.Refuse(
      key, absl::StrCat("must name ", absl::StrJoin(names, " or "),
                        " for each of the ", model.spec.layers, " layers"));
  return {};
}

std::vector<int64_t> ReadWindows(const ModelBuilder& model, int64_t window) {
  const std::vector<std::string> types = ReadLayerTypes(model);
  std::vector<int64_t> windows(
      model.spec.layers,
      model.config.IsNull("sliding_window")
          ? 0
          : model.config.Integer("sliding_window", 1, kMaxPositions, window));
  for (size_t layer = 0; layer < types.size(); ++layer) {
    if (types[layer] == "full_attention") windows[layer] = 0;
  }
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

std::vector<bool> ReadSparseLayers(const ModelBuilder& model,
                                   int64_t first_dense_layers) {
  const ConfigReader& config = model.config;
  const std::vector<std::string> types =
      ReadLayerTypes(model, "mlp_layer_types", {"dense", "sparse"});
  const int64_t first = config.Integer("first_k_dense_replace", 0, kMaxLayers,
                                       first_dense_layers);
  const int64_t step = config.Integer("decoder_sparse_step", 1, kMaxLayers, 1);
  const std::vector<int64_t> dense = config.IntegerList("mlp_only_layers");
  if (config.Integer("moe_layer_freq", 1, kMaxLayers, 1) != 1)
    config.Refuse("moe_layer_freq", "only 1 is implemented");
  std::vector<bool> sparse(model.spec.layers);
  for (int i = 0; i < model.spec.layers; ++i) {
    sparse[i] = types.empty() ? i >= first && (i + 1) % step == 0 &&
                                    !absl::c_linear_search(dense, i)
                              : types[i] == "sparse";
  }
  return sparse;
}

Mlp ReadMlp(const ModelBuilder& model, const Norm& norm,
            const std::vector<bool>& sparse) {
  if (!absl::c_linear_search(sparse, false)) return {};
  return {.norm = norm,
          .width = model.config.Integer("intermediate_size", 1, kMaxAxisUnits)};
}

Experts ReadExperts(const ModelBuilder& model, const Norm& norm,
                    std::string count_key, const char* width_key) {
  const ConfigReader& config = model.config;
  for (const char* spelling : {"num_local_experts", "num_experts"}) {
    if (!config.Has(count_key) && config.Has(spelling)) count_key = spelling;
  }
  const int64_t most =
      std::min(kMaxExperts, kMaxBlocks / model.spec.layers - 3);
  Experts experts{.norm = norm,
                  .count = config.Integer(count_key, 1, most),
                  .width = config.Integer(width_key, 1, kMaxHidden)};
  if (!config.WasRefused(count_key)) {
    experts.router.chosen = config.Integer(
        "num_experts_per_tok", 1, std::min(kMaxChosenExperts, experts.count));
  }
  return experts;
}

Experts ReadDeepSeekExperts(const ModelBuilder& model, const Norm& norm,
                            const RouterSpec& defaults, const char* count_key,
                            const char* shared_key) {
  const ConfigReader& config = model.config;
  Experts experts = ReadExperts(model, norm, count_key);
  experts.router_bias = "gate.e_score_correction_bias";
  if (!config.IsNull(shared_key)) {
    experts.shared_width =
        config.Integer(shared_key, 0, kMaxAxisUnits / kMaxHidden, 1) *
        config.Integer("moe_shared_expert_intermediate_size", 1, kMaxHidden,
                       experts.width);
  }

  RouterSpec& router = experts.router;
  if (router.chosen == 0) return experts;  // Their number was refused.
  router.sigmoid = true;
  router.normalize = config.Flag("norm_topk_prob", true);
  router.scale = static_cast<float>(
      config.Number("routed_scaling_factor", defaults.scale));
  for (const char* key : {"scoring_func", "score_function"}) {
    if (config.Text(key, "sigmoid") != "sigmoid")
      config.Refuse(key, "this architecture routes by sigmoid");
  }
  if (config.Text("topk_method", "noaux_tc") != "noaux_tc")
    config.Refuse("topk_method", "only noaux_tc is implemented");
  if (!config.Flag("moe_router_enable_expert_bias", true))
    config.Refuse("moe_router_enable_expert_bias",
                  "this architecture's router has a bias");

  const int64_t count = experts.count;
  router.groups = config.Integer("n_group", 1, kMaxExperts, defaults.groups);
  router.kept_groups =
      config.Integer("topk_group", 1, kMaxExperts, defaults.kept_groups);
  if (count % router.groups != 0 ||
      (router.groups > 1 && count < 2 * router.groups)) {
    config.Refuse("n_group",
                  absl::StrCat("must divide the ", count,
                               " experts into groups of two or more"));
  } else if (router.kept_groups > router.groups ||
             router.kept_groups * (count / router.groups) < router.chosen) {
    config.Refuse("topk_group",
                  "must be at most n_group, and leave num_experts_per_tok "
                  "experts to choose from");
  }
  return experts;
}

}  // namespace anyshard::model
