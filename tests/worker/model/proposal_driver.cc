// Shows what a checkpoint's prediction layer guesses while it decodes greedily.
//
// Reads {"folder", "widths", "prompts", "max_tokens"} from standard input. For
// each prompt it writes a line with its "output", and the "proposals" by the
// size that the output had then.

#include <iostream>
#include <iterator>
#include <string>

#include "common/net/model_source.h"
#include "coordinator/weights/served_model.h"
#include "nlohmann/json.hpp"
#include "tests/worker/model/thread_cluster.h"

namespace anyshard::runner {
namespace {

absl::Status Drive(const Json& job) {
  ASSIGN_OR_RETURN(
      const weights::ServedModel served,
      weights::OpenServedModel({.model = job.at("folder").get<std::string>(),
                                .prediction_layer = true},
                               weights::Needs::kWeights));
  ASSIGN_OR_RETURN(const net::OpenedModel model,
                   net::OpenModel(served.source, served.folder));
  ThreadCluster cluster(model.spec,
                        {.widths = job.at("widths").get<std::vector<int>>(),
                         .step_tokens = 37,
                         .speculation = speculation::Options()},
                        model.weights.get());
  for (const Json& prompt : job.at("prompts")) {
    const size_t first = cluster.replies().size();
    const Answer answer =
        cluster.Ask({{.prompt = prompt.get<std::vector<int32_t>>(),
                      .max_tokens = job.at("max_tokens").get<int>()}})[0];
    Json proposals = Json::object();
    int drawn = 0;
    for (const v1::StepResult& reply :
         std::span(cluster.replies()).subspan(first)) {
      for (const v1::ChunkResult& chunk : reply.chunks()) {
        drawn += chunk.tokens_size();
        if (chunk.proposal().empty()) continue;
        proposals[std::to_string(drawn)] =
            std::vector(chunk.proposal().begin(), chunk.proposal().end());
      }
    }
    std::cout << Json{{"output", answer.tokens}, {"proposals", proposals}}
              << '\n';
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace anyshard::runner

int main() {
  const absl::StatusOr<anyshard::Json> job = anyshard::ParseJson(
      std::string(std::istreambuf_iterator<char>(std::cin), {}), "the job");
  const absl::Status status =
      job.ok() ? anyshard::runner::Drive(*job) : job.status();
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
