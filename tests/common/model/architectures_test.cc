#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/model/rope.h"
#include "common/model/scratch.h"
#include "common/model/slicing.h"
#include "nlohmann/json.hpp"
#include "tests/common/model/small_model.h"
#include "tests/support/status_matchers.h"

namespace anyshard::model {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;

// All that a config decides.
std::string Summary(absl::string_view changes) {
  const ModelSpec model = SmallModel(changes).value();
  std::string out = absl::StrCat(model.architecture, " ", model.max_positions);
  for (const BlockSpec& block : model.blocks) {
    absl::StrAppendFormat(&out, "\n%d %d %a %d", block.cache.width,
                          block.cache.window, block.norm_epsilon,
                          block.tied_to.value_or(-1));
    for (const RopeSpec* rope : block.ropes()) {
      absl::StrAppendFormat(&out, " %a", rope->magnitude);
      for (const float frequency : rope->frequencies)
        absl::StrAppendFormat(&out, " %a", frequency);
    }
    for (const WeightSpec& weight : block.weights) {
      for (const Segment& segment : weight.segments)
        absl::StrAppend(&out, " ", segment.tensor, " ", segment.rows.size(),
                        Name(segment.encoding.stored));
    }
  }
  return out;
}

std::vector<int64_t> Windows(absl::string_view changes) {
  const ModelSpec model = SmallModel(changes).value();
  std::vector<int64_t> windows;
  for (const BlockSpec& block : model.blocks) {
    if (block.kind == BlockKind::kAttention)
      windows.push_back(block.cache.window);
  }
  return windows;
}

TEST(DescribeModelTest, LongRopeEndsWithItsShortRange) {
  const auto phi = [](absl::string_view type) {
    return absl::StrFormat(
        R"("model_type": "phi3", "original_max_position_embeddings": 128,
           "rope_scaling": {"type": "%s", "short_factor": [1, 2, 3, 4],
                            "long_factor": [5, 6, 7, 8]})",
        type);
  };
  EXPECT_EQ(SmallModel(phi("longrope")).value().max_positions, 128);
  EXPECT_EQ(Summary(phi("su")), Summary(phi("longrope")));
  EXPECT_THAT(SmallModel(phi("linear")), FailsWith("default and longrope"));
}

TEST(DescribeModelTest, OldAndNewSpellingsAgree) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("torch_dtype": "float16")", R"("dtype": "float16")"},
      {R"("torch_dtype": "torch.float32")", R"("dtype": "float32")"},
      {R"("rope_theta": 5e5, "rope_scaling": null)",
       R"("rope_parameters": {"rope_type": "default", "rope_theta": 500000})"},
      {R"("rope_scaling": {"type": "linear", "factor": 4})",
       R"("rope_parameters": {"rope_type": "linear", "factor": 4.0})"},
      {R"("rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4,
          "original_max_position_embeddings": 512})",
       R"("rope_parameters": {"rope_type": "yarn", "factor": 4, "rope_theta": 1e6})"},
      {R"("rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", "factor": 8,
          "low_freq_factor": 1, "high_freq_factor": 4})",
       R"("rope_parameters": {"rope_type": "llama3", "factor": 8, "rope_theta": 5e5,
          "low_freq_factor": 1, "high_freq_factor": 4})"},
      {R"("model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 2)",
       R"("model_type": "qwen2", "use_sliding_window": true, "layer_types":
          ["full_attention", "full_attention", "sliding_attention"])"},
      {R"("model_type": null, "architectures": ["Qwen3ForCausalLM"])",
       R"("model_type": "qwen3", "head_dim": 128)"},
      {R"("num_key_value_heads": null, "head_dim": null)",
       R"("num_key_value_heads": 6.0, "head_dim": 8)"}};
  for (const auto& [before, now] : cases) {
    EXPECT_EQ(Summary(before), Summary(now));
    EXPECT_NE(Summary(before), Summary("")) << before;
  }
}

TEST(DescribeModelTest, WindowsFollowTheFamily) {
  EXPECT_THAT(Windows(R"("sliding_window": 9)"), ElementsAre(0, 0, 0));
  EXPECT_THAT(Windows(R"("model_type": "mistral")"),
              ElementsAre(4096, 4096, 4096));
  EXPECT_THAT(Windows(R"("model_type": "mistral", "sliding_window": null)"),
              ElementsAre(0, 0, 0));
  const std::string qwen =
      R"("model_type": "qwen2", "sliding_window": 9, "max_window_layers": 1)";
  EXPECT_THAT(Windows(qwen), ElementsAre(0, 0, 0));
  EXPECT_THAT(Windows(qwen + R"(, "use_sliding_window": true)"),
              ElementsAre(0, 9, 9));
}

