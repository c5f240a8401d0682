// Coordinator and workers bind an AdapterSource by the same code.

#ifndef ANYSHARD_COMMON_ADAPTER_OPENED_ADAPTER_H_
#define ANYSHARD_COMMON_ADAPTER_OPENED_ADAPTER_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "anyshard/v1/cluster.pb.h"
#include "common/adapter/binding.h"
#include "common/checkpoint/checkpoint.h"

namespace anyshard::adapter {

inline constexpr char kAdapterWeightsFile[] = "adapter_model.safetensors";

struct OpenedAdapter {
  std::unique_ptr<checkpoint::Checkpoint> weights;
  AdapterBinding binding;

  // All of one of its matrices.
  absl::StatusOr<std::vector<float>> Read(const std::string& tensor) const;
};

// What an adapter does to a model, from every value of its factors and every
// scale.
struct AdapterContent {
  uint64_t hash_high = 0;
  uint64_t hash_low = 0;
  std::string not_finite;  // A tensor with NaN or infinity, if there is one.
};

// Opens the weights in source.folder(), and lists their file in `source`.
absl::StatusOr<std::unique_ptr<checkpoint::Checkpoint>> OpenAndListWeights(
    v1::AdapterSource& source);

// Takes weights that the caller has tried to open, and reads none. Fails,
// naming every obstacle, if the adapter does not suit `model`, which the result
// borrows.
absl::StatusOr<OpenedAdapter> OpenAdapter(
    const v1::AdapterSource& source, const model::ModelSpec& model,
    absl::StatusOr<std::unique_ptr<checkpoint::Checkpoint>> weights);

// Reads all factors.
absl::StatusOr<AdapterContent> ReadContent(const OpenedAdapter& adapter);

// The error for an adapter with these problems, of which there is at least one.
absl::Status RefuseAdapter(const std::string& folder,
                           const std::vector<std::string>& problems);

}  // namespace anyshard::adapter

#endif  // ANYSHARD_COMMON_ADAPTER_OPENED_ADAPTER_H_
