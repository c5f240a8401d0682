#ifndef ANYSHARD_COORDINATOR_METRICS_REPORT_SERIES_H_
#define ANYSHARD_COORDINATOR_METRICS_REPORT_SERIES_H_

#include <vector>

#include "coordinator/engine/report.h"
#include "coordinator/metrics/metrics.h"
#include "coordinator/metrics/work_ledger.h"
#include "prometheus/metric_family.h"

namespace anyshard::metrics {

// The series that describe the present. They are made anew for each scrape, so
// nothing remains of a rank or a label that is gone. `ledger` has seen
// `report`.
std::vector<prometheus::MetricFamily> ReportSeries(
    const engine::ClusterReport& report, const WorkLedger& ledger,
    const MetricsOptions& options);

}  // namespace anyshard::metrics

#endif  // ANYSHARD_COORDINATOR_METRICS_REPORT_SERIES_H_
