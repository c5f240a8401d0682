#include "coordinator/metrics/catalog.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace anyshard::metrics {
namespace {

using Buckets = prometheus::Histogram::BucketBoundaries;

Buckets TimeBuckets() {
  return {0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075,
          0.1,   0.15,   0.2,   0.3,    0.5,  0.75,  1,    1.5,  2.5,  5,
          7.5,   10,     15,    20,     30,   60,    120,  300,  600,  1800};
}

Buckets SizeBuckets() {
  Buckets buckets;
  for (int decade = 1; decade <= 100'000; decade *= 10) {
    for (const int step : {1, 2, 5}) buckets.push_back(step * decade);
  }
  return buckets;
}

}  // namespace

SeriesCatalog::SeriesCatalog(std::string model_name)
    : model_name_(std::move(model_name)) {}

template <typename Builder>
auto& SeriesCatalog::Family(Builder builder, const char* name,
                            const char* help) {
  return builder.Name(absl::StrCat(kMetricPrefix, name))
      .Help(help)
      .Labels({{"model_name", model_name_}})
      .Register(registry_);
}

prometheus::Counter& SeriesCatalog::Count(const char* name, const char* help,
                                          const Labels& labels) {
  return Family(prometheus::BuildCounter(), name, help).Add(labels);
}

prometheus::Gauge& SeriesCatalog::Level(const char* name, const char* help,
                                        const Labels& labels) {
  return Family(prometheus::BuildGauge(), name, help).Add(labels);
}

prometheus::Histogram& SeriesCatalog::Times(const char* name, const char* help,
                                            const Labels& labels) {
  return Family(prometheus::BuildHistogram(), name, help)
      .Add(labels, TimeBuckets());
}

prometheus::Histogram& SeriesCatalog::Sizes(const char* name,
                                            const char* help) {
  return Family(prometheus::BuildHistogram(), name, help)
      .Add({}, SizeBuckets());
}

}  // namespace anyshard::metrics
