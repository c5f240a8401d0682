#include "coordinator/api/http/connection.h"

#include <chrono>
#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "common/base/log.h"
#include "common/base/units.h"
#include "coordinator/api/http/browser_guard.h"

namespace anyshard::api {
namespace {

constexpr std::chrono::seconds kLinger{10};

class Exchange final : public HttpExchange {
 public:
  Exchange(std::shared_ptr<HttpThreads> threads,
           std::weak_ptr<HttpConnection> connection, uint64_t turn)
      : threads_(std::move(threads)),
        connection_(std::move(connection)),
        turn_(turn) {}

  void SetRequestId(std::string id) override {
    Visit([id = std::move(id)](HttpConnection& connection) {
      connection.SetRequestId(id);
    });
  }
  void Reply(HttpResponse response) override {
    Visit([response = std::move(response)](HttpConnection& connection) {
      connection.Reply(response);
    });
  }
  void BeginStream(HttpResponse start, std::string heartbeat) override {
    Visit([start = std::move(start),
           heartbeat = std::move(heartbeat)](HttpConnection& connection) {
      connection.BeginStream(start, heartbeat);
    });
  }
  void Send(std::string data) override {
    Visit([data = std::move(data)](HttpConnection& connection) {
      connection.Send(data, /*last=*/false);
    });
  }
  void EndStream(std::string data) override {
    Visit([data = std::move(data)](HttpConnection& connection) {
      connection.Send(data, /*last=*/true);
    });
  }
  void OnAbandon(std::function<void()> callback) override {
    RunOnLoop(
        [weak = connection_, turn = turn_, callback = std::move(callback)] {
          const std::shared_ptr<HttpConnection> connection = weak.lock();
          if (connection == nullptr || !connection->IsAnswering(turn))
            return callback();
          connection->OnAbandon(callback);
        });
  }
  void RunOnLoop(std::function<void()> task) override {
    threads_->PostToLoop(std::move(task));
  }
  // Nothing holds on to a connection that is closed.
  void RunOnPool(int64_t bytes, std::function<void()> task) override {
    threads_->PostToPool(bytes, [weak = connection_, task = std::move(task)] {
      if (!weak.expired()) task();
    });
  }

 private:
  template <typename Action>
  void Visit(Action action) {
    RunOnLoop([weak = connection_, turn = turn_, action = std::move(action)] {
      const std::shared_ptr<HttpConnection> connection = weak.lock();
      if (connection != nullptr && connection->IsAnswering(turn))
        action(*connection);
    });
  }

