#include "coordinator/api/dialect/completion.h"

#include <mutex>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"

namespace anyshard::api {
namespace {

constexpr int64_t kMaxWholeReplyBytes = 256 * kMiB;
// A reply that is not streamed wakes the loop once for this many tokens.
constexpr size_t kResponsesPerWake = 64;
// More tokens than this at once, as in a scored prompt, are written on the
// pool.
constexpr int64_t kMaxTokensOnLoop = 256;
// Roughly what a token with its scores adds to a reply.
constexpr int64_t kBytesPerToken = 64;

// The frontend leaves news in a mailbox, and one task at a time, on the loop or
// the pool, turns it into the reply.
class Completion : public std::enable_shared_from_this<Completion> {
 public:
  Completion(std::unique_ptr<ReplyWriter> writer, int prompts,
             std::shared_ptr<HttpExchange> exchange)
      : exchange_(std::move(exchange)),
        stream_(writer->streamed()),
        unstarted_(prompts),
        unfinished_(prompts),
        writer_(std::move(writer)),
        events_(stream_ ? writer_->Begin() : "") {}

  // These five are thread-safe.
  void Started() {
    Deliver(stream_, [](News& news) { ++news.started; });
  }
  void Wrote(int prompt, v1::GenerateResponse response) {
    Deliver(stream_, [&](News& news) {
      news.tokens += response.token_ids_size() +
                     response.prompt_token_ids_size() +
                     response.prompt_logprobs_size();
      news.responses.emplace_back(prompt, std::move(response));
    });
  }
  void Finished(const absl::Status& status) {
    Deliver(/*urgent=*/true, [&](News& news) {
      ++news.finished;
      news.status.Update(status);
    });
  }

  // Calls `cancel` if the completion is cancelled, or has been.
  void Adopt(const frontend::CancelFunction& cancel) {
    std::unique_lock lock(mutex_);
    if (!cancelled_) {
      cancel_ = cancel;
      return;
    }
    lock.unlock();
    cancel();
  }
  void Cancel() {
    if (const frontend::CancelFunction cancel = TakeCancel()) cancel();
  }

 private:
  struct News {
    int started = 0;
    int finished = 0;
    absl::Status status;
    std::vector<std::pair<int, v1::GenerateResponse>> responses;
    int64_t tokens = 0;
    bool due = false;
  };

  frontend::CancelFunction TakeCancel() {
    const std::lock_guard lock(mutex_);
    cancelled_ = true;
    return std::exchange(cancel_, nullptr);
  }

  template <typename Edit>
  void Deliver(bool urgent, Edit edit) {
    {
      const std::lock_guard lock(mutex_);
      if (cancelled_) return;
      edit(news_);
      news_.due |= urgent || news_.responses.size() >= kResponsesPerWake ||
                   news_.tokens > kMaxTokensOnLoop;
      if (!news_.due || std::exchange(draining_, true)) return;
    }
    exchange_->RunOnLoop([self = shared_from_this()] { self->Drain(); });
  }

  void Drain() {
    std::unique_lock lock(mutex_);
    News news = std::exchange(news_, {});
    lock.unlock();
    const bool ends_long_reply =
        news.finished == unfinished_ && writer_->held_bytes() > 64 * kKiB;
    if (news.tokens <= kMaxTokensOnLoop && !ends_long_reply)
      return Process(news);
    const int64_t bytes = news.tokens * kBytesPerToken +
                          (ends_long_reply ? writer_->held_bytes() : 0);
    exchange_->RunOnPool(bytes,
                         [self = shared_from_this(), news = std::move(news)] {
                           self->Process(news);
                         });
  }

  // Once the reply is complete `draining_` stays set, so nothing runs again.
  void Process(const News& news) {
    unstarted_ -= news.started;
    unfinished_ -= news.finished;
    for (const auto& [prompt, response] : news.responses) {
      writer_->Add(prompt, response, events_);
      if (writer_->held_bytes() <= kMaxWholeReplyBytes) continue;
      return Fail(absl::InvalidArgumentError(absl::StrFormat(
                      "the reply exceeds the limit of %d bytes: "
                      "stream it, or ask for less",
                      kMaxWholeReplyBytes)),
                  /*on_record=*/false);
    }
    // Until every prompt is accepted, a refusal can have its status code.
    if (stream_ && unstarted_ == 0 && !std::exchange(streaming_, true)) {
      exchange_->BeginStream({.content_type = "text/event-stream",
                              .headers = {{"Cache-Control", "no-cache"},
                                          {"X-Accel-Buffering", "no"}}},
                             ": keep-alive\n\n");
    }
    if (!news.status.ok()) return Fail(news.status, /*on_record=*/true);
    if (unfinished_ == 0) {
      TakeCancel();  // It may own the sinks, which own this.
      return stream_ ? exchange_->EndStream(events_ + writer_->Finish())
                     : exchange_->Reply({.body = writer_->Finish()});
    }
    if (streaming_ && !events_.empty())
      exchange_->Send(std::exchange(events_, {}));
    {
      const std::lock_guard lock(mutex_);
      draining_ = news_.due;
      if (!draining_) return;
    }
    exchange_->RunOnLoop([self = shared_from_this()] { self->Drain(); });
  }

  // The frontend counts and logs the failures that it reports.
  void Fail(const absl::Status& error, bool on_record) {
    Cancel();
    if (streaming_)
      return exchange_->EndStream(events_ + writer_->Abort(error));
    HttpResponse response = ErrorResponse(error, writer_->error_shape());
    if (on_record) response.refusal.clear();
    exchange_->Reply(std::move(response));
  }

  const std::shared_ptr<HttpExchange> exchange_;
  const bool stream_;

  std::mutex mutex_;
  News news_;
  bool draining_ = false;
  bool cancelled_ = false;
  frontend::CancelFunction cancel_;

  // For the task that drains.
  int unstarted_;
  int unfinished_;
  bool streaming_ = false;
  const std::unique_ptr<ReplyWriter> writer_;
  std::string events_;
};

class PromptSink final : public frontend::ResponseSink {
 public:
  PromptSink(std::shared_ptr<Completion> completion, int prompt)
      : completion_(std::move(completion)), prompt_(prompt) {}

  void Start() override { completion_->Started(); }
  void Write(v1::GenerateResponse response) override {
    completion_->Wrote(prompt_, std::move(response));
  }
  void Finish(absl::Status status) override { completion_->Finished(status); }

 private:
  const std::shared_ptr<Completion> completion_;
  const int prompt_;
};

}  // namespace

void StartCompletion(frontend::Frontend& frontend, GenerateCall call,
                     frontend::Tenant tenant,
                     std::unique_ptr<ReplyWriter> writer,
                     std::shared_ptr<HttpExchange> exchange) {
  HttpExchange& client = *exchange;
  const int prompts = static_cast<int>(call.prompts.size());
  const auto completion = std::make_shared<Completion>(
      std::move(writer), prompts, std::move(exchange));
  client.OnAbandon([completion] { completion->Cancel(); });
  std::vector<std::shared_ptr<frontend::ResponseSink>> sinks(prompts);
  for (int i = 0; i < prompts; ++i)
    sinks[i] = std::make_shared<PromptSink>(completion, i);
  completion->Adopt(frontend.GenerateAll(std::move(call.settings),
                                         std::move(call.prompts),
                                         std::move(sinks), tenant));
}

}  // namespace anyshard::api
