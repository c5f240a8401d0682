#include "coordinator/engine/served_model.h"

#include <filesystem>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/json.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/formats/scheme_files.h"
#include "common/hub/model_files.h"
#include "common/wire/model_source.h"
#include "nlohmann/json.hpp"

namespace anyshard {
namespace {

absl::Status ReadText(ServedModel& model) {
  model.tokenizer = Tokenizer::Load(model.folder);
  if (!model.tokenizer.ok() && !absl::IsNotFound(model.tokenizer.status()))
    return model.tokenizer.status();
  ASSIGN_OR_RETURN(
      model.generation,
      ReadGenerationConfig(model.folder, model.tokenizer.ok()
                                             ? model.tokenizer->get()
                                             : nullptr));
  std::erase_if(model.generation.stop_ids, [&](int32_t id) {
    return id < 0 || id >= model.spec.vocabulary;
  });
  return absl::OkStatus();
}

absl::Status ReadQuantizeConfig(ServedModel& model) {
  for (const char* name : kSchemeFiles) {
    const absl::StatusOr<Json> config =
        ReadJsonObject(absl::StrCat(model.folder, "/", name), kMaxConfigBytes);
    if (config.ok()) model.source.set_quantize_config_json(DumpJson(*config));
    if (!absl::IsNotFound(config.status())) return config.status();
  }
  return absl::OkStatus();
}

absl::Status CheckSchemeName(const std::string& name,
                             const v1::ModelSource& source) {
  if (name.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Scheme scheme, SchemeOf(source));
  if (scheme.IsCalled(name)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "--quantization is ", name, ", but the checkpoint is ",
      scheme.method.empty()
          ? "not quantized: only int8 and int4 can be made while loading"
          : absl::StrCat("quantized with ", scheme.method,
                         ": leave the flag out")));
}

// A folder has no commit, and fingerprints only sample its files. Without this,
// a worker that streams them would keep its weights when a few are overwritten.
std::string RevisionOfFolder(const ServedModel& model) {
  uint64_t hash = 0;
  for (const v1::WeightsFile& file : model.source.files()) {
    std::error_code error;
    const auto written = std::filesystem::last_write_time(
        std::filesystem::path(model.folder) / file.name(), error);
    hash = Mix64(hash + written.time_since_epoch().count());
  }
  return absl::StrCat(absl::Hex(hash));
}

}  // namespace

absl::StatusOr<ServedModel> OpenServedModel(
    const ModelOptions& options, Needs needs,
    const std::function<absl::Status(const ServedModel&)>& accept) {
  ASSIGN_OR_RETURN(ModelFiles files,
                   ModelFiles::Resolve(
                       options.model, {.revision = options.revision,
                                       .config_only = needs == Needs::kShape}));
  ServedModel model{
      .folder = files.folder(),
      .tokenizer = absl::NotFoundError("the tokenizer was not read")};
  ASSIGN_OR_RETURN(
      const Json config,
      ReadJsonObject(model.folder + "/config.json", kMaxConfigBytes));
  model.source.set_location(files.commit().empty() ? model.folder
                                                   : options.model);
  model.source.set_revision(files.commit());
  model.source.set_config_json(DumpJson(config));
  model.source.set_quantization(options.quantization);
  model.source.set_dummy_weights(options.dummy_weights);
  RETURN_IF_ERROR(ReadQuantizeConfig(model));
  RETURN_IF_ERROR(CheckSchemeName(options.scheme, model.source));
  ASSIGN_OR_RETURN(model.spec, EstimateModel(model.source));
  if (needs == Needs::kText) RETURN_IF_ERROR(ReadText(model));
  if (accept) RETURN_IF_ERROR(accept(model));
  if (options.dummy_weights || (needs == Needs::kShape && !files.has_weights()))
    return model;

  RETURN_IF_ERROR(files.FetchWeights());
  ASSIGN_OR_RETURN(OpenedModel opened, OpenModel(model.source, model.folder));
  model.spec = std::move(opened.spec);
  model.source.mutable_files()->Add(opened.files.begin(), opened.files.end());
  if (files.commit().empty())
    model.source.set_revision(RevisionOfFolder(model));
  return model;
}

}  // namespace anyshard
