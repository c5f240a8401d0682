// The kinds of block that layers are made of. A family fills in these structs,
// and the forward pass finds them again in BlockSpec::parameters. Modules are
// named as they are within a layer, and a null name means that there is none.

#ifndef ANYSHARD_COMMON_MODEL_BLOCKS_H_
#define ANYSHARD_COMMON_MODEL_BLOCKS_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "common/model/glu.h"
#include "common/model/router.h"

namespace anyshard::model {

// How a block's RMS norms work.
struct Norm {
  float epsilon = 0;
  float offset = 0;  // They multiply by this plus their weight.
};

struct RopeSpec {
  // Radians per position for each pair of a head's first channels.
  std::vector<float> frequencies;
  float magnitude = 1;  // Multiplies cosine and sine.
  // Pair i is channels (2i, 2i + 1) rather than (i, i + frequencies.size()).
  bool interleaved = false;
  // Queries are multiplied by 1 + growth * ln(1 + floor(position / period)).
  float growth = 0;
  int32_t period = 1;

  int64_t channels() const { return 2 * std::ssize(frequencies); }
};

// Blocks that share one also share its angles in each step.
using Rope = std::shared_ptr<const RopeSpec>;

struct AttentionHeads {
  int64_t query = 0;
  int64_t kv = 0;
  int64_t dim = 0;

  friend bool operator==(AttentionHeads, AttentionHeads) = default;
};

struct Embedding {
  const char* module = "embed_tokens";
  float scale = 1;
};

struct Head {
  float cap = 0;  // If not zero, a logit x becomes cap * tanh(x / cap).
};

// Grouped-query attention.
struct Attention {
  Norm norm;
  AttentionHeads heads;
  Rope rope;
  int64_t window = 0;  // See CacheSpec.
  bool qkv_bias = false;
  bool output_bias = false;
  bool qk_norm = false;  // Of each head, before it is rotated.
  bool gated = false;    // q_proj has a sigmoid gate after each head's query.
  bool norms_span_heads = false;  // qk_norm is one norm over all heads.
  int64_t value_dim = 0;          // Zero: heads.dim.
  float scale = 0;                // Of the scores. Zero: heads.dim^-0.5.
  float value_scale = 1;
  bool value_norm = false;  // Of each head, without a weight.
  // There is no v_proj: values are the keys before their norm and rope.
  bool values_from_keys = false;

  const char* fused_qkv = nullptr;  // [all queries | all keys | all values]
  const char* query_norm = "self_attn.q_norm";
  const char* key_norm = "self_attn.k_norm";
  const char* output = "self_attn.o_proj";
  const char* output_norm = nullptr;
  const char* sinks = nullptr;  // A score for each head, which has no value.
  const char* head_gate = nullptr;  // A sigmoid gate for each head.
};

// Picks the positions that a token attends to.
struct Indexer {
  int64_t top_k = 0;  // Zero: there is no indexer, and it attends to all.
  int64_t heads = 0;  // Zero: it takes the positions that are carried.
  int64_t dim = 0;
  bool interleaved = false;  // See RopeSpec.
  // The positions travel with the residual, for later layers.
  bool carried = false;
  // It has one key for each run of this many tokens, and picks whole runs. The
  // unfinished one is always attended to.
  int64_t pool = 1;

  int64_t most_positions() const { return top_k + pool - 1; }
};

// Multi-head latent attention. A head's key has `key_dim` channels that come
// from the latent, and then the rope's, which all heads share.
struct LatentAttention {
  Norm norm;
  float inner_epsilon = 1e-6F;  // Of the latents' norms.
  int64_t heads = 0;
  int64_t query_rank = 0;  // Zero: queries come straight from the input.
  int64_t rank = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  Rope rope;        // May be null.
  float scale = 0;  // Of the scores.
  Indexer indexer;

  int64_t rope_dim() const { return rope != nullptr ? rope->channels() : 0; }
};

// Gated DeltaNet. Value heads share a key head as query heads share a KV head.
struct DeltaNet {
  Norm norm;
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  int64_t taps = 0;  // Of the convolution.
  // Its inputs lie in in_proj_qkvz and in_proj_ba, key head by key head.
  bool fused = false;
};

// Kimi's delta attention: DeltaNet with a decay for each key channel. Decays
// and output gates come through `dim` channels that all heads share.
struct KimiDelta {
  Norm norm;
  int64_t heads = 0;
  int64_t dim = 0;  // Of keys and of values.
  int64_t taps = 0;
  float decay_floor = 0;  // See ops::Decay.

  const char* decay_module = "";  // Within self_attn, with its dot.
  bool one_convolution = false;   // For queries, keys and values.
};

// How an MLP or a mixture meets the residual.
struct Junction {
  const char* input_norm = "post_attention_layernorm";
  const char* output_norm = nullptr;
  // The next block reads the same residual, and adds the sum of both results
  // after its joint norm. Both need an output norm.
  bool waits_for_next = false;
  const char* joint_norm = nullptr;
  const char* residual_scale = nullptr;  // Multiplies the whole new residual.
};

// A gated MLP.
struct Mlp {
  Norm norm;
  int64_t width = 0;
  bool bias = false;
  GluSpec glu;

  const char* fused_gate_up = nullptr;  // [all gates | all ups]
  Junction junction;
};

// How a publisher stores the experts of a layer.
enum class Stacking {
  kNone,          // experts.0.gate_proj and so on.
  kByProjection,  // gate_proj, up_proj and down_proj each hold all experts.
  kFused,         // experts.gate_up_proj and experts.down_proj do.
  // Likewise, but gate and up rows alternate, and floats are transposed.
  kInterleaved,
};

// A router and the MLPs that it chooses from.
struct Experts {
  Norm norm;
  int64_t count = 0;
  int64_t width = 0;
  int64_t shared_width = 0;  // Of an MLP that every token runs, if any.
  RouterSpec router;
  float logit_scale = 1;
  GluSpec glu;
  GluSpec shared_glu;
  Stacking stacking = Stacking::kNone;
  bool bias = false;  // Of the logits and the experts. Only if kInterleaved.
  Junction junction;

  const char* module = "mlp.";  // The names below start with it.
  const char* gate = "gate_proj";
  const char* up = "up_proj";
  const char* down = "down_proj";
  const char* router_module = "gate";
  const char* router_norm = nullptr;    // If it has its own, of the residual.
  const char* router_bias = nullptr;    // See RouterSpec.
  const char* expert_scales = nullptr;  // They multiply the router's weights.
  const char* shared = "shared_experts";
  const char* shared_gate = nullptr;  // Its sigmoid weighs the shared expert.
  bool shared_outside = false;        // Those two do not start with `module`.
};

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_BLOCKS_H_
