#ifndef ANYSHARD_COORDINATOR_METRICS_METRICS_H_
#define ANYSHARD_COORDINATOR_METRICS_METRICS_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "anyshard/v1/admin.pb.h"
#include "common/base/clock.h"
#include "coordinator/engine/report.h"

namespace anyshard::metrics {

struct MetricsOptions {
  std::string model_name;  // A label of every series.
  bool prefix_caching = true;
  bool vllm_names = false;  // Exports what vLLM has under its names too.
};

// The life of one choice of a request.
struct ChoiceRecord {
  int prompt_tokens = 0;
  int cached_tokens = 0;
  int generated_tokens = 0;
  TimePoint arrived;
  TimePoint started;       // Its first step was planned.
  TimePoint first_output;  // Its prompt was done.
  TimePoint last_output;
};

// The Prometheus series, named and meant as vLLM's are where it has them. All
// exist from the start, but a rank has series only while a worker holds it, and
// a route has one for each status that it has given.
// Thread-safe.
class Metrics {
 public:
  explicit Metrics(const MetricsOptions& options);
  ~Metrics();

  void OnStep(const v1::Step& step);
  void OnPromptDone(const ChoiceRecord& choice);
  // `gap` is the time since the choice's last token, if it had one.
  void OnToken(std::optional<Clock::duration> gap);
  void OnChoiceDone(const ChoiceRecord& choice, v1::FinishReason reason);
  void OnRequestFailed(const absl::Status& status);
  // `route` is one of a fixed few, and never a client's own text.
  void OnHttpReply(const std::string& route, int status);
  // A call to change weights has been answered.
  enum class Change { kModel, kAdapter };
  void OnChange(Change kind, bool ok, Clock::duration took);

  // The text exposition format, as of the report that `look` returns.
  std::string Render(const std::function<engine::ClusterReport()>& look);

 private:
  struct Series;
  const std::unique_ptr<Series> series_;
};

}  // namespace anyshard::metrics

#endif  // ANYSHARD_COORDINATOR_METRICS_METRICS_H_
