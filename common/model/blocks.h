// The kinds of block that layers are made of. A family fills in these structs,
// and the forward pass finds them again in BlockSpec::parameters. Modules are
// named as they are within a layer, and a null name means that there is none.

#ifndef ANYSHARD_COMMON_MODEL_BLOCKS_H_
#define ANYSHARD_COMMON_MODEL_BLOCKS_H_

#include <cstdint>
#include <memory>
#include <vector>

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

  int64_t channels() const { return 2 * std::ssize(frequencies); }
};

// Blocks that share one also share its angles in each step.
using Rope = std::shared_ptr<const RopeSpec>;

struct AttentionHeads {
  int64_t query = 0;
  int64_t kv = 0;
  int64_t dim = 0;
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

  const char* fused_qkv = nullptr;  // [all queries | all keys | all values]
  const char* query_norm = "self_attn.q_norm";
  const char* key_norm = "self_attn.k_norm";
  const char* output = "self_attn.o_proj";
  const char* output_norm = nullptr;
};

// Picks the positions that a token attends to.
struct Indexer {
  int64_t top_k = 0;  // Zero: there is no indexer, and it attends to all.
  int64_t heads = 0;
  int64_t dim = 0;
};

// Multi-head latent attention. A head's key has `key_dim` channels that come
// from the latent, and then the rope's, which all heads share.
struct LatentAttention {
  Norm norm;
  float inner_epsilon = 1e-6F;  // Of the latents' norms and the indexer's.
  int64_t heads = 0;
  int64_t query_rank = 0;  // Zero: queries come straight from the input.
  int64_t rank = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  Rope rope;
  float scale = 0;  // Of the scores.
  Indexer indexer;
};

// Gated DeltaNet. Value heads share a key head as query heads share a KV head.
struct DeltaNet {
  Norm norm;
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  int64_t taps = 0;  // Of the convolution.
};

// An MLP with a SiLU gate.
struct Mlp {
  Norm norm;
  int64_t width = 0;
  bool bias = false;

  const char* fused_gate_up = nullptr;  // [all gates | all ups]
  const char* output_norm = nullptr;
};

// A router and the MLPs that it chooses from.
struct Experts {
  Norm norm;
  int64_t count = 0;
  int64_t width = 0;
  int64_t shared_width = 0;  // Of an MLP that every token runs, if any.
  RouterSpec router;

  const char* module = "mlp";  // The names below are within it.
  const char* gate = "gate_proj";
  const char* up = "up_proj";
  const char* down = "down_proj";
  const char* router_bias = nullptr;
  const char* shared = "shared_experts";
  const char* shared_gate = nullptr;  // Its sigmoid weighs the shared expert.
};

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_BLOCKS_H_
