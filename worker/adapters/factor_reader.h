#ifndef ANYSHARD_WORKER_ADAPTERS_FACTOR_READER_H_
#define ANYSHARD_WORKER_ADAPTERS_FACTOR_READER_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/adapter/opened_adapter.h"
#include "worker/adapters/sites.h"

namespace anyshard::lora {

// Dense, F32 or BF16.
struct HostMatrix {
  int64_t rows = 0;
  int64_t columns = 0;
  DType dtype = DType::kF32;
  std::vector<std::byte> values;
};

// An adapter's factors for one lane of a site. Lanes may share a factor.
struct HostLane {
  SiteId site;
  int64_t lane = 0;
  int rank = 0;
  std::shared_ptr<const HostMatrix> first;
  std::shared_ptr<const HostMatrix> second;  // With the scale.
};

// Cuts an adapter's factors as the weights that they adapt were cut. It does
// not use the device, so any one thread may call it.
class FactorReader {
 public:
  // Borrows `adapter`. Factors become BF16 unless `float32`.
  FactorReader(const adapter::OpenedAdapter& adapter, bool float32)
      : adapter_(adapter), float32_(float32) {}

  // Appends the lanes of `block`.
  absl::Status Read(const loader::LoadedBlock& block,
                    std::vector<HostLane>& lanes);

  // Of all that it has made.
  int64_t bytes() const { return bytes_; }

 private:
  struct Cut {
    const adapter::Factor& factor;
    std::vector<int64_t> indices;
    int rank;
    bool rank_is_rows;
    float scale;
    DType dtype;
  };

  absl::Status ReadUpdate(const loader::LoadedBlock& block,
                          const model::WeightSpec& weight,
                          const adapter::LowRankUpdate& update,
                          std::vector<HostLane>& lanes);
  absl::StatusOr<std::shared_ptr<const HostMatrix>> Gather(const Cut& cut);

  const adapter::OpenedAdapter& adapter_;
  const bool float32_;
  int64_t bytes_ = 0;
  // The tensors of the branch at hand. Stacked experts use each many times.
  std::map<std::string, std::vector<float>> tensors_;
  // The factors of the weight at hand that go with its columns, by tensor.
  std::map<std::string, std::shared_ptr<const HostMatrix>> column_factors_;
};

}  // namespace anyshard::lora

#endif  // ANYSHARD_WORKER_ADAPTERS_FACTOR_READER_H_