TEST(DescribeModelTest, EachRefusalNamesItsFieldAndNoOther) {
  const std::pair<const char*, const char*> cases[] = {
      {"model_type", R"("model_type": "mamba")"},
      {"model_type", R"("model_type": null)"},
      {"rope_scaling", R"("rope_scaling": {"type": "linear", "factor": 2},
          "rope_parameters": {"rope_theta": 1e6})"},
      {"architectures",
       R"("architectures": ["LlamaForSequenceClassification"])"},
      {"num_hidden_layers", R"("num_hidden_layers": 1025)"},
      {"num_hidden_layers", R"("num_hidden_layers": null,
          "layer_types": ["full_attention", "full_attention"])"},
      {"hidden_size", R"("hidden_size": null)"},
      {"hidden_size", R"("hidden_size": "48")"},
      {"vocab_size", R"("vocab_size": 1e30)"},
      {"intermediate_size", R"("intermediate_size": 37.5)"},
      {"num_attention_heads", R"("num_attention_heads": 0)"},
      {"num_key_value_heads", R"("num_key_value_heads": 4)"},
      {"head_dim", R"("head_dim": 7)"},
      {"head_dim", R"("hidden_size": 5)"},
      {"max_position_embeddings", R"("max_position_embeddings": -1)"},
      {"rms_norm_eps", R"("rms_norm_eps": -1e-6)"},
      {"tie_word_embeddings", R"("tie_word_embeddings": "yes")"},
      {"hidden_act", R"("hidden_act": "gelu")"},
      {"dual_chunk_attention_config",
       R"("dual_chunk_attention_config": {"chunk_size": 8})"},
      {"is_causal", R"("is_causal": false)"},
      {"layer_types", R"("layer_types": ["full_attention"])"},
      {"layer_types",
       R"("num_hidden_layers": 1, "layer_types": ["linear_attention"])"},
      {"sliding_window", R"("model_type": "mistral", "sliding_window": 0)"},
      {"rope_interleaved", R"("rope_interleaved": true)"},
      {"rope_theta", R"("rope_theta": 0)"},
      {"partial_rotary_factor", R"("partial_rotary_factor": 0.5)"},
      {"rope_scaling", R"("rope_scaling": "yarn")"},
      {"rope_scaling.type", R"("rope_scaling": {"type": "longrope"})"},
      {"rope_scaling.factor", R"("rope_scaling": {"type": "linear"})"},
      {"rope_scaling.factor",
       R"("rope_scaling": {"type": "yarn", "factor": 0})"},
      {"rope_parameters.mrope_section",
       R"("rope_parameters": {"mrope_section": [2, 2]})"},
      {"rope_parameters.low_freq_factor",
       R"("rope_parameters": {"rope_type": "llama3", "factor": 8, "high_freq_factor": 4})"}};
  for (const auto& [field, changes] : cases) {
    EXPECT_THAT(SmallModel(changes),
                AllOf(FailsWith(absl::StrCat("config.json: ", field, " is ")),
                      testing::Not(FailsWith("; "))));
  }
}

