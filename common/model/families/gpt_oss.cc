// gpt-oss has attention sinks, a short window in every other layer, and experts
// with biases and a clamped gate.

#include "common/model/families/families.h"

namespace anyshard::model {
namespace {

void BuildGptOss(ModelBuilder& model) {
  const ConfigReader& config = model.config;
  const Norm norm = ReadNorm(model, 1e-5);
  const AttentionHeads heads = ReadHeads(model, {.kv = 8, .dim = 64});
  const bool bias = config.Flag("attention_bias", true);
  Attention attention{
      .norm = norm,
      .heads = heads,
      .rope = ReadRope(model, heads.dim, {.theta = 15e4, .required = true}),
      .qkv_bias = bias,
      .output_bias = bias,
      .sinks = "self_attn.sinks"};
  const std::vector<int64_t> windows =
      ReadWindows(model, 128, [](int layer) { return layer % 2 == 1; });

  Experts experts =
      ReadExperts(model, norm, "num_local_experts", "intermediate_size");
  const auto limit = static_cast<float>(config.Number("swiglu_limit", 7));
  experts.glu = {
      .slope = static_cast<float>(config.Number("swiglu_alpha", 1.702)),
      .gate_limit = limit,
      .up_limit = limit,
      .up_offset = 1};
  experts.stacking = Stacking::kInterleaved;
  experts.bias = true;
  experts.router_module = "router";

  model.AddEmbedding();
  for (int layer = 0; layer < model.spec.layers; ++layer) {
    attention.window = windows[layer];
    model.Add(layer, attention);
    model.Add(layer, experts);
  }
  model.AddHead(norm);
}

}  // namespace

const Family kGptOss = {.model_type = "gpt_oss",
                        .architectures = {"GptOssForCausalLM"},
                        .max_positions = 131072,
                        .build = BuildGptOss};

}  // namespace anyshard::model
