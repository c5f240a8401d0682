// The kinds of block that layers are made of. A family fills in these structs,
// and the forward pass finds them again in BlockSpec::parameters. Modules are
// named as they are within a layer, and a null name means that there is none.

#ifndef ANYSHARD_COMMON_MODEL_BLOCKS_H_
#define ANYSHARD_COMMON_MODEL_BLOCKS_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "common/model/glu.h"
#include "common/model/ngram_table.h"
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
  int32_t lag = 0;  // Angles are those of the position so many tokens earlier.

  int64_t channels() const { return 2 * std::ssize(frequencies); }
};

// Blocks that share one also share its angles in each step.
using Rope = std::shared_ptr<const RopeSpec>;

// The rope of pools of tokens, each of which is made at its last position and
// turned as its first.
inline Rope RopeOfPools(const Rope& rope, int64_t pool) {
  if (pool <= 1) return rope;
  const auto lagging = std::make_shared<RopeSpec>(*rope);
  lagging->lag = static_cast<int32_t>(pool - 1);
  return lagging;
}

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

// Picks the positions that grouped-query attention sees. Its heads have RMS
// norms and the attention's rope, and share one key.
struct KeyIndexer {
  int64_t top_k = 0;  // Positions. Zero: there is no indexer.
  int64_t heads = 0;
  int64_t dim = 0;
  // A key is the mean of this many tokens', as in Indexer. Heads choose
  // together.
  int64_t pool = 1;
  Rope pool_rope;
  // Or else each KV head has one of the heads, which picks blocks of this many
  // positions by their best score, and always the newest.
  int64_t block = 1;

  // Within self_attn.indexer.
  const char* fused_qk = nullptr;  // [all queries | key]
  const char* query_norm = "q_norm";
  const char* key_norm = "k_norm";

  int64_t most_positions() const { return top_k + pool - 1; }
};

// Grouped-query attention.
struct Attention {
  Norm norm;
  AttentionHeads heads;
  Rope rope;           // May be null.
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
  KeyIndexer indexer;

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
  int64_t unturned_dim = 0;  // Without a rope, heads still share so many.
  bool gated = false;        // g_proj has a sigmoid gate for each value.

  int64_t rope_dim() const {
    return rope != nullptr ? rope->channels() : unturned_dim;
  }
};

// What compressed attention sees beyond its window: a summary of each finished
// pool of tokens, or those of them that an indexer picks.
struct Summaries {
  int64_t pool = 0;  // Zero: there are none.
  Rope rope;         // See RopeOfPools.
  // False: they are those of the last layer that has any.
  bool own = true;
  // The newest travel with the residual, for a later stage's copy of the cache.
  bool carried = false;
  bool overlaps = false;  // See ops::PoolKeys.
  bool biased = false;    // Likewise.
  // Its top_k counts summaries. With `dim` but no heads, it takes those that
  // are carried.
  Indexer indexer;
  // The indexer's keys are made from the summaries, and not pooled as they are.
  bool keys_from_summaries = false;
  // The indexer scores only so many blocks of summaries, or else all.
  int64_t candidates = 0;
  int64_t candidate_block = 1;
  bool picks_candidates = false;  // For itself and for later layers.
};

// Attention with one vector for each token, which is key and value of all
// heads. Its last channels are turned, and turned back in the result. Each
// group of heads is projected to `group_rank` values, and those to the
// residual.
struct CompressedAttention {
  Norm norm;
  int64_t heads = 0;
  int64_t dim = 0;
  int64_t query_rank = 0;
  bool query_norm = false;  // Of each head, without a weight.
  int64_t groups = 0;
  int64_t group_rank = 0;
  int64_t window = 0;
  Rope rope;
  Rope rope_back;
  Summaries summaries;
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
  bool sigmoid_gate = false;  // Of the output, in place of silu.
};

// Kimi's delta attention: DeltaNet with a decay for each key channel. Decays
// and output gates come through `dim` channels that all heads share.
struct KimiDelta {
  Norm norm;
  int64_t heads = 0;
  int64_t dim = 0;  // Of keys and of values.
  int64_t taps = 0;
  float decay_floor = 0;   // See ops::Decay.
  bool full_gate = false;  // The gates come straight from the input instead.