TEST(DescribeModelTest, RefusesExpertsLatentsAndStatesByField) {
  const std::string experts =
      R"("num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 8, )";
  const std::pair<const char*, const char*> cases[] = {
      {"architectures",
       R"("model_type": "bailing_moe", "num_key_value_heads": 2, "architectures": ["BailingMoeForCausalLM"])"},
      {"score_function",
       R"("model_type": "bailing_moe", "score_function": "softmax")"},
      {"rotary_dim", R"("model_type": "bailing_moe", "rotary_dim": 64,
                        "partial_rotary_factor": 0.25)"},
      {"rotary_dim", R"("model_type": "bailing_moe", "rotary_dim": 63)"},
      {"rotary_dim", R"("model_type": "bailing_moe", "rotary_dim": 130)"},
      {"rotary_dim", R"("model_type": "glm4", "rotary_dim": 32)"},
      {"num_experts_per_tok",
       R"("model_type": "qwen3_moe", "num_experts_per_tok": 33)"},
      {"num_experts", R"("model_type": "qwen3_moe", "num_experts": 1000000)"},
      {"mlp_only_layers",
       R"("model_type": "qwen3_moe", "mlp_only_layers": ["0"])"},
      {"n_group", R"("model_type": "glm4_moe", "n_group": 5)"},
      {"topk_group", R"("model_type": "glm4_moe", "n_group": 16)"},
      {"topk_method",
       R"("model_type": "deepseek_v3", "topk_method": "greedy")"},
      {"qk_rope_head_dim",
       R"("model_type": "deepseek_v3", "qk_rope_head_dim": 7)"},
      {"attention_bias",
       R"("model_type": "deepseek_v3", "attention_bias": true)"},
      {"q_lora_rank", R"("model_type": "deepseek_v32", "q_lora_rank": null)"},
      {"index_topk_pattern",
       R"("model_type": "deepseek_v32", "index_topk_pattern": "FSF")"},
      {"indexer_types", R"("model_type": "deepseek_v32",
                           "indexer_types": ["full", "shared", "full"])"},
      {"indexer_rope_interleave",
       R"("model_type": "deepseek_v32", "indexer_rope_interleave": true)"},
      {"rope_interleave",
       R"("model_type": "deepseek_v32", "rope_interleave": false)"},
      {"index_head_dim",
       R"("model_type": "deepseek_v32", "index_head_dim": 32)"},
      {"partial_rotary_factor",
       R"("model_type": "glm4", "partial_rotary_factor": 0.01)"},
      {"linear_num_key_heads",
       R"("model_type": "qwen3_5", "linear_num_key_heads": 5)"},
      {"attn_output_gate",
       R"("model_type": "qwen3_5", "attn_output_gate": false)"},
      {"layer_types",
       R"("model_type": "qwen3_5", "num_hidden_layers": 1, "layer_types": ["sliding_attention"])"}};
  for (const auto& [field, changes] : cases) {
    EXPECT_THAT(SmallModel(experts + changes),
                AllOf(FailsWith(absl::StrCat("config.json: ", field, " is ")),
                      testing::Not(FailsWith("; "))));
  }
}

