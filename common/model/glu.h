#ifndef ANYSHARD_COMMON_MODEL_GLU_H_
#define ANYSHARD_COMMON_MODEL_GLU_H_

#include <limits>

namespace anyshard::model {

// How an MLP combines a gate and an up value. By default, silu(gate) * up.
//
//   g = min(gate, gate_limit)
//   a = min(g * sigmoid(slope * g + cubic * g^3), activation_limit)
//   a * (clamp(up, -up_limit, up_limit) + up_offset)
//
// With a cap c, the factor g of `a`, or `up`, becomes c * tanh(x / c) first.
struct GluSpec {
  static constexpr float kNoLimit = std::numeric_limits<float>::infinity();

  float slope = 1;
  float cubic = 0;
  float gate_limit = kNoLimit;
  float activation_limit = kNoLimit;
  float up_limit = kNoLimit;
  float up_offset = 0;
  float gate_cap = 0;
  float up_cap = 0;
};

// GELU by its tanh approximation, since (1 + tanh x) / 2 is sigmoid(2 x).
inline constexpr GluSpec kTanhGelu = {.slope = 1.5957691216F,
                                      .cubic = 0.0713548163F};

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_GLU_H_
