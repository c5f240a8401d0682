// A model as data: a list of blocks, each with weights whose dimensions say
// which logical axis they follow. It knows nothing of ranks.

#ifndef ANYSHARD_COMMON_MODEL_MODEL_SPEC_H_
#define ANYSHARD_COMMON_MODEL_MODEL_SPEC_H_

#include <cstdint>
#include <memory>
#include <optional>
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
  // The router holds these two, with a value or a row for each expert.
  kExpertScales,
  kExpertBiases,  // Of their outputs.

  kConvolution,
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

  // See ops::ReadStreams.
  kStreamLogits,
  kStreamScales,
  kStreamBases,
};

// What a weight becomes on the device.
enum class Form {
  kVector,  // F32. With columns, row after row.
  kMatrix,
  kMatrixPerUnit,  // The rows of each owned unit are a matrix of their own.
  kTransposedPerUnit,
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

  bool is_matrix() const { return form != Form::kVector; }
};

enum class BlockKind {
  kEmbedding,
  kAttention,
  kLatentAttention,
  kDeltaNet,
  kMlp,
  // A router is followed by its experts, in order, and then by at most one
  // shared expert. They use its norm, and all their sums go into one reduction.
  kRouter,
  kExpert,
  kSharedExpert,
  kHead,
};

// What a block keeps of the tokens that it has seen.
struct CacheSpec {
  // Values per token and shared unit. Zero: it has no cache.
  int64_t width = 0;
  // Position i reads i - window < j <= i. Zero means no limit.
  int64_t window = 0;
  // The start of the names of its scales, such as "model.layers.0.self_attn.".
  std::string module;
  // An FP8 cache holds keys and values divided by these. See cache_scales.h.
  float key_scale = 1;
  float value_scale = 1;
};

// The unit of placement. Each unit of the owned axis belongs to exactly one
// rank of the block's stage. Without owned units, every rank has all of it.
struct BlockSpec {
  BlockKind kind;
  // What its family made it from. A router has those of the whole mixture.
  std::variant<std::monostate, Embedding, Head, Attention, LatentAttention,
               DeltaNet, KimiDelta, Mlp, Experts>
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

  // Whether only some tokens run it.
  bool is_sparse() const { return kind == BlockKind::kExpert; }
  // Whether it runs as part of the router before it.
  bool follows_router() const {
    return is_sparse() || kind == BlockKind::kSharedExpert;
  }
  // Null if it has no such weight.
  const WeightSpec* Find(Role role) const {
    for (const WeightSpec& weight : weights) {
      if (weight.role == role) return &weight;
    }
    return nullptr;
  }
  // Null if it rotates nothing.
  const RopeSpec* rope() const {
    if (const auto* attention = std::get_if<Attention>(&parameters))
      return attention->rope.get();
    const auto* latent = std::get_if<LatentAttention>(&parameters);
    return latent != nullptr ? latent->rope.get() : nullptr;
  }
};

struct ModelSpec {
  std::string architecture;
  int layers = 0;
  int64_t hidden = 0;
  int64_t vocabulary = 0;
  int64_t max_positions = 0;
  StreamsSpec streams;
  // In order of execution: the embedding, each layer's blocks, the head.
  std::vector<BlockSpec> blocks;
  // Stored tensors that start or end so are known and not needed.
  std::vector<std::string> skipped_prefixes;
  std::vector<std::string> skipped_suffixes;

  int64_t residual_width() const { return streams.count * hidden; }
};

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_MODEL_SPEC_H_
