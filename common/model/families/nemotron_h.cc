// Nemotron-H and Nemotron 3. A layer is one block: Mamba-2, attention without a
// rope, or an MLP or experts without gates.

#include <algorithm>
#include <cfloat>
#include <map>

#include "common/model/families/families.h"
#include "nlohmann/json.hpp"

namespace anyshard::model {
namespace {

// A letter for each layer, as in hybrid_override_pattern. Empty if it is wrong.
std::string ReadPattern(const ConfigReader& config) {
  const std::map<std::string, char> letters = {
      {"linear_attention", 'M'}, {"mamba", 'M'}, {"full_attention", '*'},
      {"attention", '*'},        {"moe", 'E'},   {"mlp", '-'}};
  const char* key = FirstKey(
      config, {"layers_block_type", "layer_types", "hybrid_override_pattern"});
  if (config.WasRefused(key)) return "";
  std::string pattern = config.IsText(key) ? config.Text(key, "") : "";
  if (config.IsList(key)) {
    for (const std::string& type : config.TextList(key))
      pattern += letters.contains(type) ? letters.at(type) : '?';
  }
  if (!pattern.empty() && std::ssize(pattern) <= kMaxLayers &&
      pattern.find_first_not_of("M*E-") == std::string::npos)
    return pattern;
  config.Refuse(key,
                "must give each layer's type: Mamba (M), attention (*), "
                "experts (E) or an MLP (-)");
  return "";
}

int CountNemotronLayers(const ConfigReader& config) {
  return std::max(1, static_cast<int>(ReadPattern(config).size()));
}

// Writers of JSON have several ways to put infinity.
bool IsUnlimited(const Json& range) {
  if (!range.is_array() || range.size() != 2 || range[0] != 0) return false;
  const Json& most = range[1];
  return most.is_null() || (most.is_number() && most >= FLT_MAX) ||
         most == Json::object({{"__float__", "Infinity"}});
}

Mamba ReadMamba(const ModelBuilder& model, const Norm& norm) {
  const ConfigReader& config = model.config;
  RequireText(config, "mamba_hidden_act", "silu");
  for (const char* key : {"time_step_limit", "mamba_dt_limit"}) {
    if (config.Has(key) && !IsUnlimited(model.json.at(key)))
      config.Refuse(key, "only [0, Infinity] is implemented");
  }
  const char* groups_key = FirstKey(config, {"mamba_n_groups", "n_groups"});
  Mamba mamba{
      .norm = norm,
      .heads = config.Integer("mamba_num_heads", 1, kMaxHeads, 128),
      .dim = config.Integer("mamba_head_dim", 1, kMaxStateDim, 64),
      .groups = config.Integer(groups_key, 1, kMaxHeads, 8),
      .state_dim = config.Integer("ssm_state_size", 1, kMaxStateDim, 128),
      .taps = config.Integer(FirstKey(config, {"mamba_d_conv", "conv_kernel"}),
                             1, kMaxTaps, 4),
      .bias = config.Flag("use_bias", false),
      .convolution_bias = config.Flag(
          FirstKey(config, {"mamba_conv_bias", "use_conv_bias"}), true)};
  if (mamba.heads % mamba.groups != 0) {
    config.Refuse(groups_key, "must divide mamba_num_heads");
    mamba.groups = 1;
  }
  return mamba;
}

Experts ReadNemotronExperts(const ModelBuilder& model, const Norm& norm) {
  RequireFlag(model.config, "mlp_bias", false);
  Experts experts = ReadDeepSeekExperts(model, norm, {});
  experts.gated = false;
  experts.module = "mixer.";
  experts.latent =
      model.config.Integer("moe_latent_size", 1, model.spec.hidden, 0);
  experts.latent_input = "fc1_latent_proj";
  experts.latent_output = "fc2_latent_proj";
  return experts;
}

void BuildNemotronH(ModelBuilder& model) {
  const ConfigReader& config = model.config;
  const std::string pattern = ReadPattern(config);
  const auto has = [&](char letter) {
    return pattern.find(letter) != std::string::npos;
  };
  const Norm norm = {
      static_cast<float>(config.Number("layer_norm_epsilon", 1e-5))};
  RequireText(config, "mlp_hidden_act", "relu2");
  RequireFlag(config, "attention_bias", false);
  if (config.Has("sliding_window"))
    config.Refuse("sliding_window", "this architecture has no window");
  const Mamba mamba = ReadMamba(model, norm);
  const Attention attention{.norm = norm,
                            .heads = ReadHeads(model, {.kv = 8, .dim = 128})};
  const Experts experts =
      has('E') ? ReadNemotronExperts(model, norm) : Experts();
  Mlp mlp = ReadMlp(model, norm, {!has('-')});
  mlp.bias = config.Flag("mlp_bias", false);
  mlp.gated = false;
  mlp.module = "mixer.";

  model.AddEmbedding({.module = "embeddings"});
  for (int layer = 0; layer < std::ssize(pattern); ++layer) {
    if (pattern[layer] == 'M') model.Add(layer, mamba);
    if (pattern[layer] == '*') model.Add(layer, attention);
    if (pattern[layer] == 'E') model.Add(layer, experts);
    if (pattern[layer] == '-') model.Add(layer, mlp);
  }
  model.AddHead(norm);
  model.Rename({{".self_attn.", ".mixer."},
                {".input_layernorm.", ".norm."},
                {".post_attention_layernorm.", ".norm."},
                {model.prefix + "norm.", model.prefix + "norm_f."}});
  model.Skip({"mtp"});
}

}  // namespace

const Family kNemotronH = {.model_type = "nemotron_h",
                           .architectures = {"NemotronHForCausalLM"},
                           .max_positions = 4096,
                           .build = BuildNemotronH,
                           .last_norm = "norm_f",
                           .prefix = "backbone.",
                           .count_layers = CountNemotronLayers};

}  // namespace anyshard::model
