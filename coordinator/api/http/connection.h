#ifndef ANYSHARD_COORDINATOR_API_HTTP_CONNECTION_H_
#define ANYSHARD_COORDINATOR_API_HTTP_CONNECTION_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <unordered_set>
#include <utility>

#include "absl/strings/string_view.h"
#include "common/base/clock.h"
#include "coordinator/api/http/byte_stream.h"
#include "coordinator/api/http/http_server.h"
#include "coordinator/api/http/request_parser.h"

namespace anyshard::api {

class HttpConnection;

// The server's threads. Any thread may post, even after the server has gone:
// the task is then dropped.
class HttpThreads {
 public:
  virtual ~HttpThreads() = default;
  virtual void PostToLoop(std::function<void()> task) = 0;
  virtual void PostToPool(int64_t bytes, std::function<void()> task) = 0;
};

// What a server's connections share. Other threads only post.
struct HttpSite {
  HttpOptions options;
  std::unique_ptr<HttpHandler> handler;
  std::shared_ptr<HttpThreads> threads;
  std::unordered_set<std::shared_ptr<HttpConnection>> connections;
  int64_t body_bytes = 0;
  bool listens_on_loopback = false;
};

// One client, whose requests are answered in turn. For the loop alone.
class HttpConnection : public std::enable_shared_from_this<HttpConnection> {
 public:
  // A `surplus` client is only told that the server is full.
  HttpConnection(HttpSite& site, std::unique_ptr<ByteStream> stream,
                 bool surplus)
      : site_(site),
        limits_(site.options.limits),
        stream_(std::move(stream)),
        surplus_(surplus) {}

  void ReadRequest();
  // Keeps the time limits. One timer for all is cheaper than one for each
  // write.
  void Sweep(TimePoint now);
  // Takes it out of the site.
  void Close();

  bool IsAnswering(uint64_t turn) const {
    return phase_ == Phase::kAnswering && turn == turn_;
  }
  bool OwesReply() const {
    return phase_ == Phase::kAnswering || phase_ == Phase::kAnswered;
  }
  void SetRequestId(const std::string& id) {
    common_headers_.back().second = request_.id = id;
  }
  void Reply(const HttpResponse& response);
  void BeginStream(const HttpResponse& start, std::string heartbeat);
  void Send(absl::string_view data, bool last);
  void OnAbandon(std::function<void()> callback) {
    on_abandon_ = std::move(callback);
  }

 private:
  enum class Phase {
    kHead,
    kBody,
    kAnswering,
    kAnswered,  // The rest of the reply is being written.
    kLingering,
    kClosed,
  };

  void Parse();
  void OnHead();
  void Dispatch();
  void Refuse(int status, absl::string_view message);
  void CountBodyAs(int64_t bytes);

  void QueueHead(const HttpResponse& response, absl::string_view framing);
  void Answered();
  void Flush();
  void Write();
  void Linger();

  HttpSite& site_;
  const HttpLimits& limits_;
  const std::unique_ptr<ByteStream> stream_;
  const bool surplus_;
  Phase phase_ = Phase::kHead;
  uint64_t turn_ = 0;
  TimePoint progress_;  // When anything last moved.

  RequestParser parser_;
  HttpRequest request_;     // Once it is dispatched, only method, path and id.
  int64_t body_bytes_ = 0;  // This connection's share of the site's.
  bool http11_ = true;
  bool head_only_ = false;
  bool keep_alive_ = false;
  bool pipelined_ = false;  // The next request is waiting in the socket.

  HttpHeaders common_headers_;  // The last is the request's id.
  std::string heartbeat_;
  std::function<void()> on_abandon_;
  std::string writing_;  // Empty unless a write is under way.
  size_t written_ = 0;
  std::string backlog_;
};

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_HTTP_CONNECTION_H_
