// What sets one family of decoders apart from the others.

#ifndef ANYSHARD_COMMON_MODEL_FAMILY_H_
#define ANYSHARD_COMMON_MODEL_FAMILY_H_

#include <cstdint>
#include <span>
#include <vector>

#include "common/base/config_reader.h"

namespace anyshard::model {

// Whether a family has a feature: a fixed answer, unless a config key decides.
struct When {
  bool otherwise = false;
  const char* key = nullptr;

  bool Holds(const ConfigReader& config) const {
    return key != nullptr ? config.Flag(key, otherwise) : otherwise;
  }
};

// Module names: the embedding's within the model, and the others' within a
// layer.
struct Names {
  const char* embedding = "embed_tokens";
  const char* fused_qkv = nullptr;  // [all queries | all keys | all values]
  const char* query_norm = "self_attn.q_norm";
  const char* key_norm = "self_attn.k_norm";
  const char* attention_output = "self_attn.o_proj";
  const char* fused_gate_up = nullptr;  // [all gates | all ups]
  // If given, each branch's output has a norm.
  const char* attention_output_norm = nullptr;
  const char* mlp_output_norm = nullptr;
};

// How a family's config and checkpoints spell a mixture of experts.
struct Experts {
  const char* count_key = nullptr;  // None: the family has no experts.
  const char* width_key = "moe_intermediate_size";
  const char* module = "mlp";
  const char* gate = "gate_proj";
  const char* up = "up_proj";
  const char* down = "down_proj";
  When normalize = {.otherwise = true};
  bool normalizes_one = true;  // Even if only one expert is chosen.
  // The router's bias, within the module. With one, scores are grouped
  // sigmoids.
  const char* bias = nullptr;
  // The shared expert, and the key that gives its width or else its number.
  const char* shared = nullptr;
  const char* shared_width_key = nullptr;
  const char* shared_count_key = nullptr;
  const char* shared_gate = nullptr;
  // Values of absent keys.
  int64_t dense_layers = 0;
  int64_t groups = 1;
  int64_t kept_groups = 1;
  double scale = 1;
};

// What mixes a token with those before it.
enum class Mixer {
  kAttention,
  kLatent,
  kIndexedLatent,
  kHybrid,  // DeltaNet in most layers, and gated attention in the others.
};

struct Family {
  const char* model_type;
  std::vector<const char*> architectures;
  Mixer mixer = Mixer::kAttention;
  When qkv_bias;
  When output_bias;
  When mlp_bias;
  When qk_norm;
  When sliding_window;
  When interleaved_rope;
  // Whether rotary_dim stands in for an absent partial_rotary_factor.
  bool has_rotary_dim = false;
  float norm_offset = 0;  // Norms multiply by this plus their weight.
  Names names;
  Experts experts;

  // Values of absent keys. Zero derives one from the other sizes, or means
  // none.
  int64_t head_dim = 0;
  int64_t kv_heads = 0;
  int64_t max_positions = 32768;
  int64_t window = 4096;
  int64_t max_window_layers = 0;
  double norm_epsilon = 1e-6;
  double rope_theta = 1e4;
  double rotary_share = 0;  // Of a head. Zero: always all of it.
};

std::span<const Family> Families();

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_FAMILY_H_
