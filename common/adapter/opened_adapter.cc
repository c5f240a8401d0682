#include "common/adapter/opened_adapter.h"

#include <xxhash.h>

#include <cmath>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/file.h"
#include "common/base/status.h"
#include "common/net/manifest.h"

namespace anyshard::adapter {

absl::StatusOr<std::unique_ptr<checkpoint::Checkpoint>> OpenAndListWeights(
    v1::AdapterSource& source) {
  const std::string& folder = source.folder();
  const std::string path = absl::StrCat(folder, "/", kAdapterWeightsFile);
  if (!FileExists(path)) {
    return absl::NotFoundError(absl::StrCat(
        "it has no ", kAdapterWeightsFile,
        FileExists(folder + "/adapter_model.bin")
            ? ", only adapter_model.bin: load it in PEFT and save it again"
            : ""));
  }
  ASSIGN_OR_RETURN(std::unique_ptr<checkpoint::HashedFile> file,
                   checkpoint::HashedFile::Open(path));
  *source.add_files() =
      net::ManifestEntry(kAdapterWeightsFile, file->identity());
  return checkpoint::Checkpoint::OpenOne(std::move(file));
}

absl::StatusOr<std::vector<float>> OpenedAdapter::Read(
    const std::string& tensor) const {
  const std::vector<int64_t>& shape = weights->tensors().at(tensor).shape;
  std::vector<float> values(shape[0] * shape[1]);
  RETURN_IF_ERROR(weights->Read(tensor, {0, shape[0]}, {0, shape[1]},
                                DType::kF32, values.data()));
  return values;
}

absl::StatusOr<OpenedAdapter> OpenAdapter(
    const v1::AdapterSource& source, const model::ModelSpec& model,
    absl::StatusOr<std::unique_ptr<checkpoint::Checkpoint>> weights) {
  std::vector<std::string> problems;
  const absl::StatusOr<AdapterConfig> config =
      ParseAdapterConfig(source.config_json(), problems);
  for (std::string& problem : problems)
    problem = absl::StrCat(kAdapterConfigFile, ": ", problem);
  OpenedAdapter adapter;
  for (const absl::Status& status : {config.status(), weights.status()}) {
    if (!status.ok()) problems.emplace_back(status.message());
  }
  if (config.ok() && weights.ok()) {
    adapter.weights = *std::move(weights);
    adapter.binding =
        BindAdapter(model, *config, adapter.weights->tensors(), problems);
  }
  if (!problems.empty()) return RefuseAdapter(source.folder(), problems);
  return adapter;
}

absl::StatusOr<AdapterContent> ReadContent(const OpenedAdapter& adapter) {
  std::string parts;
  std::set<std::string> tensors;
  for (const std::vector<LowRankUpdate>& updates : adapter.binding.updates) {
    for (const LowRankUpdate& update : updates) {
      absl::StrAppendFormat(&parts, "%s %a\n", update.rows.tensor,
                            update.scale);
      tensors.insert({update.rows.tensor, update.columns.tensor});
    }
  }
  AdapterContent content;
  for (const std::string& tensor : tensors) {
    ASSIGN_OR_RETURN(const std::vector<float> values, adapter.Read(tensor));
    bool finite = true;
    for (const float value : values) finite &= std::isfinite(value);
    if (!finite) content.not_finite = tensor;
    const XXH128_hash_t hash =
        XXH3_128bits(values.data(), values.size() * sizeof(float));
    absl::StrAppend(&parts, hash.high64, " ", hash.low64, "\n");
  }
  const XXH128_hash_t hash = XXH3_128bits(parts.data(), parts.size());
  content.hash_high = hash.high64;
  content.hash_low = hash.low64;
  return content;
}

absl::Status RefuseAdapter(const std::string& folder,
                           const std::vector<std::string>& problems) {
  return absl::InvalidArgumentError(absl::StrCat(
      "the adapter in ", folder, " cannot be used:",
      problems.size() == 1 ? " " : "\n  ", absl::StrJoin(problems, "\n  ")));
}

}  // namespace anyshard::adapter
