// How a token mask is laid out. Token t is bit t % 32 of word t / 32.

#ifndef ANYSHARD_COMMON_NET_TOKEN_MASK_H_
#define ANYSHARD_COMMON_NET_TOKEN_MASK_H_

#include <cstdint>

#include "common/base/range.h"

namespace anyshard::net {

inline constexpr int64_t kMaskWordBits = 32;

// The words that hold these tokens.
inline Range MaskWordsOf(Range tokens) {
  return {tokens.begin / kMaskWordBits, CeilDiv(tokens.end, kMaskWordBits)};
}

}  // namespace anyshard::net

#endif  // ANYSHARD_COMMON_NET_TOKEN_MASK_H_
