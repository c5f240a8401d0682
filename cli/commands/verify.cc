#include <algorithm>
#include <cstring>
#include <iostream>
#include <map>
#include <string_view>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "cli/local/local_cluster.h"
#include "cli/options.h"
#include "common/base/status.h"
#include "common/model/slicing.h"

namespace anyshard::cli {
namespace {

// For each block, a hash of what each token has become after it.
using Trace = std::map<int, std::vector<uint64_t>>;

// A GPU replays a graph from the second decode step on, but no traced step.
constexpr int kDrawnTokens = 5;

struct Results {
  Trace trace;
  std::vector<std::string> draws;  // Each token with its logprobs.
};

absl::StatusOr<Trace> TraceOf(const weights::ServedModel& model,
                              LocalCluster& cluster,
                              const std::vector<int32_t>& tokens) {
  const int head = model.spec.head();
  const size_t vocabulary = model.spec.vocabulary;
  Trace trace;
  RETURN_IF_ERROR(cluster.Run(
      {{.prompt = tokens, .logits = true, .trace = true}},
      [&](const scheduler::SequenceUpdate& update) {
        for (const auto& [block, hashes] : update.traces)
          trace[block].insert(trace[block].end(), hashes.begin(), hashes.end());
        for (size_t first = 0; first < update.logits.size();
             first += vocabulary) {
          trace[head].push_back(std::hash<std::string_view>()(
              {reinterpret_cast<const char*>(&update.logits[first]),
               vocabulary * sizeof(float)}));
        }
        return absl::OkStatus();
      }));
  for (int block = 0; block <= head; ++block) {
    // Other blocks are traced with the branch that they serve.
    if (block > 0 && block < head && !model.spec.blocks[block].is_branch())
      continue;
    if (trace[block].size() != tokens.size())
      return absl::InternalError(
          absl::StrFormat("the workers did not trace the %s",
                          model::Describe(model.spec.blocks[block])));
  }
  return trace;
}

absl::StatusOr<Results> ResultsOf(const weights::ServedModel& model,
                                  const Options& options,
                                  const std::vector<int32_t>& tokens) {
  ASSIGN_OR_RETURN(const std::unique_ptr<LocalCluster> cluster,
                   LocalCluster::Private(model, options));
  Results results;
  ASSIGN_OR_RETURN(results.trace, TraceOf(model, *cluster, tokens));
  // No longer than the traced sequence, which is known to fit.
  scheduler::SequenceRequest request = {
      .prompt = {tokens.front()},
      .max_tokens =
          std::min(kDrawnTokens, static_cast<int>(tokens.size()) - 1)};
  request.sampler.set_temperature(1);
  request.sampler.set_top_p(1);
  request.sampler.set_logprobs(1);
  RETURN_IF_ERROR(
      cluster->Run({request}, [&](const scheduler::SequenceUpdate& update) {
        if (update.token_score)
          results.draws.push_back(update.token_score->SerializeAsString());
        return absl::OkStatus();
      }));
  return results;
}

// Where they first differ, or nothing.
std::string FirstDifference(const model::ModelSpec& model,
                            const Results& actual, const Results& expected) {
  for (const auto& [block, hashes] : actual.trace) {
    const auto differing =
        std::ranges::mismatch(hashes, expected.trace.at(block)).in1;
    if (differing != hashes.end())
      return absl::StrFormat("in the %s, at token %d",
                             model::Describe(model.blocks[block]),
                             differing - hashes.begin());
  }
  if (actual.draws == expected.draws) return "";
  return absl::StrFormat(
      "in decoding, at drawn token %d",
      std::ranges::mismatch(actual.draws, expected.draws).in1 -
          actual.draws.begin());
}

std::string NameOf(const Options& options) {
  return "--tp " +
         absl::StrJoin(options.coordinator.engine.deployment.stage_widths, ",");
}

}  // namespace

absl::Status VerifyCommand(const Options& options) {
  ASSIGN_OR_RETURN(const weights::ServedModel model,
                   OpenForLocalUse(options, weights::Needs::kWeights));
  const int limit = options.coordinator.engine.deployment.max_model_len;
  const int count = static_cast<int>(std::min<int64_t>(
      options.tokens, limit > 0 ? limit : model.spec.max_positions));
  const std::vector<int32_t> tokens = options.token_ids.empty()
                                          ? RandomTokens(model.spec, count, 0)
                                          : options.token_ids;

  Options other = options;
  planner::DeploymentOptions& plain = other.coordinator.engine.deployment;
  // One rank is no test of one rank.
  plain.stage_widths = !options.against.empty()
                           ? options.against
                           : std::vector{plain.ranks() == 1 ? 2 : 1};
  if (other.gpus.size() == 1) other.ranks_per_gpu = plain.ranks();
  plain.threads = 0;
  plain.expert_parallel = false;
  plain.max_num_batched_tokens.reset();
  other.worker.kernels.clear();
  other.worker.profile = {};

  ASSIGN_OR_RETURN(const Results actual, ResultsOf(model, options, tokens));
  ASSIGN_OR_RETURN(const Results expected, ResultsOf(model, other, tokens));
  if (const std::string where = FirstDifference(model.spec, actual, expected);
      !where.empty()) {
    return absl::InternalError(absl::StrFormat(
        "%s first differs from %s %s%s", NameOf(options), NameOf(other), where,
        plain.numerics != planner::NumericsMode::kFast
            ? "; please report this"
            : "; --numerics fast does not promise equal bits"));
  }
  std::cout << absl::StrFormat(
      "%s gives the same bits as %s: %d tokens, after each of %d layers and in "
      "the logits, and %d drawn tokens.\n",
      NameOf(options), NameOf(other), tokens.size(), model.spec.layers,
      actual.draws.size());
  return absl::OkStatus();
}

}  // namespace anyshard::cli
