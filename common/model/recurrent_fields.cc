#include "common/model/recurrent_fields.h"

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"

namespace anyshard::model {

DeltaNet ReadDeltaNet(const ConfigReader& config, const Norm& norm) {
  const DeltaNet delta_net{
      .norm = norm,
      .key_heads = config.Integer("linear_num_key_heads", 1, kMaxHeads, 16),
      .value_heads = config.Integer("linear_num_value_heads", 1, kMaxHeads, 32),
      .key_dim = config.Integer("linear_key_head_dim", 1, kMaxStateDim, 128),
      .value_dim =
          config.Integer("linear_value_head_dim", 1, kMaxStateDim, 128),
      .taps = config.Integer("linear_conv_kernel_dim", 1, kMaxTaps, 4)};
  if (!config.WasRefused("linear_num_value_heads") &&
      delta_net.value_heads % delta_net.key_heads != 0) {
    config.Refuse("linear_num_key_heads",
                  absl::StrCat("must divide linear_num_value_heads, ",
                               delta_net.value_heads));
  }
  return delta_net;
}

KimiDelta ReadKimiDelta(const ModelBuilder& model, const KimiDelta& defaults) {
  const ConfigReader& config = model.config;
  KimiDelta delta{
      .norm = defaults.norm,
      .heads = config.Integer("linear_num_heads", 1, kMaxHeads, defaults.heads),
      .dim = config.Integer("linear_head_dim", 1, kMaxStateDim, 128),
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
  delta.decay_floor = read_floor(config, model.json, "linear_lower_bound",
                                 defaults.decay_floor);

  constexpr char kGroup[] = "linear_attn_config";
  const std::optional<ConfigReader> group = config.Object(kGroup);
  if (!group) return delta;
  delta.heads = group->Integer("num_heads", 1, kMaxHeads, delta.heads);
  delta.dim = group->Integer("head_dim", 1, kMaxStateDim, delta.dim);
  delta.taps =
      group->Integer("short_conv_kernel_size", 1, kMaxTaps, delta.taps);
  delta.decay_floor = read_floor(*group, model.json.at(kGroup),
                                 "gate_lower_bound", delta.decay_floor);
  if (delta.decay_floor == 0 && group->Flag("safe_gate", true))
    delta.decay_floor = defaults.decay_floor;
  delta.full_gate = group->Flag("use_full_rank_gate", false);
  return delta;
}

}  // namespace anyshard::model
