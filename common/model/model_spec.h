// A model as data: a list of blocks, each with weights whose dimensions say
// which logical axis they follow. It knows nothing of ranks.

#ifndef ANYSHARD_COMMON_MODEL_MODEL_SPEC_H_
#define ANYSHARD_COMMON_MODEL_MODEL_SPEC_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "common/model/blocks.h"
#include "common/model/limits.h"
#include "common/model/streams.h"
#include "common/quant/weight_format.h"

namespace anyshard::quant {
class StoredLayout;
}

namespace anyshard::model {

// A logical axis, counted in units: heads, MLP channels or vocabulary rows.
struct Axis {
  std::string name;  // Plural, for people: "query heads".
  int64_t units = 0;
};

// What decides the part of a dimension that a rank holds.
enum class Follows {
  kNothing,     // Every rank holds all of it.
  kOwnedAxis,   // BlockSpec::owned
  kSharedAxis,  // BlockSpec::shared
};

struct Dim {
  Follows follows = Follows::kNothing;
  int64_t units = 1;
  int64_t width = 1;  // Elements in a unit.

  int64_t size() const { return units * width; }
};

// How a segment is stored, and how it is held.
struct Encoding {
  DType stored = DType::kF32;  // The type that floats are read as.
  quant::WeightFormat format =
      quant::WeightFormat::kF32;  // Vectors are always F32.
  quant::Scaling scaling;
  int index_bytes = 8;  // Of the stored integers of Form::kIndices.
  // If the checkpoint is quantized: the tensors that stand in for the floats.
  std::shared_ptr<const quant::StoredLayout> layout;

  static Encoding Floats(DType dtype) {
    return {dtype, quant::FormatOf(dtype)};
  }
};

// A run of a weight's rows that comes from one stored tensor. The last
// dimension of a tensor that has several is its columns, and all others count
// its rows.
struct Segment {
  std::string tensor;
  Dim rows;
  // If the tensor is not just [rows, columns]: its shape, the row at which the
  // first unit starts, and the rows from one run of units to the next (zero:
  // there is only one run).
  std::vector<int64_t> shape;
  int64_t first_row = 0;
  int64_t pitch = 0;
  int64_t run = 1;  // Units in such a run.
  // If the tensor holds floats, its last two dimensions are stored swapped. All
  // other fields count as if they were not.
  bool transposed = false;
  // Of a vector: its tensor may have more values, and dimensions of size one.
  bool loose = false;
  // What transformers calls the tensor in memory, if that is another name.
  std::string alias;
  Encoding encoding;
};

// What a block does with a weight.
enum class Role {
  kInputNorm,
  // The projection of the normalized input: QKV, gate and up, the router, the
  // head.
  kInput,
  kInputBias,
  kQueryNorm,
  kKeyNorm,
  kOutput,  // The projection whose inputs are cut, giving partial sums.
  // Another such, whose sums are added up within the branch.
  kInnerOutput,
  kOutputBias,
  kOutputNorm,  // Of the whole branch, before it joins the residual.
  kJointNorm,   // See Junction.
  kResidualScale,
  kEmbedding,
  kSinks,

  kUp,  // Of an expert, whose kInput is its gate, unless they are interleaved.
  kOutputGate,  // One row, whose sigmoid weighs a shared expert.
  kRouterBias,
  kRouterNorm,
  kRouterTable,
  kLatentInput,
  // The router holds these two, with a value or a row for each expert.
  kExpertScales,
  kExpertBiases,  // Of their outputs.

  kConvolution,
  kConvolutionBias,
  kSkip,
  kDecayLog,
  kDecayBias,
  kValueNorm,
  kDecayUp,
  kGateUp,

  kQueryUp,  // From the query latent: heads, then the indexer's.
  kKeyUp,
  kValueUp,
  kIndexNorm,
  kIndexNormBias,
  kPoolBias,
  kIndexPoolBias,

  // See ops::ReadStreams.
  kStreamLogits,
  kStreamScales,
  kStreamBases,
  kStreamQuery,

  // See Predictor.
  kStateNorm,
  kStateInput,
};

// What a weight becomes on the device.
enum class Form {
  kVector,  // F32. With columns, row after row.
  kMatrix,
  kMatrixPerUnit,  // The rows of each owned unit are a matrix of their own.
  kTransposedPerUnit,
  // Each group of owned units has its own rows of the tensor, whose columns are
  // those of one group. A rank has a matrix for each group that it touches.
  kMatrixPerGroup,
  kIndices,  // I32, below WeightSpec::bound.
};

// A matrix [rows, columns] or a vector. Its rows are those of its segments, one
// after another, and each segment is cut by itself.
struct WeightSpec {
  Role role;
  Form form = Form::kVector;
  std::vector<Segment> segments;
  std::optional<Dim> columns;
  float offset = 0;  // Added to the stored values of a vector.
  // Small and sensitive, like a router: quantizing while loading passes it
  // over.
  bool stays_float = false;

  int64_t bound = 0;

