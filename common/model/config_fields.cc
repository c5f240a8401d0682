#include "common/model/config_fields.h"

#include <algorithm>
#include <cfloat>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "nlohmann/json.hpp"

namespace anyshard::model {
namespace {

// Whether `list` has an item for each layer. Some go on to the layers that
// predict further tokens, which are dropped.
template <typename T>
bool CutToLayers(const ModelBuilder& model, std::vector<T>& list) {
  const int64_t more = std::ssize(list) - model.spec.layers;
  if (more != 0 && more != model.config.Integer("num_nextn_predict_layers", 0,
                                                kMaxLayers, 0))
    return false;
  list.resize(model.spec.layers);
  return true;
}

}  // namespace

const char* FirstKey(const ConfigReader& config,
                     std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    if (config.Has(key)) return key;
  }
  return *keys.begin();
}

void RequireFlag(const ConfigReader& config, const char* key, bool value) {
  if (config.Flag(key, value) != value)
    config.Refuse(
        key, value ? "only true is implemented" : "only false is implemented");
}

void RequireText(const ConfigReader& config, const char* key,
                 const char* value) {
  if (config.Text(key, value) != value)
    config.Refuse(key, absl::StrCat("only ", value, " is implemented"));
}

Norm ReadNorm(const ModelBuilder& model, double epsilon) {
  return {static_cast<float>(model.config.Number("rms_norm_eps", epsilon))};
}

StreamsSpec ReadHyperStreams(const ConfigReader& config) {
  return {.count = config.Integer("hc_mult", 2, kMaxStreams, 4),
          .rounds = static_cast<int>(
              config.Integer("hc_sinkhorn_iters", 1, 1000, 20)),
          .epsilon = static_cast<float>(config.Number("hc_eps", 1e-6))};
}

std::vector<std::string> ReadLayerTypes(const ModelBuilder& model,
                                        const std::string& key,
                                        const std::vector<std::string>& names) {
  const ConfigReader& config = model.config;
  std::vector<std::string> types = config.TextList(key);
  if (types.empty() || config.WasRefused("num_hidden_layers")) return {};
  // transformers had a name for each family's before it had this one.
  for (std::string& type : types) {
    if (type == "deepseek_sparse_attention" ||
        type == "qwen_sparse_attention" || type == "minimax_m3_sparse")
      type = "indexed_attention";
  }
  const auto known = [&](const std::string& type) {
    return absl::c_linear_search(names, type);
  };
  if (CutToLayers(model, types) && absl::c_all_of(types, known)) return types;
  config.Refuse(
      key, absl::StrCat("must name ", absl::StrJoin(names, " or "),
                        " for each of the ", model.spec.layers, " layers"));
  return {};
}

static std::vector<double> ReadNumbersOf(const ModelBuilder& model,
                                         const ConfigReader& config,
                                         const Json& json,
                                         const std::string& key) {
  if (!config.Has(key) || model.config.WasRefused("num_hidden_layers"))
    return {};
  if (!config.IsList(key))
    return std::vector<double>(model.spec.layers, config.Number(key));
  std::vector<double> numbers;
  for (const Json& item : json.at(key)) {
    numbers.push_back(item.is_number()    ? item.get<double>()
                      : item.is_boolean() ? item.get<bool>()
                      : item.is_null()    ? 0
                                          : -1);
  }
  const auto is_plain = [](double x) { return x >= 0 && x <= FLT_MAX; };
  if (numbers.empty() ||
      (CutToLayers(model, numbers) && absl::c_all_of(numbers, is_plain)))
    return numbers;
  config.Refuse(key, absl::StrCat("must have a number for each of the ",
                                  model.spec.layers, " layers"));
  return {};
}

std::vector<double> ReadLayerNumbers(const ModelBuilder& model,
                                     const std::string& key) {
  return ReadNumbersOf(model, model.config, model.json, key);
}

