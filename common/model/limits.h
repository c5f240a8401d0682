// The sizes that kernels may count on, whatever the model.

#ifndef ANYSHARD_COMMON_MODEL_LIMITS_H_
#define ANYSHARD_COMMON_MODEL_LIMITS_H_

#include <cstdint>

namespace anyshard::model {

// Limits on a config, far above any published model. They keep every product of
// sizes within 64 bits.
inline constexpr int64_t kMaxLayers = 1024;
inline constexpr int64_t kMaxHidden = 1 << 17;
inline constexpr int64_t kMaxHeads = 4096;
inline constexpr int64_t kMaxHeadDim = 1024;
inline constexpr int64_t kMaxStateDim = 256;  // Of a head with recurrent state.
inline constexpr int64_t kMaxTaps = 16;       // Of a convolution.
inline constexpr int64_t kMaxTopK = 1 << 16;  // Of an indexer.
inline constexpr int64_t kMaxAxisUnits = 1 << 22;
inline constexpr int64_t kMaxPositions = 1 << 30;
inline constexpr int64_t kMaxNgramTables = 16;
inline constexpr int64_t kMaxNgram = 8;            // Tokens in the longest.
inline constexpr int64_t kMaxNgramHeads = 32;      // For each length.
inline constexpr int64_t kMaxNgramRows = 1 << 28;  // For each head.
inline constexpr int64_t kMaxBlocks = 1 << 17;     // Each expert is one.

// Tokens in a page of the KV cache.
inline constexpr int kPageTokens = 16;

// The values of state for each channel of keys that are being pooled.
inline constexpr int64_t kPoolState = 3;

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_LIMITS_H_