  bool is_matrix() const {
    return form != Form::kVector && form != Form::kIndices;
  }
  // Whether a LoRA adapter may add to it.
  bool is_adaptable() const {
    return is_matrix() && role != Role::kInnerOutput;
  }
};

enum class BlockKind {
  kEmbedding,
  kAttention,
  kLatentAttention,
  kCompressedAttention,
  // Follows an attention block: its indexer or its summaries, with their cache.
  kIndexer,
  kDeltaNet,
  kMamba,
  kMlp,
  kConnection,  // Comes before a branch, if the residual has several streams.
  kNgrams,
  kNgramTable,  // Follows the last.
  // A router is followed by its experts, in order, by their kLatentOutput if
  // they work in a latent, and then by at most one shared expert. They use its
  // norm.
  kRouter,
  kExpert,
  kLatentOutput,
  kSharedExpert,
  kHead,
  kFusion,  // Follows the embedding of a prediction layer. See Predictor.
};

// What a block keeps of the tokens that it has seen.
struct CacheSpec {
  // Values per token and shared unit. Zero: it has no cache.
  int64_t width = 0;
  // Position i reads i - window < j <= i. Zero means no limit.
  int64_t window = 0;
  // The start of the names of its scales, such as "model.layers.0.self_attn.".
  // Empty if it takes none.
  std::string module;
  // An FP8 cache holds keys and values divided by these. See cache_scales.h.
  float key_scale = 1;
  float value_scale = 1;
  // The last block that uses the same cache. A stage that lacks that block
  // keeps a copy.
  std::optional<int> shared_with;
};

// The unit of placement. Each unit of the owned axis belongs to exactly one
// rank of the block's stage. Without owned units, every rank has all of it.
struct BlockSpec {
  BlockKind kind;
  // What its family made it from. A router has those of the whole mixture.
  std::variant<std::monostate, Embedding, Head, Attention, LatentAttention,
               CompressedAttention, DeltaNet, KimiDelta, Mamba, Mlp, Experts,
               HyperConnection, GatedConnection, DepthAttention, Ngrams,
               NgramTable>
      parameters;
  // The embedding has that of the first layer, and the head that of the last.
  int layer = 0;
  int expert = 0;  // Its number, for an expert.
  Axis owned;
  // No atom is smaller than this many owned units, except the last.
  int64_t min_atom = 1;
  // The share of its weights that a token reads, on average.
  double use = 1;
  // Each of its units serves an equal run of owned units, and is copied to
  // every rank that owns one of them. No units if the block has no such axis.
  Axis shared;
  bool shared_by_all = false;  // A rank that owns nothing holds them too.
  // If not zero, each run of this many owned units has a sum in common. Ranks
  // have to exchange those sums if a plan cuts such a group.
  int64_t group = 0;
  CacheSpec cache;
  // F32 values of recurrent state per sequence, for each owned and each shared
  // unit.
  int64_t owned_state = 0;
  int64_t shared_state = 0;
  std::vector<WeightSpec> weights;
  // An earlier block whose matrix is this block's too. Within one stage both
  // get the same cut, and the matrix is held once.
  std::optional<int> tied_to;
  float norm_epsilon = 0;
  bool waits_for_next = false;  // See Junction.
  bool drafts = false;          // See ModelSpec::drafter.

  // Whether only some tokens run it.
  bool is_sparse() const { return kind == BlockKind::kExpert; }
  // Whether it runs as part of a block before it, and within its reduction.
  bool is_follower() const {
    return is_sparse() || kind == BlockKind::kSharedExpert ||
           kind == BlockKind::kIndexer || kind == BlockKind::kNgramTable;
  }
  // Whether it runs by itself, and changes the residual.
  bool is_branch() const {
    return !is_follower() && kind != BlockKind::kLatentOutput &&
           kind != BlockKind::kConnection && kind != BlockKind::kEmbedding &&
           kind != BlockKind::kHead;
  }
  const NgramTable* table() const {
    return std::get_if<NgramTable>(&parameters);
  }
  // Null if it has no such weight.
  const WeightSpec* Find(Role role) const {
    for (const WeightSpec& weight : weights) {
      if (weight.role == role) return &weight;
    }
    return nullptr;
  }
  // All that it and its followers rotate by, its own first.
  std::vector<const RopeSpec*> ropes() const {
    std::vector<const RopeSpec*> all;
    if (const auto* plain = std::get_if<Attention>(&parameters))
      all = {plain->rope.get(), plain->indexer.pool_rope.get()};
    if (const auto* latent = std::get_if<LatentAttention>(&parameters))
      all = {latent->rope.get()};
    if (const auto* other = std::get_if<CompressedAttention>(&parameters))
      all = {other->rope.get(), other->rope_back.get(),
             other->summaries.rope.get()};
    std::erase(all, nullptr);
    return all;
  }
};

struct ModelSpec {
  std::string architecture;
  int layers = 0;
  int64_t hidden = 0;
  int64_t vocabulary = 0;
  int64_t max_positions = 0;
  StreamsSpec streams;
  // If not zero, n-gram tables hash not tokens but this many classes of those
  // that read alike. The tokenizer gives the class of each token.
  int64_t token_class_count = 0;
  std::vector<int32_t> token_classes;
  // In order of execution: the embedding, each layer's blocks, the head, and
  // then those of the drafter.
  std::vector<BlockSpec> blocks;
  // Stored tensors that start or end so are known and not needed.
  std::vector<std::string> skipped_prefixes;
  std::vector<std::string> skipped_suffixes;
  // A model that guesses the next tokens, if there is one. See drafter.h.
  std::shared_ptr<const ModelSpec> drafter;

  // Without the drafter's. The head is the last of them.
  std::span<const BlockSpec> own_blocks() const {
    return std::span(blocks).first(
        blocks.size() - (drafter != nullptr ? drafter->blocks.size() : 0));
  }
  int head() const { return static_cast<int>(own_blocks().size()) - 1; }
  bool is_prediction_layer() const {
    return blocks.size() > 1 && blocks[1].kind == BlockKind::kFusion;
  }
  int64_t residual_width() const { return streams.count * hidden; }
};

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_MODEL_SPEC_H_
