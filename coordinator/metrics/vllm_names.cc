#include "coordinator/metrics/vllm_names.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "common/base/status.h"
#include "coordinator/metrics/catalog.h"

namespace anyshard::metrics {
namespace {

struct Shared {
  absl::string_view name;
  absl::string_view former_name;  // That routers and dashboards still read.
};

constexpr Shared kShared[] = {
    {"num_requests_running"},
    {"num_requests_waiting"},
    {"kv_cache_usage_perc", "gpu_cache_usage_perc"},
    {"cache_config_info"},
    {"lora_requests_info"},
    {"prompt_tokens_total"},
    {"generation_tokens_total"},
    {"request_success_total"},
    {"num_preemptions_total"},
    {"prefix_cache_queries_total", "gpu_prefix_cache_queries_total"},
    {"prefix_cache_hits_total", "gpu_prefix_cache_hits_total"},
    {"time_to_first_token_seconds"},
    {"inter_token_latency_seconds", "time_per_output_token_seconds"},
    {"request_time_per_output_token_seconds"},
    {"e2e_request_latency_seconds"},
    {"request_queue_time_seconds"},
    {"request_prefill_time_seconds"},
    {"request_decode_time_seconds"},
    {"request_inference_time_seconds"},
    {"request_prompt_tokens"},
    {"request_generation_tokens"},
    {"iteration_tokens_total"},
    {"spec_decode_num_drafts_total"},
    {"spec_decode_num_draft_tokens_total"},
    {"spec_decode_num_accepted_tokens_total"},
    {"spec_decode_num_accepted_tokens_per_pos_total"},
};

}  // namespace

void AddVllmNames(std::vector<prometheus::MetricFamily>& families) {
  for (const Shared& shared : kShared) {
    const auto own =
        std::ranges::find(families, absl::StrCat(kMetricPrefix, shared.name),
                          &prometheus::MetricFamily::name);
    ANYSHARD_CHECK(own != families.end());
    prometheus::MetricFamily copy = *own;
    for (const absl::string_view name : {shared.name, shared.former_name}) {
      if (name.empty()) continue;
      copy.name = absl::StrCat("vllm:", name);
      families.push_back(copy);
    }
  }
}

}  // namespace anyshard::metrics
