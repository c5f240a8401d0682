// The operations of attention, its caches and its indexers. See ops.h.

#ifndef ANYSHARD_KERNELS_ATTENTION_OPS_H_
#define ANYSHARD_KERNELS_ATTENTION_OPS_H_

#include <cstdint>

#include "kernels/operands.h"

namespace anyshard::ops {

// Each row of `out` becomes magnitude * [cos | sin] of (position - lag) *
// frequencies. That angle is rounded to F32.
struct RopeAngles {
  View positions, frequencies;
  float magnitude = 1;
  View out;
  int32_t lag = 0;

  Signature signature() const { return {"RopeAngles", out}; }
};

// In place, turns angles.columns channels of each run of `dim`.
struct Rotate {
  View x;
  int64_t dim = 0;
  View angles;
  bool interleaved = false;  // See RopeSpec.
  int64_t first = 0;         // Of those channels.

  Signature signature() const { return {"Rotate", x}; }
};

// Rotates queries and keys, then stores keys and values. An F16 cache gets NaN
// for what is beyond its range, so that the sequence fails: clamped, the value
// would give other tokens, and as infinity a key might go unnoticed. An E4M3
// cache saturates, and keeps NaN.
struct RopeAndCache {
  // [tokens, queries | keys | values]. Queries change in place, and the rest
  // may be overwritten.
  View qkv;
  Heads heads;
  View query_norm,
      key_norm;  // Optional: RMS norms of each head, applied first.
  float epsilon = 0;
  View angles;  // This and the next are as in Rotate. There may be none.
  bool interleaved = false;
  View slots;  // I32 [tokens, 1]: page * kPageTokens + offset in the page.
  CacheView cache;
  int64_t value_dim = 0;  // Of a head's values. Its keys have heads.dim.
  bool value_norm =
      false;  // An RMS norm of each head's values, without weight.
  CacheScales scales;

  Signature signature() const { return {"RopeAndCache", qkv}; }
};

// Causal attention. It reads all keys and values, this step's too, from the
// cache.
struct Attention {
  View queries;  // [tokens, heads * dim]
  Heads heads;
  CacheView cache;
  View chunks;  // Rows of ChunkInfo.
  View pages;   // I32 [n, 1], dense: all page tables, one after another.
  // Position i sees i - window < j <= i. Zero: all of them.
  int64_t window = 0;
  View out;  // [tokens, heads * value_dim]
  int64_t value_dim = 0;
  float scale = 0;  // Of the scores. Positive.
  // Optional, [1, heads]: a score for each head that joins its softmax,
  // unscaled, and has no value.
  View sinks;
  CacheScales scales;
  // Optional, from Select, and only without a window: the positions that the
  // first KV head sees. Segments of kSegmentTokens are counted along that list.
  View selected;
  int64_t selected_step = 0;  // Columns from there to the next KV head's.

  Signature signature() const { return {"Attention", queries}; }
};

// Multi-head latent attention, in its absorbed form, and its indexer.
//
// A cache here holds one vector per token, for all heads: each of its rows is a
// page of kPageTokens vectors, in an order that is the back end's own.

// Where a token ends a pool, its key becomes the average of the pool's keys,
// each channel weighted by its softmax of gate + bias. Both are optional.
struct PoolKeys {
  View keys, gates;
  View bias;    // [place in the pool, channel]
  View chunks;  // Rows of ChunkInfo.
  View state;   // [slots, kPoolState * keys.columns]: the unfinished averages.
  int64_t pool = 1;
  // The first half of the channels joins the average of the next pool, and the
  // second half that of its own. The result is in the second.
  bool overlaps = false;

  Signature signature() const { return {"PoolKeys", keys}; }
};

// Caches each row of `x`. `slots` and overflow are as in RopeAndCache.
struct Store {
  View x, slots;
  CacheView cache;
  float cache_scale = 1;  // As in CacheScales.
  // Only the last of each pool is cached. RoomOfPool divides the width of `x`.
  int64_t pool = 1;

  Signature signature() const { return {"Store", x}; }
};

// Scores the key of each pool that a token has finished, by the sum over index
// heads of weight * max(0, query . key). Lists the best in ascending order, and
// fills up with -1. Ties go to the lower key, and NaN is below every number. An
// E4M3 cache needs no scale, which would not change the order.
struct Select {
  View queries;        // [tokens, index heads * dim]
  View weights;        // [tokens, index heads]. None: ones.
  CacheView cache;     // Of keys with `dim` channels.
  View chunks, pages;  // As in Attention.
  // Scratch, with a column for every key of the longest context. That many
  // tokens at a time can be scored as it has rows.
  View scores;
  View out;          // I32 [tokens, count]
  int64_t pool = 1;  // As in Store.
  // If above one, blocks of this many keys are ranked, each by its best score.
  // The newest block is always among the chosen.
  int64_t block = 1;
  // The list has the positions of what is chosen, up to the token's own. Those
  // of an unfinished pool follow, for which `count` has pool - 1 to spare.
  // Otherwise it has the numbers of the keys or blocks.
  bool lists_positions = true;
  // False, for one head without a weight: a score is just the dot product.
  bool rectifies = true;
  // Optional, where keys are listed: only these blocks are scored, which an
  // earlier Select has listed.
  View among;
  int64_t among_block = 1;

  int64_t dim() const {
    return RoomOfPool(pool) * cache.columns / model::kPageTokens;
  }
  Signature signature() const { return {"Select", queries}; }
};

// Each head's softmax of scale * ([query | rope query] . cached vector) weighs
// the cached latents.
struct LatentAttention {
  int64_t heads = 0;
  View queries;        // [tokens, heads * rank]
  View rope_queries;   // [tokens, heads * rope channels]
  CacheView cache;     // Of [latent | rope key].
  View chunks, pages;  // As in Attention.
  View selected;  // From Select. None: every position up to the token's own.
  float scale = 0;
  View out;               // Shaped like `queries`.
  float cache_scale = 1;  // That of the Store.
  int64_t window = 0;     // As in Attention. Not with selected positions.
  View sinks;             // Likewise.
  // Optional: further vectors, one for each pool that the token has finished.
  // `selected` then lists the numbers of these, and all of the window is seen.
  struct Summaries {
    CacheView cache;
    View pages;
    int64_t pool = 0;
  } summaries;

  Signature signature() const { return {"LatentAttention", queries}; }
};

}  // namespace anyshard::ops

#endif  // ANYSHARD_KERNELS_ATTENTION_OPS_H_
