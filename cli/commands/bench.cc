#include <algorithm>
#include <iostream>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "cli/local/local_cluster.h"
#include "cli/options.h"
#include "common/base/json.h"
#include "common/base/status.h"
#include "common/net/conversions.h"
#include "nlohmann/json.hpp"

namespace anyshard::cli {
namespace {

constexpr int kWarmUpTokens = 16;

// Each `round` has prompts of its own, so that the prefix cache cannot help.
std::vector<scheduler::SequenceRequest> MakeBatch(const model::ModelSpec& model,
                                                  const Options& options,
                                                  int round, int max_tokens) {
  std::vector<scheduler::SequenceRequest> batch(options.batch);
  for (int i = 0; i < options.batch; ++i) {
    batch[i].prompt = RandomTokens(model, std::max(1, options.prefill),
                                   round * options.batch + i);
    batch[i].max_tokens = max_tokens;
  }
  return batch;
}

// In tokens a second.
struct Rates {
  double prefill;  // From submission to the last sequence's first token.
  double decode;   // From then to the end.
};

absl::StatusOr<Rates> Measure(LocalCluster& cluster,
                              std::vector<scheduler::SequenceRequest> batch) {
  const auto prompt_tokens =
      static_cast<double>(batch.size() * batch.front().prompt.size());
  std::set<scheduler::SequenceId> begun;
  const TimePoint start = Clock::now();
  TimePoint prefilled = start;
  double decoded = 0;
  RETURN_IF_ERROR(cluster.Run(std::move(batch),
                              [&](const scheduler::SequenceUpdate& update) {
                                ++decoded;
                                if (begun.insert(update.id).second) {
                                  prefilled = Clock::now();
                                  decoded = 0;
                                }
                                return absl::OkStatus();
                              }));
  return Rates{.prefill = prompt_tokens / Seconds(prefilled - start),
               .decode = decoded / Seconds(Clock::now() - prefilled)};
}

// A few tokens touch the weights and start the threads of a CPU. A GPU gets the
// whole prompts, since its libraries load kernels for each new shape.
absl::Status WarmUp(LocalCluster& cluster, const model::ModelSpec& model,
                    Options options) {
  if (options.gpus.empty())
    options.prefill = std::min(options.prefill, kWarmUpTokens / options.batch);
  return Measure(cluster, MakeBatch(model, options, 0, 1)).status();
}

absl::StatusOr<Rates> MeasureBoth(LocalCluster& cluster,
                                  const model::ModelSpec& model,
                                  const Options& options) {
  std::vector<scheduler::SequenceRequest> whole =
      MakeBatch(model, options, 1, options.decode + 1);
  if (options.batch == 1 || options.prefill == 0 || options.decode == 0)
    return Measure(cluster, std::move(whole));
  // In one pass the first sequences would decode while the last still prefill.
  // The second pass finds its prompts in the prefix cache.
  ASSIGN_OR_RETURN(const Rates first,
                   Measure(cluster, MakeBatch(model, options, 1, 1)));
  ASSIGN_OR_RETURN(const Rates second, Measure(cluster, std::move(whole)));
  return Rates{.prefill = first.prefill, .decode = second.decode};
}

Json DescribeRanks(engine::Engine& engine) {
  std::this_thread::sleep_for(
      2 * net::kHeartbeatInterval);  // For figures from after the run.
  const v1::ClusterStatus status = engine.Report().status;
  Json ranks = Json::array();
  for (const v1::WorkerStatus& worker : status.workers()) {
    std::set<std::string> transports;
    for (const auto& [peer, name] : worker.transports())
      transports.insert(name);
    ranks[worker.rank()] = {
        {"rank", worker.rank()},
        {"kernels", worker.registration().kernels()},
        {"threads", worker.threads()},
        {"transports", transports},
        {"weight_bytes", worker.weight_bytes()},
        {"kv_bytes", worker.kv_bytes()},
        {"peak_resident_bytes", worker.stats().peak_resident_bytes()},
        {"compute_s", worker.stats().compute_seconds()},
        {"collective_s", worker.stats().collective_seconds()}};
    if (const v1::Registration& self = worker.registration(); self.has_gpu()) {
      ranks[worker.rank()].update(
          {{"gpu", self.gpu().name()},
           {"peak_bytes_per_s", self.gpu().bytes_per_second()}});
    }
  }
  return ranks;
}

}  // namespace

absl::Status BenchCommand(const Options& options) {
  Options roomy = options;
  int& slots = roomy.coordinator.engine.deployment.max_num_seqs;
  slots = std::max(slots, options.batch);
  // Random prompts and weights repeat themselves, which would flatter it.
  std::optional<bool>& speculates =
      roomy.coordinator.engine.speculation.enabled;
  speculates = speculates.value_or(false);
  ASSIGN_OR_RETURN(const weights::ServedModel model,
                   OpenForLocalUse(roomy, weights::Needs::kWeights));
  const TimePoint start = Clock::now();
  ASSIGN_OR_RETURN(const std::unique_ptr<LocalCluster> cluster,
                   LocalCluster::Private(model, roomy));
  Json report = {{"load_s", Seconds(Clock::now() - start)},
                 {"prefill_tokens_per_s", nullptr},
                 {"decode_tokens_per_s", nullptr}};

  RETURN_IF_ERROR(WarmUp(*cluster, model.spec, options));
  ASSIGN_OR_RETURN(const Rates rates,
                   MeasureBoth(*cluster, model.spec, options));
  if (options.prefill > 0) report["prefill_tokens_per_s"] = rates.prefill;
  if (options.decode > 0) report["decode_tokens_per_s"] = rates.decode;
  if (*speculates) {
    const v1::SpeculationStatus counts =
        cluster->coordinator().engine().Report().status.speculation();
    report["tokens_per_step"] = static_cast<double>(counts.tokens()) /
                                static_cast<double>(counts.passes());
  }

  if (options.json) {
    report["ranks"] = DescribeRanks(cluster->coordinator().engine());
    std::cout << DumpJson(report) << '\n';
    return absl::OkStatus();
  }
  for (const char* name : {"prefill_tokens_per_s", "decode_tokens_per_s",
                           "tokens_per_step", "load_s"}) {
    if (!report[name].is_null())
      std::cout << absl::StrFormat("%-21s %.2f\n", name,
                                   report[name].get<double>());
  }
  return absl::OkStatus();
}

}  // namespace anyshard::cli
