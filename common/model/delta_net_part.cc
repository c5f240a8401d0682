// Gated DeltaNet. Value heads share a key head as query heads share a KV head.

#include "absl/strings/str_cat.h"
#include "common/model/builder.h"

namespace anyshard::model {
namespace {

constexpr int64_t kMaxStateDim = 256;
constexpr int64_t kMaxConvolution = 8;

BlockSpec Block(const ModelBuilder& builder, int64_t key_heads,
                int64_t value_heads, int layer) {
  const DeltaNetSpec& spec = builder.model.delta_net;
  const std::string at = builder.At(layer) + "linear_attn.";
  BlockSpec block{
      .kind = BlockKind::kDeltaNet,
      .layer = layer,
      .owned = {"value heads", value_heads},
      .shared = {"key heads", key_heads},
      .owned_state = (spec.key_dim + spec.taps - 1) * spec.value_dim,
      .shared_state = (spec.taps - 1) * 2 * spec.key_dim};
  const Dim key = Shared(block, spec.key_dim);
  const Dim value = Owned(block, spec.value_dim);
  std::vector<Segment> inputs = Stacked(at + "in_proj_qkv", {key, key, value});
  inputs.insert(inputs.end(), {{at + "in_proj_z", value},
                               {at + "in_proj_a", Owned(block)},
                               {at + "in_proj_b", Owned(block)}});
  builder.AddNorm(block, Role::kInputNorm,
                  builder.At(layer) + "input_layernorm", builder.model.hidden);
  AddMatrix(block, Role::kInput, inputs, builder.hidden());

  WeightSpec& convolution = AddVector(
      block, Role::kConvolution, Stacked(at + "conv1d", {key, key, value}));
  convolution.columns = Whole(spec.taps);
  for (Segment& segment : convolution.segments)
    segment.shape.insert(segment.shape.end(), {1, spec.taps});

  block.weights.push_back(
      {.role = Role::kDecayLog, .segments = {{at + "A_log", Owned(block)}}});
  block.weights.push_back(
      {.role = Role::kDecayBias, .segments = {{at + "dt_bias", Owned(block)}}});
  // Unlike the family's other norms, this one has no offset.
  AddVector(block, Role::kValueNorm, {{at + "norm", Whole(spec.value_dim)}});
  AddMatrix(block, Role::kOutput, {{at + "out_proj", builder.hidden()}}, value);
  return block;
}

}  // namespace

Part ReadDeltaNet(ModelBuilder& builder) {
  const ConfigReader& config = builder.config;
  const int64_t key_heads =
      config.Integer("linear_num_key_heads", 1, kMaxHeads, 16);
  const int64_t value_heads =
      config.Integer("linear_num_value_heads", 1, kMaxHeads, 32);
  if (!config.WasRefused("linear_num_value_heads") &&
      value_heads % key_heads != 0) {
    config.Refuse(
        "linear_num_key_heads",
        absl::StrCat("must divide linear_num_value_heads, ", value_heads));
  }
  builder.model.delta_net = {
      .key_dim = config.Integer("linear_key_head_dim", 1, kMaxStateDim, 128),
      .value_dim =
          config.Integer("linear_value_head_dim", 1, kMaxStateDim, 128),
      .taps = config.Integer("linear_conv_kernel_dim", 1, kMaxConvolution, 4)};
  if (const std::string gate = config.Text("output_gate_type", "silu");
      gate != "silu" && gate != "swish") {
    config.Refuse("output_gate_type", "only silu is implemented");
  }
  return [&builder, key_heads, value_heads](int layer) {
    builder.model.blocks.push_back(
        Block(builder, key_heads, value_heads, layer));
  };
}

}  // namespace anyshard::model
