// PEFT LoRA adapters, as far as the coordinator and the planner know them.

#ifndef ANYSHARD_COMMON_ADAPTER_ADAPTER_H_
#define ANYSHARD_COMMON_ADAPTER_ADAPTER_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "anyshard/v1/cluster.pb.h"
#include "common/checkpoint/tensor_source.h"
#include "common/model/model_spec.h"

namespace anyshard::adapter {

// Limits on Capacity.adapters and Capacity.adapter_rank.
inline constexpr int kMaxAdapters = 256;
inline constexpr int kMaxAdapterRank = 1024;

// In a step, the r values of each product start at a multiple of this.
inline constexpr int kAdapterRankAlignment = 8;

struct AdapterSummary {
  v1::AdapterSource source;
  int rank = 0;  // The largest r of any target.
  // 32 hexadecimal digits, from every value of the factors and every scale. It
  // does not depend on the folder's name.
  std::string digest;
};

using WeightsOpener = absl::FunctionRef<
    absl::StatusOr<std::unique_ptr<checkpoint::TensorSource>>()>;

// Checks that the adapter in `folder` can be applied to `model`. Otherwise the
// error names every obstacle; it is NotFound if there is no adapter at all.
// Reads the adapter whole, so it may take seconds. Thread-safe.
//
// PEFT saves a copy of an embedding or head that it adapts. Such a copy must
// agree with the model's weights, which are opened only then. Null weights
// agree with anything.
absl::StatusOr<AdapterSummary> InspectAdapter(const std::string& folder,
                                              const model::ModelSpec& model,
                                              WeightsOpener open_weights);

// Memory for one adapter with this r on every linear of `block`, at the owner
// of `owned`, which may be empty. `float32` is that of v1::Numerics.
int64_t AdapterBytes(const model::BlockSpec& block, Range owned, int64_t rank,
                     bool float32);

// What any rank needs besides, to run steps with adapters. Zero if `capacity`
// has no room for any.
int64_t AdapterStepBytes(const model::ModelSpec& model,
                         const v1::Capacity& capacity);

}  // namespace anyshard::adapter

#endif  // ANYSHARD_COMMON_ADAPTER_ADAPTER_H_
