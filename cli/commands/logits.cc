#include "cli/local/local_cluster.h"
#include "cli/options.h"
#include "common/base/status.h"
#include "common/checkpoint/safetensors_writer.h"

namespace anyshard::cli {

absl::Status LogitsCommand(const Options& options) {
  ASSIGN_OR_RETURN(const weights::ServedModel model,
                   OpenForLocalUse(options, weights::Needs::kWeights));
  ASSIGN_OR_RETURN(const auto file,
                   checkpoint::SafetensorsWriter::Create(
                       options.out, "logits", model.spec.vocabulary));
  ASSIGN_OR_RETURN(const std::unique_ptr<LocalCluster> cluster,
                   LocalCluster::Private(model, options));
  RETURN_IF_ERROR(cluster->Run({{.prompt = options.token_ids, .logits = true}},
                               [&](const scheduler::SequenceUpdate& update) {
                                 return file->Append(update.logits);
                               }));
  return file->Finish();
}

}  // namespace anyshard::cli
