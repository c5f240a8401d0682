#include <algorithm>
#include <iostream>
#include <utility>
#include <variant>

#include "cli/local/local_cluster.h"
#include "cli/options.h"
#include "common/base/queue.h"
#include "common/base/status.h"

namespace anyshard::cli {
namespace {

constexpr int kDefaultMaxTokens = 64;

// Hands the output to the main thread, which may block on a slow pipe.
struct QueueSink final : frontend::ResponseSink {
  void Write(v1::GenerateResponse response) override {
    events.Push(std::move(*response.mutable_text()));
  }
  void Finish(absl::Status status) override { events.Push(std::move(status)); }

  Queue<std::variant<std::string, absl::Status>> events;
};

}  // namespace

absl::Status GenerateCommand(const Options& options) {
  ASSIGN_OR_RETURN(const weights::ServedModel model,
                   OpenForLocalUse(options, weights::Needs::kText));
  RETURN_IF_ERROR(model.tokenizer.status());
  v1::GenerateRequest request = options.request;
  ASSIGN_OR_RETURN(const std::vector<int32_t> prompt,
                   (*model.tokenizer)->Encode(request.prompt().text(), true));
  ASSIGN_OR_RETURN(const std::unique_ptr<LocalCluster> cluster,
                   LocalCluster::Private(model, options));
  ASSIGN_OR_RETURN(const v1::Capacity capacity,
                   cluster->coordinator().engine().Capacity());
  if (!request.has_max_tokens() &&
      std::ssize(prompt) + kDefaultMaxTokens <= capacity.context_tokens())
    request.set_max_tokens(kDefaultMaxTokens);

  const auto sink = std::make_shared<QueueSink>();
  cluster->coordinator().frontend().Generate(std::move(request), sink);
  for (bool printed = false;; printed = true) {
    const auto event = sink->events.Pop();
    if (const auto* status = std::get_if<absl::Status>(&event)) {
      if (printed) std::cout << '\n';
      return *status;
    }
    if (!(std::cout << std::get<std::string>(event) << std::flush))
      return absl::DataLossError("cannot write to standard output");
  }
}

}  // namespace anyshard::cli
