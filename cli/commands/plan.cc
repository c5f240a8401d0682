#include <algorithm>
#include <iostream>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "cli/local/devices.h"
#include "cli/options.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "common/host/limits.h"
#include "common/net/cluster_json.h"
#include "coordinator/planner/layout_reasons.h"
#include "coordinator/planner/memory_model.h"
#include "coordinator/planner/plan_report.h"
#include "nlohmann/json.hpp"

namespace anyshard::cli {
namespace {

// A plan's room is that of one sequence. Further ones need states of their own.
absl::Status PrintShareOfStates(const model::ModelSpec& model,
                                const planner::DeploymentOptions& options,
                                const planner::Plan& plan) {
  ASSIGN_OR_RETURN(const v1::Capacity capacity,
                   planner::SizeCapacity(model, options, plan));
  std::cout << "Recurrent state takes some of that room. With these flags, "
            << capacity.slots() << " of --max-num-seqs " << options.max_num_seqs
            << " run at once, with " << capacity.snapshots()
            << " snapshots and a context of " << capacity.context_tokens()
            << " tokens.\n";
  return absl::OkStatus();
}

// Nor does it count the windows of further sequences.
absl::Status PrintShareOfWindows(const model::ModelSpec& model,
                                 const planner::DeploymentOptions& options,
                                 const planner::Plan& plan) {
  ASSIGN_OR_RETURN(const v1::Capacity capacity,
                   planner::SizeCapacity(model, options, plan));
  std::cout << "With these flags, the context is " << capacity.context_tokens()
            << " tokens, and the windows of all sequences share room for "
            << int64_t{capacity.groups().rbegin()->pages()} * model::kPageTokens
            << ".\n";
  return absl::OkStatus();
}

// Whether any flag speaks of the workers, and not just of the layout.
bool DescribesWorkers(const Options& options) {
  return WorkersIn(options.layout) > 0 || !options.memory.empty() ||
         !options.gpus.empty() || !options.speeds.empty() ||
         !options.hosts.empty() || options.link;
}

planner::WorkerPool DescribedPool(const Options& options) {
  constexpr int kCores = 8;
  v1::Link link;
  link.set_latency_seconds(planner::kSharedMemoryLink.latency);
  link.set_bytes_per_second(planner::kSharedMemoryLink.bytes_per_second);
  planner::WorkerPool pool = {.link = [between = options.link.value_or(link)](
                                          int, int) { return between; }};
  const std::vector<GpuSlot> slots = GpuSlots(options);
  for (int i = 0; i < options.workers(); ++i) {
    v1::Registration& worker = pool.workers.emplace_back();
    const bool one_host = !slots.empty() && !options.link;
    worker.set_host(!options.hosts.empty()
                        ? options.hosts[i]
                        : absl::StrCat("host ", one_host ? 0 : i));
    worker.set_memory_domain(worker.host());
    // Each has all that it is described with.
    worker.set_machine_id(absl::StrCat(i));
    worker.set_cpus(kCores);
    worker.set_cores(kCores);
    if (!slots.empty()) *worker.mutable_gpu() = worker::ToWire(slots[i].gpu);
    if (worker.gpu().integrated()) {
      worker.set_machine_id(host::MachineId());
      worker.set_memory_bytes(host::ReadHostLimits().available_memory);
    }
    if (options.speeds.empty()) continue;
    if (worker.has_gpu()) {
      worker.mutable_gpu()->set_bytes_per_second(options.speeds[i]);
    } else {
      worker.mutable_speed()->set_threads(kCores);
      worker.mutable_speed()->set_bytes_per_second(
          static_cast<double>(options.speeds[i]));
    }
  }
  return pool;
}

planner::Assumptions AssumptionsOf(const Options& options) {
  // Memory alone is no reason to leave a described worker out.
  const bool gpus_are_here =
      !options.gpus.empty() && options.layout.memory.empty();
  planner::Assumptions assumptions = {
      .use_all = !gpus_are_here && options.speeds.empty() && !options.link,
      .as_asked = true};
  if (options.gpus.empty()) {
    assumptions.memory.assign(options.memory.begin(), options.memory.end());
    assumptions.memory.resize(options.workers());
  }
  return assumptions;
}

void PrintJson(const model::ModelSpec& model,
               const planner::LayoutChooser& chooser,
               const planner::LayoutChoice& choice, bool explain) {
  Json json = planner::PlanJson(model, choice.attempt.plan);
  for (size_t rank = 0; rank < choice.candidate.workers.size(); ++rank) {
    const int worker = choice.candidate.workers[rank];
    json["ranks"][rank]["worker"] = worker;
    json["ranks"][rank]["host"] =
        explain ? Json(chooser.workers()[worker].host()) : Json();
  }
  json["layout"] =
      explain ? net::LayoutJson(planner::ExplainLayout(chooser, choice))
              : Json();
  json["spares"] = Json::array();
  for (const auto& [worker, why] : planner::ExplainSpares(chooser, choice))
    json["spares"].push_back({{"worker", worker}, {"why_spare", why}});
  std::cout << DumpJson(json) << '\n';
}

void PrintExplanation(const planner::LayoutChooser& chooser,
                      const planner::LayoutChoice& choice) {
  std::cout << '\n';
  const std::vector<int>& workers = choice.candidate.workers;
  const std::map<int, std::string> spares =
      planner::ExplainSpares(chooser, choice);
  if (!spares.empty() || !std::is_sorted(workers.begin(), workers.end())) {
    std::cout << "Counting from 0 in the order given, the ranks are on workers "
              << absl::StrJoin(workers, ", ") << ".\n";
  }
  for (const auto& [worker, why] : spares)
    std::cout << "Worker " << worker << " is a spare. " << why << '\n';
  std::cout << Printable(
      planner::LayoutText(planner::ExplainLayout(chooser, choice)));
}

absl::Status PrintPlan(const model::ModelSpec& model, const Options& options,
                       const planner::WorkerPool& pool,
                       const planner::LayoutChoice& choice) {
  const planner::Attempt& attempt = choice.attempt;
  const planner::DeploymentOptions& deployment = attempt.options;
  const planner::Plan& plan = attempt.plan;
  std::vector<std::string> hosts;
  if (DescribesWorkers(options)) {
    for (const int worker : choice.candidate.workers)
      hosts.push_back(Printable(pool.workers[worker].host()));
  }
  std::cout << planner::PlanTable(model, plan, hosts);
  const int context = deployment.max_model_len;
  const bool too_short =
      plan.fits() && plan.context_tokens.value_or(context) < context;
  if (too_short)
    std::cout << "That is less than --max-model-len " << context << ". ";
  if (too_short || !plan.fits()) {
    std::cout << planner::HowToFit(model, attempt) << '\n';
  } else if (plan.context_tokens && planner::HasState(plan)) {
    RETURN_IF_ERROR(PrintShareOfStates(model, deployment, plan));
  } else if (plan.context_tokens && plan.ranks.front().groups.size() > 1) {
    RETURN_IF_ERROR(PrintShareOfWindows(model, deployment, plan));
  }
  if (deployment.fp8_cache) std::cout << "The KV cache is FP8.\n";
  if (deployment.max_loras > 0)
    std::cout << planner::DescribeAdapterRoom(model, deployment, plan) << '\n';
  if (!options.memory.empty()) {
    const std::vector<int64_t> reserves =
        planner::ReservedBytes(model, deployment);
    std::cout << "Besides that memory, a running rank sets aside up to "
              << FormatBytes(
                     *std::max_element(reserves.begin(), reserves.end()))
              << ".\n";
  }
  if (!options.gpus.empty()) {
    std::cout
        << "That memory is what --gpu-memory-utilization "
        << deployment.memory_utilization
        << " leaves of each idle GPU for weights and KV cache, with steps of "
        << deployment.step_tokens() << " tokens.\n";
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status PlanCommand(const Options& options) {
  ASSIGN_OR_RETURN(
      const weights::ServedModel model,
      weights::OpenServedModel(options.model, weights::Needs::kShape));
  const planner::WorkerPool pool = DescribedPool(options);
  const planner::LayoutChooser chooser(model.spec,
                                       options.coordinator.engine.deployment,
                                       pool, AssumptionsOf(options));
  ASSIGN_OR_RETURN(const planner::LayoutChoice choice, chooser.Choose());
  if (options.json) {
    PrintJson(model.spec, chooser, choice, DescribesWorkers(options));
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(PrintPlan(model.spec, options, pool, choice));
  if (DescribesWorkers(options) && choice.attempt.capacity.ok())
    PrintExplanation(chooser, choice);
  return absl::OkStatus();
}

}  // namespace anyshard::cli