  const char* decay_module = "";  // Within self_attn, with its dot.
  bool one_convolution = false;   // For queries, keys and values.
  bool loose_decay_log = false;   // See Segment::loose.
};

// Mamba-2. The heads of a group share B and C, as if those were a key and a
// query, and their gated results have one norm.
struct Mamba {
  Norm norm;
  int64_t heads = 0;
  int64_t dim = 0;
  int64_t groups = 0;
  int64_t state_dim = 0;
  int64_t taps = 0;
  bool bias = false;  // Of both projections.
  bool convolution_bias = false;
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

// An MLP. Unless it is gated, it squares what is positive of up_proj.
struct Mlp {
  Norm norm;
  int64_t width = 0;
  bool bias = false;
  bool gated = true;
  GluSpec glu;

  const char* module = "mlp.";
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
  bool gated = true;  // As in Mlp.
  // If not zero, the routed experts work between two projections, on this many
  // channels.
  int64_t latent = 0;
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
  const char* router_norm = nullptr;   // If it has its own, of the residual.
  const char* router_bias = nullptr;   // See RouterSpec.
  const char* router_table = nullptr;  // The experts of each token id.
  const char* latent_input = nullptr;
  const char* latent_norm = nullptr;  // Of the experts' sum.
  const char* latent_output = nullptr;
  const char* expert_scales = nullptr;  // They multiply the router's weights.
  const char* shared = "shared_experts";
  const char* shared_gate = nullptr;  // Its sigmoid weighs the shared expert.
  bool shared_outside = false;        // Those two do not start with `module`.
  const char* shared_gate_up = nullptr;  // As Mlp::fused_gate_up.
};

// The three kinds of connection between streams and a branch. A `last` one has
// no branch, and makes the head's input.

// A branch reads a weighted sum of the streams, and mixes them as it adds its
// result. See ops::ReadStreams.
struct HyperConnection {
  Norm norm;
  const char* module =
      "";  // The start of its names. Null if it has no weights.
  bool last = false;
  // It reads with the weights that the connection before it found, which travel
  // with the residual. The `first` reads the first stream.
  bool lags = false;
  bool first = false;
};

// A branch reads the mean of the normalized streams, each channel behind a gate
// of low rank, and adds its result to each stream behind one more.
struct GatedConnection {
  Norm norm;
  int64_t rank = 0;
  const char* module = "";
  bool last = false;
};

// Branches add to the first stream, which is set aside in another from time to
// time and then starts again from zero. A branch reads a mix of all that are in
// use. See ops::AttendToStreams.
struct DepthAttention {
  Norm norm;
  int64_t kept = 0;    // The streams that have been set aside.
  bool keeps = false;  // One more is, after it has read them.
  const char* module = "";
  bool last = false;
};

// Looks the last few tokens up in a table, and adds what it finds to each
// stream as far as a key made from it matches that stream.
struct Ngrams {
  Norm norm;
  NgramTable table;
  // If not zero, a dilated convolution of what is added is added too.
  int64_t taps = 0;
  int64_t dilation = 1;

  const char* keys = "";  // Holds the values too, if the next is null.
  const char* values = nullptr;
  const char* stream_norm = "";  // These two have their suffix.
  const char* key_norm = "";
  bool norms_are_tables = false;  // [streams, hidden]

  // The convolution as one without gaps.
  int64_t reach() const { return taps > 0 ? (taps - 1) * dilation + 1 : 0; }
};

// A multi-token-prediction layer guesses the token after next. It normalizes
// the next token's embedding and the model's last state, and projects both to
// its residual. An ordinary layer and the model's head follow. For further
// tokens it runs again, on its own state.
struct Predictor {
  Norm norm;
  // The start of all its names. Null: that of a layer after the last.
  const char* at = nullptr;
  const char* layer = "";
  const char* embedding_norm = "enorm";
  const char* state_norm = "hnorm";
  const char* projection = "eh_proj";  // Of [embedding | state].
  const char* last_norm = "shared_head.norm";
  // With this, it has the model's streams. They are then the state, which is
  // otherwise the head's normalized input. Each stream is projected by itself,
  // and `projection` is for the embedding alone.
  const char* stream_projection = nullptr;
  bool norm_for_each_stream = false;  // Or else they share their weights.
};

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_BLOCKS_H_