  const std::shared_ptr<HttpThreads> threads_;
  const std::weak_ptr<HttpConnection> connection_;
  const uint64_t turn_;
};

}  // namespace

void HttpConnection::ReadRequest() {
  phase_ = Phase::kHead;
  ++turn_;
  progress_ = Clock::now();
  request_ = {};
  common_headers_.clear();
  head_only_ = keep_alive_ = pipelined_ = false;
  parser_.BeginRequest();
  Parse();
}

// Reads on until the head, or after that the body, is complete.
void HttpConnection::Parse() {
  if (const auto fault = parser_.Parse())
    return Refuse(fault->status, fault->message);
  if (phase_ == Phase::kHead && parser_.HasHead()) return OnHead();
  if (phase_ == Phase::kBody) {
    progress_ = Clock::now();
    CountBodyAs(std::ssize(parser_.body()));
    if (body_bytes_ > 0 && site_.body_bytes > limits_.all_bodies_bytes) {
      return Refuse(503,
                    absl::StrFormat("the server holds its limit of %d bytes "
                                    "of unanswered requests",
                                    limits_.all_bodies_bytes));
    }
    if (parser_.IsComplete()) return Dispatch();
  }
  stream_->ReadSome(parser_.Room(), [self = shared_from_this()](size_t bytes) {
    if (bytes == 0 || self->phase_ == Phase::kClosed) return self->Close();
    self->parser_.Received(bytes);
    self->Parse();
  });
}

void HttpConnection::OnHead() {
  request_ = parser_.Head();
  request_.over_loopback = stream_->IsOverLoopback();
  request_.id = ChooseRequestId(request_.Header("X-Request-Id"));
  common_headers_ = CorsHeaders(request_, site_.options.allowed_origins);
  common_headers_.emplace_back("X-Request-Id", request_.id);
  http11_ = parser_.IsHttp11();
  head_only_ = request_.method == "HEAD";

  if (stream_->state() == ByteStream::State::kLacksTls)
    return Refuse(400, "this port takes only TLS: write https:// for http://");
  if (surplus_) {
    return Refuse(503, absl::StrFormat("the server has reached its limit of %d "
                                       "connections",
                                       limits_.connections));
  }
  if (const auto fault = parser_.CheckEncoding())
    return Refuse(fault->status, fault->message);
  // An answer given before the body is read has to end the connection.
  keep_alive_ = parser_.IsComplete() && parser_.KeepsAlive();
  if (site_.handler->AdmitsAnyone()) {
    const absl::Status welcome =
        CheckCaller(request_, site_.options, site_.listens_on_loopback);
    if (!welcome.ok())
      return Reply(site_.handler->Refusal(request_, 403, welcome.message()));
  }
  if (IsPreflight(request_) && !site_.options.allowed_origins.empty())
    return Reply({.content_type = "text/plain"});
  if (std::optional<HttpResponse> answer = site_.handler->Screen(request_))
    return Reply(*answer);
  if (parser_.IsComplete()) return Dispatch();

  if (const auto fault = parser_.BeginBody(limits_.body_bytes))
    return Refuse(fault->status, fault->message);
  phase_ = Phase::kBody;
  if (http11_ &&
      absl::EqualsIgnoreCase(request_.Header("Expect"), "100-continue")) {
    backlog_ = "HTTP/1.1 100 Continue\r\n\r\n";
    Flush();
  }
  Parse();
}

void HttpConnection::Dispatch() {
  phase_ = Phase::kAnswering;
  keep_alive_ = parser_.KeepsAlive();
  request_.body = std::move(parser_.body());
  stream_->AwaitInput([self = shared_from_this(), turn = turn_] {
    if (!self->IsAnswering(turn)) return;
    if (self->stream_->PeerHasLeft()) return self->Close();
    self->pipelined_ = true;
  });
  HttpRequest head{
      .method = request_.method, .path = request_.path, .id = request_.id};
  site_.handler->Handle(
      std::exchange(request_, std::move(head)),
      std::make_shared<Exchange>(site_.threads, weak_from_this(), turn_));
}

void HttpConnection::Refuse(int status, absl::string_view message) {
  keep_alive_ = false;
  Reply(site_.handler->Refusal(request_, status, message));
}

void HttpConnection::CountBodyAs(int64_t bytes) {
  site_.body_bytes += bytes - std::exchange(body_bytes_, bytes);
}

void HttpConnection::Reply(const HttpResponse& response) {
  QueueHead(response,
            absl::StrCat("Content-Length: ", response.body.size(), "\r\n"));
  if (!head_only_) backlog_ += response.body;
  Answered();
}

void HttpConnection::BeginStream(const HttpResponse& start,
                                 std::string heartbeat) {
  // HTTP/1.0 has no chunks: the stream ends with the connection.
  keep_alive_ &= http11_;
  QueueHead(start, http11_ ? "Transfer-Encoding: chunked\r\n" : "");
  heartbeat_ = std::move(heartbeat);
  Send(start.body, /*last=*/false);
}

void HttpConnection::Send(absl::string_view data, bool last) {
  if (std::ssize(backlog_) > limits_.backlog_bytes) {
    LogWarning("request %s is cancelled: its client has fallen %s behind",
               common_headers_.back().second,
               FormatBytes(std::ssize(backlog_)));
    return Close();
  }
  if (!http11_) {
    absl::StrAppend(&backlog_, data);
  } else if (!data.empty()) {
    absl::StrAppend(&backlog_, absl::Hex(data.size()), "\r\n", data, "\r\n");
  }
  if (!last) return Flush();
  if (http11_) backlog_ += "0\r\n\r\n";
  Answered();
}

void HttpConnection::QueueHead(const HttpResponse& response,
                               absl::string_view framing) {
  site_.handler->OnReply(request_, response);
  parser_.EndRequest();
  CountBodyAs(0);
  absl::StrAppendFormat(
      &backlog_,
      "HTTP/1.1 %d %s\r\nDate: %s\r\nContent-Type: %s\r\nConnection: %s\r\n%s",
      response.status, ReasonPhrase(response.status),
      absl::FormatTime("%a, %d %b %Y %H:%M:%S GMT", absl::Now(),
                       absl::UTCTimeZone()),
      response.content_type, keep_alive_ ? "keep-alive" : "close", framing);
  for (const HttpHeaders* headers :
       {&response.headers, &std::as_const(common_headers_)}) {
    for (const auto& [name, value] : *headers)
      absl::StrAppend(&backlog_, name, ": ", value, "\r\n");
  }
  backlog_ += "\r\n";
}

void HttpConnection::Answered() {
  phase_ = Phase::kAnswered;
  on_abandon_ = nullptr;
  heartbeat_.clear();
  Flush();
}

void HttpConnection::Flush() {
  if (!writing_.empty()) return;
  if (!backlog_.empty()) {
    writing_.swap(backlog_);
    written_ = 0;
    return Write();
  }
  if (phase_ != Phase::kAnswered) return;
  writing_.shrink_to_fit();
  backlog_.shrink_to_fit();
  stream_->Cancel();  // The wait for a hang-up.
  if (keep_alive_) return ReadRequest();
  phase_ = Phase::kLingering;
  stream_->EndOutput([self = shared_from_this()] { self->Linger(); });
}

void HttpConnection::Write() {
  progress_ = Clock::now();
  stream_->WriteSome(absl::string_view(writing_).substr(written_),
                     [this, self = shared_from_this()](size_t bytes) {
                       if (bytes == 0 || phase_ == Phase::kClosed)
                         return Close();
                       written_ += bytes;
                       if (written_ < writing_.size()) return Write();
                       writing_.clear();
                       Flush();
                     });
}

// Closing with input unread would reset the connection, and a client that is
// still sending would never see its refusal.
void HttpConnection::Linger() {
  stream_->ReadSome(parser_.Discard(),
                    [self = shared_from_this()](size_t bytes) {
                      bytes == 0 ? self->Close() : self->Linger();
                    });
}

void HttpConnection::Sweep(TimePoint now) {
  const Clock::duration quiet = now - progress_;
  if (phase_ == Phase::kAnswering) {
    if (pipelined_ && stream_->PeerHasLeft()) return Close();
    if (writing_.empty()) {  // It is the client who waits.
      if (!heartbeat_.empty() && quiet >= limits_.silence)
        Send(heartbeat_, /*last=*/false);
      return;
    }
  }
  const bool shaking_hands =
      stream_->state() == ByteStream::State::kShakingHands;
  if (quiet >= limits_.idle || (shaking_hands && quiet >= limits_.handshake) ||
      ((phase_ == Phase::kLingering || surplus_) && quiet >= kLinger))
    Close();
}

void HttpConnection::Close() {
  if (std::exchange(phase_, Phase::kClosed) == Phase::kClosed) return;
  stream_->Close();
  CountBodyAs(0);
  if (const auto callback = std::exchange(on_abandon_, nullptr)) callback();
  site_.connections.erase(shared_from_this());
}

}  // namespace anyshard::api
