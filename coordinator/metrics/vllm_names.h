#ifndef ANYSHARD_COORDINATOR_METRICS_VLLM_NAMES_H_
#define ANYSHARD_COORDINATOR_METRICS_VLLM_NAMES_H_

#include <vector>

#include "prometheus/metric_family.h"

namespace anyshard::metrics {

// Appends a copy of each family that vLLM has too, under each name that it has
// had there.
void AddVllmNames(std::vector<prometheus::MetricFamily>& families);

}  // namespace anyshard::metrics

#endif  // ANYSHARD_COORDINATOR_METRICS_VLLM_NAMES_H_
