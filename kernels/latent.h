// The operations of multi-head latent attention, in its absorbed form, and of
// the indexer that makes it sparse.
//
// A cache here holds one vector per token, for all heads: each of its rows is a
// page of kPageTokens vectors, in an order that is the back end's own.

#ifndef ANYSHARD_KERNELS_LATENT_H_
#define ANYSHARD_KERNELS_LATENT_H_

#include "kernels/operands.h"

namespace anyshard {

struct SelectArgs {
  View queries;     // [tokens, index heads * dim]
  View weights;     // [tokens, index heads]
  CacheView cache;  // Of keys with `dim` channels.
  View chunks;      // As in AttentionArgs.
  View pages;
  // Scratch, with a column for every position of the longest context. That many
  // tokens at a time can be scored as it has rows.
  View scores;
  View out;  // I32 [tokens, count]
};

struct LatentAttentionArgs {
  int64_t heads = 0;
  View queries;       // [tokens, heads * rank]
  View rope_queries;  // [tokens, heads * rope channels]
  CacheView cache;    // Of [latent | rope key].
  View chunks;        // As in AttentionArgs.
  View pages;
  View selected;  // From Select. None: every position up to the token's own.
  float scale = 0;
  View out;  // Shaped like `queries`.
};

// Part of a Backend: on its queue, and under its contract.
class LatentOps {
 public:
  virtual ~LatentOps() = default;

  // Removes the mean, divides by sqrt(variance + epsilon), weighs, and adds the
  // bias.
  virtual void LayerNorm(View x, View weight, View bias, float epsilon,
                         View out) = 0;

  // In place, turns the first angles.columns channels of each run of `dim`.
  virtual void Rotate(View x, int64_t dim, View angles, bool interleaved) = 0;

  // Caches each row of `x`. `slots` and overflow are as in RopeAndCache.
  virtual void Store(View x, View slots, CacheView cache) = 0;

  // Scores each position up to a token's own by the sum over index heads of
  // weight * max(0, query . key). Lists the best in ascending order of
  // position, and fills up with -1. Ties go to the lower position, and NaN is
  // below every number.
  virtual void Select(const SelectArgs& args) = 0;

  // Each head's softmax of scale * ([query | rope query] . cached vector)
  // weighs the cached latents. Segments of kSegmentTokens are counted along the
  // token's list of positions.
  virtual void Attend(const LatentAttentionArgs& args) = 0;
};

}  // namespace anyshard

#endif  // ANYSHARD_KERNELS_LATENT_H_