TEST(DescribeModelTest, RefusesWhatRelativesOfAFamilyHave) {
  const std::string experts =
      R"("num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 8,
         "num_key_value_heads": 2, )";
  const std::string gemma = R"("model_type": "gemma4_text",
      "hidden_size_per_layer_input": 0, "rope_parameters": {
          "full_attention": {"rope_type": "proportional", "rope_theta": 1e6},
          "sliding_attention": {"rope_theta": 100}}, )";
  const std::string v4 =
      R"("model_type": "deepseek_v4", "num_key_value_heads": 1, "o_groups": 3, )";
  const std::string v41 =
      v4 + R"("model_type": "deepseek_v41", "compress_ratios": [0, 2, 2],
      "kv_source_layer_ids": [1], "index_source_layer_ids": [1], )";
  const std::string qwen4 = R"("model_type": "qwen4_exp", "indexer_budget": 8,
      "indexer_n_heads": 2, "indexer_head_dim": 256, )";
  const std::string step = R"("model_type": "step3p5", )";
  const std::pair<const char*, std::string> cases[] = {
      {"rope_parameters.llama_4_scaling_beta", R"("model_type": "mistral",
          "rope_parameters": {"llama_4_scaling_beta": 0.1})"},
      {"llama_4_scaling_beta", R"("llama_4_scaling_beta": 0.1)"},
      {"llama_4_scaling", R"("llama_4_scaling": {"beta": 0.1})"},
      {"rope_parameters.original_max_position_embeddings",
       R"("model_type": "ministral3", "rope_parameters": {"llama_4_scaling_beta": 0.1})"},
      {"rope_parameters", R"("model_type": "gpt_oss")"},
      {"per_layer_config", R"("per_layer_config": {"1": {"head_dim": 4}})"},
      {"hidden_size_per_layer_input",
       gemma + R"("hidden_size_per_layer_input": 256)"},
      {"partial_rotary_factor", gemma + R"("partial_rotary_factor": 0.25)"},
      {"rope_scaling",
       gemma + R"("rope_scaling": {"type": "linear", "factor": 4})"},
      {"rope_parameters",
       gemma + R"("rope_parameters": {"full_attention": {"factor": 1}})"},
      {"attn_logit_softcapping", gemma + R"("attn_logit_softcapping": 50)"},
      {"rope_parameters",
       R"("model_type": "mimo_v2_flash", "num_key_value_heads": 3,
                             "rope_parameters": {"type": "yarn", "factor": 4})"},
      {"num_kv_shared_layers", gemma + R"("num_kv_shared_layers": 1)"},
      {"hidden_activation", gemma + R"("hidden_activation": "gelu")"},
      {"use_bidirectional_attention",
       gemma + R"("use_bidirectional_attention": "all")"},
      {"sliding_window", gemma + R"("sliding_window": null)"},
      {"num_global_key_value_heads",
       gemma + R"("attention_k_eq_v": true, "num_global_key_value_heads": 4)"},
      {"per_layer_config.2.rms_norm_eps",
       gemma + R"("per_layer_config": {"2": {"rms_norm_eps": 1}})"},
      {"per_layer_config.3",
       gemma + R"("per_layer_config": {"3": {"head_dim": 4}})"},
      {"per_layer_config",
       gemma + R"("per_layer_config": {"0": {"head_dim": 4}})"},
      {"indexer_types", R"("model_type": "glm_moe_dsa",
                           "indexer_types": ["shared", "full", "full"])"},
      {"index_topk_pattern",
       R"("model_type": "glm_moe_dsa", "index_topk_pattern": "FS")"},
      {"index_kpool", R"("model_type": "glm5_next", "index_kpool": 3)"},
      {"qk_rope_head_dim",
       R"("model_type": "glm5_next", "qk_rope_head_dim": 64)"},
      {"index_kpool_always_select_tail",
       R"("model_type": "glm5_next", "index_kpool_always_select_tail": false)"},
      {"linear_attn_config.gate_lower_bound",
       R"("model_type": "glm5_next", "linear_attn_config": {"gate_lower_bound": 5})"},
      {"compress_ratios", v4 + R"("compress_ratios": [0, 4])"},
      {"compress_ratios", v4 + R"("compress_ratios": [0, 4, 7])"},
      {"o_groups", v4 + R"("o_groups": 5)"},
      {"scoring_func", v4 + R"("scoring_func": "softmax")"},
      {"kv_source_layer_ids",
       v41 + R"("kv_source_layer_ids": [], "index_source_layer_ids": [1])"},
      {"engram_layer_ids", v41 + R"("engram_layer_ids": [2, 1])"},
      {"ple_layer_ids", qwen4 + R"("ple_layer_ids": [0])"},
      {"indexer_budget", qwen4 + R"("indexer_budget": 7)"},
      {"hybrid_override_pattern",
       R"("model_type": "nemotron_h", "hybrid_override_pattern": "MX*")"},
      {"time_step_limit",
       R"("model_type": "nemotron_h", "hybrid_override_pattern": "M",
          "time_step_limit": [0, 1])"},
      {"attention_output_gate",
       R"("model_type": "minimax_m3_vl", "attention_output_gate": true)"},
      {"mla_use_nope", R"("model_type": "kimi_linear", "mla_use_nope": false)"},
      {"dsa_config", R"("model_type": "kimi_linear", "dsa_config": {})"},
      {"attn_type_list",
       R"("model_type": "minimax_m2", "attn_type_list": [1, 0, 1])"},
      {"qk_norm_type",
       R"("model_type": "minimax_m2", "qk_norm_type": "per_head")"},
      {"hybrid_layer_pattern",
       R"("model_type": "mimo_v2_flash", "num_key_value_heads": 3, "hybrid_layer_pattern": [0, 1])"},
      {"use_rope_layers", step + R"("use_rope_layers": [true, false, true])"},
      {"swiglu_limits", step + R"("swiglu_limits": [0, "7", 0])"},
      {"moe_layers_enum", step + R"("moe_layers_enum": "1-2")"},
      {"yarn_only_types", step + R"("sliding_window": 9, "layer_types":
          ["full_attention", "sliding_attention", "full_attention"],
          "rope_scaling": {"type": "linear", "factor": 2})"}};
  for (const auto& [field, changes] : cases) {
    EXPECT_THAT(SmallModel(experts + changes),
                AllOf(FailsWith(absl::StrCat("config.json: ", field, " is ")),
                      testing::Not(FailsWith("; "))));
  }
}

TEST(DescribeModelTest, AnUnknownArchitectureListsTheKnownOnes) {
  EXPECT_THAT(
      SmallModel(R"("model_type": "mamba")"),
      AllOf(FailsWith("\"mamba\""), FailsWith("llama, mistral, qwen2, qwen3")));
}

TEST(DescribeModelTest, ReportsAllObstaclesTogether) {
  EXPECT_THAT(
      SmallModel(
          R"("hidden_act": "gelu", "vocab_size": 0, "num_key_value_heads": 4,
                            "rope_scaling": {"rope_type": "longrope"})"),
      AllOf(FailsWith("hidden_act"), FailsWith("vocab_size"),
            FailsWith("num_key_value_heads"),
            FailsWith("rope_scaling.rope_type")));
}