std::vector<double> ReadRopeNumbers(const ModelBuilder& model,
                                    const std::string& key) {
  constexpr char kParent[] = "rope_parameters";
  const std::optional<ConfigReader> parent = model.config.Object(kParent);
  return parent && !model.config.Has(key)
             ? ReadNumbersOf(model, *parent, model.json.at(kParent), key)
             : ReadLayerNumbers(model, key);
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
  std::vector<double> flags;
  if (config.IsList("moe_layer_freq")) {
    flags = ReadLayerNumbers(model, "moe_layer_freq");
  } else if (config.Integer("moe_layer_freq", 1, kMaxLayers, 1) != 1) {
    config.Refuse("moe_layer_freq", "only 1 or a list is implemented");
  }
  std::vector<bool> sparse(model.spec.layers);
  for (int i = 0; i < model.spec.layers; ++i) {
    if (!types.empty()) {
      sparse[i] = types[i] == "sparse";
    } else if (!flags.empty()) {
      sparse[i] = flags[i] != 0;
    } else {
      sparse[i] =
          i >= first && (i + 1) % step == 0 && !absl::c_linear_search(dense, i);
    }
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
                    const char* count_key, const char* width_key) {
  const ConfigReader& config = model.config;
  count_key = FirstKey(config, {count_key, "num_local_experts", "num_experts",
                                "n_routed_experts"});
  const int64_t most =
      std::min(kMaxExperts, kMaxBlocks / model.spec.layers - 3);
  Experts experts{.norm = norm,
                  .count = config.Integer(count_key, 1, most),
                  .width = config.Integer(width_key, 1, kMaxHidden)};
  if (!config.WasRefused(count_key)) {
    experts.router.chosen =
        config.Integer(FirstKey(config, {"num_experts_per_tok", "top_k_experts",
                                         "moe_top_k", "num_experts_per_token"}),
                       1, std::min(kMaxChosenExperts, experts.count));
  }
  return experts;
}

Experts ReadMixtralExperts(const ModelBuilder& model, const Norm& norm) {
  Experts experts =
      ReadExperts(model, norm, "num_local_experts", "intermediate_size");
  experts.module = "block_sparse_moe.";
  experts.gate = "w1";
  experts.up = "w3";
  experts.down = "w2";
  return experts;
}

Experts ReadGroupedExperts(const ModelBuilder& model, const Norm& norm,
                           const RouterSpec& defaults, int64_t shared) {
  const ConfigReader& config = model.config;
  Experts experts = ReadExperts(model, norm, "n_routed_experts");
  const char* shared_key =
      config.Has("num_shared_experts") || config.IsNull("num_shared_experts")
          ? "num_shared_experts"
          : "n_shared_experts";
  if (!config.IsNull(shared_key)) {
    experts.shared_width =
        config.Integer(shared_key, 0, kMaxAxisUnits / kMaxHidden, shared) *
        config.Integer("moe_shared_expert_intermediate_size", 1, kMaxHidden,
                       experts.width);
  }

  RouterSpec& router = experts.router;
  if (router.chosen == 0) return experts;  // Their number was refused.
  router.normalize = config.Flag(
      FirstKey(config, {"norm_topk_prob", "moe_renormalize"}), true);
  router.scale = static_cast<float>(
      config.Number("routed_scaling_factor", defaults.scale));

  const int64_t count = experts.count;
  const char* groups_key = FirstKey(config, {"n_group", "num_expert_group"});
  router.groups = config.Integer(groups_key, 1, kMaxExperts, defaults.groups);
  router.kept_groups =
      config.Integer("topk_group", 1, kMaxExperts, defaults.kept_groups);
  if (count % router.groups != 0 ||
      (router.groups > 1 && count < 2 * router.groups)) {
    config.Refuse(groups_key,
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

Experts ReadDeepSeekExperts(const ModelBuilder& model, const Norm& norm,
                            const RouterSpec& defaults, int64_t shared) {
  const ConfigReader& config = model.config;
  Experts experts = ReadGroupedExperts(model, norm, defaults, shared);
  experts.router.scoring = Scoring::kSigmoid;
  experts.router_bias = "gate.e_score_correction_bias";
  for (const char* key :
       {"scoring_func", "score_function", "moe_router_activation_func"}) {
    if (config.Text(key, "sigmoid") != "sigmoid")
      config.Refuse(key, "this architecture routes by sigmoid");
  }
  if (config.Text("topk_method", "noaux_tc") != "noaux_tc")
    config.Refuse("topk_method", "only noaux_tc is implemented");
  if (!config.Flag("moe_router_enable_expert_bias", true))
    config.Refuse("moe_router_enable_expert_bias",
                  "this architecture's router has a bias");
  return experts;
}

}  // namespace anyshard::model
