// What the coordinator would choose and expect for an int4 model on equal
// one-thread workers, each on a host of its own, with ample memory. Unlike
// `anyshard plan` it takes both of a worker's speeds. Reads
//
//   {"config": CONFIG_JSON, "workers", "stage_widths": [...] or [] to choose,
//    "worker": {"bytes_per_second", "products_per_second"},
//    "link": {"latency_seconds", "bytes_per_second"}}
//
// from standard input, and prints `layout` as /v1/cluster has it.

#include <iostream>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/base/json.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "common/net/cluster_json.h"
#include "common/net/model_source.h"
#include "coordinator/planner/placement.h"
#include "nlohmann/json.hpp"

namespace anyshard {
namespace {

planner::WorkerPool PoolOf(const Json& request) {
  v1::Link link;
  link.set_latency_seconds(request.at("link").at("latency_seconds"));
  link.set_bytes_per_second(request.at("link").at("bytes_per_second"));
  planner::WorkerPool pool = {.link = [link](int, int) { return link; }};
  for (int i = 0; i < request.at("workers").get<int>(); ++i) {
    v1::Registration& worker = pool.workers.emplace_back();
    worker.set_host(absl::StrCat("host ", i));
    worker.set_machine_id(worker.host());
    worker.set_cpus(1);
    worker.set_cores(1);
    worker.set_memory_bytes(128 * kGiB);
    v1::Speed& speed = *worker.mutable_speed();
    speed.set_threads(1);
    speed.set_bytes_per_second(request.at("worker").at("bytes_per_second"));
    speed.set_products_per_second(
        request.at("worker").at("products_per_second"));
  }
  return pool;
}

absl::Status Run(const Json& request) {
  v1::ModelSource source;
  source.set_config_json(DumpJson(request.at("config")));
  source.set_quantization(v1::QUANTIZATION_INT4);
  ASSIGN_OR_RETURN(const model::ModelSpec model, net::EstimateModel(source));
  const planner::WorkerPool pool = PoolOf(request);
  if (pool.workers.empty())
    return absl::InvalidArgumentError("workers must be at least 1");

  // A stated context keeps room for more out of the choice.
  planner::DeploymentOptions options = {.max_model_len = 1024};
  const auto widths = request.at("stage_widths").get<std::vector<int>>();
  options.automatic = widths.empty();
  if (!options.automatic) options.stage_widths = widths;
  ASSIGN_OR_RETURN(const planner::Deployment deployment,
                   planner::ChooseDeployment(model, source, options, pool));
  if (deployment.layout.automatic() != options.automatic)
    return absl::InvalidArgumentError("that layout does not fit the workers");
  std::cout << DumpJson(net::LayoutJson(deployment.layout)) << '\n';
  return absl::OkStatus();
}

}  // namespace
}  // namespace anyshard

int main() {
  try {
    const absl::Status status = anyshard::Run(anyshard::Json::parse(std::cin));
    if (status.ok()) return 0;
    std::cerr << status.message() << '\n';
  } catch (const anyshard::Json::exception& error) {
    std::cerr << error.what() << '\n';
  }
  return 1;
}
