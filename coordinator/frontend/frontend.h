#ifndef ANYSHARD_COORDINATOR_FRONTEND_FRONTEND_H_
#define ANYSHARD_COORDINATOR_FRONTEND_FRONTEND_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "anyshard/v1/inference.pb.h"
#include "common/base/executor.h"
#include "coordinator/engine/engine.h"
#include "coordinator/frontend/credentials.h"
#include "coordinator/frontend/frontend_options.h"
#include "coordinator/frontend/prompt.h"
#include "coordinator/frontend/response_sink.h"
#include "coordinator/frontend/size_class.h"
#include "coordinator/metrics/metrics.h"

namespace anyshard::grammar {
class GrammarCache;
}

namespace anyshard::frontend {

class Embedding;
class Generation;
class PromptEncoder;

// Stops a request, whose sink then finishes with Cancelled unless it has
// finished already. Thread-safe, and a sink may call it too. Not to be called
// once the engine is destroyed.
using CancelFunction = std::function<void()>;

// Gets the outcome of Frontend::Embed, once and on any thread. Must not block.
using EmbedCallback = std::function<void(absl::StatusOr<v1::EmbedResponse>)>;

// The one path from a request in text to the engine and back, whichever API it
// came by. Thread-safe.
//
// Errors are InvalidArgument if a request can never be served, NotFound for an
// unknown model, Aborted if an update ends it, ResourceExhausted if a queue is
// full, FailedPrecondition if a stream cannot be resumed as it began, and
// Unavailable if the cluster is not ready or loses a worker.
class Frontend {
 public:
  // The first three must outlive the frontend.
  static absl::StatusOr<std::unique_ptr<Frontend>> Create(
      const weights::ServedModel& model, engine::Engine& engine,
      metrics::Metrics& metrics, FrontendOptions options, AccessPolicy access);
  // Stops the engine, and finishes all sinks.
  ~Frontend();

  // Returns at once, though `sink` may have been finished by then. The prompt
  // is rendered and tokenized on the frontend's own threads, and the output
  // detokenized and parsed. A constraint is compiled before the sink starts, so
  // one that is refused goes straight to Finish.
  CancelFunction Generate(v1::GenerateRequest request,
                          std::shared_ptr<ResponseSink> sink,
                          Tenant tenant = Tenant::kAnonymous);

  // The same for each of `prompts`, at least one, in place of the prompt of
  // `settings`. They must fit an empty queue together, and run with the same
  // weights. A chat comes alone. A refusal is logged once, and finishes all
  // sinks.
  CancelFunction GenerateAll(v1::GenerateRequest settings,
                             std::vector<Prompt> prompts,
                             std::vector<std::shared_ptr<ResponseSink>> sinks,
                             Tenant tenant);

  // Returns at once, though `done` may have been called by then. It gets
  // Cancelled if the request is stopped first. The frontend logs the request,
  // and counts it in the metrics.
  CancelFunction Embed(v1::EmbedRequest request, EmbedCallback done,
                       Tenant tenant = Tenant::kAnonymous);

  // These two take time in proportion to their input, on the caller's thread.
  // They need no workers, and the context length does not bound them.
  absl::StatusOr<std::vector<int32_t>> Tokenize(const Prompt& prompt) const;
  absl::StatusOr<std::string> Detokenize(std::span<const int32_t> ids,
                                         bool skip_special_tokens) const;

  // The adapter that a request's `model` means, or nothing for the model
  // itself.
  absl::StatusOr<std::string> AdapterNamed(const std::string& model) const;

  v1::ModelInfo Info() const;
  const FrontendOptions& options() const { return options_; }
  const weights::ServedModel& model() const { return model_; }
  const AccessPolicy& access() const { return access_; }
  metrics::Metrics& metrics() { return metrics_; }

  // Prometheus text. Waits briefly for the engine, so not for a sink to call.
  std::string RenderMetrics();

 private:
  struct Batch;

  Frontend(const weights::ServedModel& model, engine::Engine& engine,
           metrics::Metrics& metrics, FrontendOptions options,
           AccessPolicy access, std::unique_ptr<PromptEncoder> encoder);

  uint64_t SeedOf(const v1::GenerateRequest& request);
  std::string IdOf(const std::string& request_id);
  // Each of these goes on to the next, on another thread if it has to wait.
  absl::Status Encode(const std::shared_ptr<Batch>& batch);
  absl::Status Compile(Batch& batch);
  absl::Status Submit(Batch& batch);
  absl::Status SubmitInputs(const v1::EmbedRequest& request, Tenant tenant,
                            Embedding& embedding);

  const weights::ServedModel& model_;
  engine::Engine& engine_;
  metrics::Metrics& metrics_;
  const FrontendOptions options_;
  const AccessPolicy access_;
  const std::unique_ptr<const PromptEncoder> encoder_;
  std::unique_ptr<grammar::GrammarCache> grammars_;
  std::atomic<uint64_t> next_seed_;
  std::atomic<uint64_t> next_id_;
  // Declared last, since they run their remaining tasks when destroyed.
  // Prompts are encoded on the pools. All output of a request passes one of the
  // output threads, and so keeps its order.
  std::array<Executor, kSizeClasses> output_threads_;
  Executor compilers_;  // Where requests wait for new grammars.
  std::array<Executor, kSizeClasses> pools_;
};

}  // namespace anyshard::frontend

#endif  // ANYSHARD_COORDINATOR_FRONTEND_FRONTEND_H_
