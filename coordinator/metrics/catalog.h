#ifndef ANYSHARD_COORDINATOR_METRICS_CATALOG_H_
#define ANYSHARD_COORDINATOR_METRICS_CATALOG_H_

#include <map>
#include <string>
#include <vector>

#include "prometheus/counter.h"
#include "prometheus/gauge.h"
#include "prometheus/histogram.h"
#include "prometheus/metric_family.h"
#include "prometheus/registry.h"

namespace anyshard::metrics {

inline constexpr char kMetricPrefix[] = "anyshard_";

// A registry that adds the prefix and the model's label. Series of one name
// join one family, and live as long as the catalog. Thread-safe.
class SeriesCatalog {
 public:
  using Labels = std::map<std::string, std::string>;

  explicit SeriesCatalog(std::string model_name);

  prometheus::Counter& Count(const char* name, const char* help,
                             const Labels& labels = {});
  prometheus::Gauge& Level(const char* name, const char* help,
                           const Labels& labels = {});
  prometheus::Histogram& Times(const char* name, const char* help,
                               const Labels& labels = {});
  prometheus::Histogram& Sizes(const char* name, const char* help);

  std::vector<prometheus::MetricFamily> Collect() const {
    return registry_.Collect();
  }

 private:
  template <typename Builder>
  auto& Family(Builder builder, const char* name, const char* help);

  const std::string model_name_;
  prometheus::Registry registry_;
};

}  // namespace anyshard::metrics

#endif  // ANYSHARD_COORDINATOR_METRICS_CATALOG_H_