// The counts are those of the same models built by transformers.
TEST(DescribeModelTest, CountsTheParametersOfPublishedModels) {
  const struct {
    const char* name;
    const char* type;
    int layers, hidden, heads, kv_heads, head_dim, mlp, vocabulary;
    const char* tied;
    int64_t parameters;
  } models[] = {{"Qwen3-0.6B", "qwen3", 28, 1024, 16, 8, 128, 3072, 151936,
                 "true", 596'049'920},
                {"Qwen2.5-7B", "qwen2", 28, 3584, 28, 4, 128, 18944, 152064,
                 "false", 7'615'616'512},
                {"Llama-3.1-8B", "llama", 32, 4096, 32, 8, 128, 14336, 128256,
                 "false", 8'030'261'248},
                {"SmolLM2-135M", "llama", 30, 576, 9, 3, 64, 1536, 49152,
                 "true", 134'515'008}};
  for (const auto& m : models) {
    ASSERT_OK_AND_ASSIGN(
        const ModelSpec model,
        SmallModel(absl::StrFormat(
            R"("model_type": "%s", "num_hidden_layers": %d, "hidden_size": %d,
           "num_attention_heads": %d, "num_key_value_heads": %d, "head_dim": %d,
           "intermediate_size": %d, "vocab_size": %d, "tie_word_embeddings": %s)",
            m.type, m.layers, m.hidden, m.heads, m.kv_heads, m.head_dim, m.mlp,
            m.vocabulary, m.tied)));
    EXPECT_EQ(ParameterCount(model), m.parameters) << m.name;
  }
}

TEST(DescribeModelTest, LayersShareTheirRope) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec model, SmallModel());
  ASSERT_EQ(model.blocks[1].ropes().size(), 1);
  EXPECT_EQ(model.blocks[1].ropes(), model.blocks[3].ropes());
}

TEST(RopeReaderTest, LeavesAnUnusualScalingToTheFamily) {
  const Json json = Json::parse(R"({"original_max_position_embeddings": 64,
      "rope_scaling": {"type": "own", "good": [1, 2.5], "short": [1], "zero": [1, 0]}})");
  std::vector<std::string> problems;
  const ConfigReader config(json, problems);
  const IsStored is_stored;
  ModelBuilder model{config, json, is_stored};
  const RopeReader rope(model, 8, {.theta = 100, .channels = 4});
  EXPECT_EQ(rope.type(), "own");
  EXPECT_THAT(rope.unscaled().frequencies, ElementsAre(1, 0.1F));
  EXPECT_EQ(rope.ReadTrainedPositions(), 64);
  EXPECT_THAT(rope.ReadFactors("good"), ElementsAre(1, 2.5));
  EXPECT_THAT(problems, ElementsAre());
  for (const char* key : {"short", "zero", "absent"}) {
    EXPECT_THAT(rope.ReadFactors(key), ElementsAre(1, 1));
    EXPECT_TRUE(rope.fields().WasRefused(key));
  }
}

TEST(ScratchLayoutTest, FollowsWhatTheRankOwns) {
  ASSERT_OK_AND_ASSIGN(
      const ModelSpec model,
      SmallModel(R"("model_type": "qwen3_moe", "num_experts": 3,
          "num_experts_per_tok": 2, "moe_intermediate_size": 300)"));
  // Heads 2 and 3 have 8 channels each, and belong to different KV heads.
  const ScratchLayout attention(model, 1, [](int) { return Range{2, 4}; }, {});
  EXPECT_EQ(attention.Of(Scratch::kProjected).columns, (2 + 2 + 2) * 8);
  EXPECT_EQ(attention.Of(Scratch::kMixed).columns, 2 * 8);
  const auto owned = [](int block) { return Range{0, block == 5 ? 256 : 128}; };
  const ScratchLayout mixture(model, 2, owned, {});
  EXPECT_EQ(mixture.Of(Scratch::kChosenMixed).columns, 2 * 256);
  EXPECT_EQ(ScratchLayout(model, 3, owned, {}).columns(), 0);
}

TEST(QuantizeTest, ChangesTheFormatOfMatricesOnly) {
  ASSERT_OK_AND_ASSIGN(ModelSpec model, SmallModel(R"("mlp_bias": true)"));
  Quantize(model, quant::WeightFormat::kInt4);
  for (const BlockSpec& block : model.blocks) {
    for (const WeightSpec& weight : block.weights) {
      for (const Segment& segment : weight.segments) {
        EXPECT_EQ(segment.encoding.format, weight.columns
                                               ? quant::WeightFormat::kInt4
                                               : quant::WeightFormat::kF32);
        EXPECT_EQ(segment.encoding.stored,
                  weight.columns ? DType::kBF16 : DType::kF32);
      }
    }
  }
}

}  // namespace
}  // namespace anyshard::model
