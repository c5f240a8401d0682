// Finds the weight of a model that each tensor of an adapter belongs to.

#ifndef ANYSHARD_COMMON_ADAPTER_BINDING_H_
#define ANYSHARD_COMMON_ADAPTER_BINDING_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "common/adapter/config.h"
#include "common/checkpoint/checkpoint.h"
#include "common/model/model_spec.h"

namespace anyshard::adapter {

// A factor has r values for each row, or else for each column, of the matrix
// that it adapts. Value k for index i is this element of its tensor:
// offset + i * stride + k * rank_stride.
struct Factor {
  std::string tensor;
  int64_t offset = 0;
  int64_t stride = 0;
  int64_t rank_stride = 0;
};

// Element (i, j) of a matrix gains scale * sum over k of rows(i, k) *
// columns(j, k). The matrix is the one that PEFT saw, so it may hold other
// segments too.
struct LowRankUpdate {
  model::Role role;
  int segment = 0;          // Its index in the weight.
  model::Segment location;  // Where the segment lies in the matrix.
  Factor rows;
  Factor columns;
  int rank = 0;
  float scale = 0;
};

struct AdapterBinding {
  std::vector<std::vector<LowRankUpdate>> updates;  // For each block.
  // Tensors that repeat the embedding or the head, and that segment.
  std::map<std::string, const model::Segment*> copies;
  int rank = 0;  // The largest.
};

// Adds a line to `problems` for each kind of obstacle. If it adds none, every
// tensor is part of the result. That borrows `model`.
AdapterBinding BindAdapter(
    const model::ModelSpec& model, const AdapterConfig& config,
    const std::map<std::string, checkpoint::StoredTensor>& tensors,
    std::vector<std::string>& problems);

}  // namespace anyshard::adapter

#endif  // ANYSHARD_COMMON_ADAPTER_BINDING_H_
