// An asynchronous HTTP/1.1 server that knows nothing of what it serves. One
// thread, the loop, does all input and output; small pools do what is slow.

#ifndef ANYSHARD_COORDINATOR_API_HTTP_HTTP_SERVER_H_
#define ANYSHARD_COORDINATOR_API_HTTP_HTTP_SERVER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "coordinator/api/http/http_options.h"
#include "coordinator/api/http/message.h"

namespace anyshard::api {

// The way back to one request's client: either one Reply, or BeginStream, any
// number of Sends and EndStream. Every call only queues its work, and may come
// from any thread. After the client or the server has gone, calls do nothing.
class HttpExchange {
 public:
  virtual ~HttpExchange() = default;

  // Replaces the reply's X-Request-Id by a result of ChooseRequestId.
  virtual void SetRequestId(std::string id) = 0;
  virtual void Reply(HttpResponse response) = 0;
  // `heartbeat` is sent in long silences, so that proxies keep the connection.
  virtual void BeginStream(HttpResponse start, std::string heartbeat) = 0;
  virtual void Send(std::string data) = 0;
  virtual void EndStream(std::string data) = 0;

  // Calls `callback` on the loop if the client hangs up, or is dropped for not
  // reading, before the reply is complete; or if the exchange is over already.
  virtual void OnAbandon(std::function<void()> callback) = 0;

  // For brief work.
  virtual void RunOnLoop(std::function<void()> task) = 0;
  // For work that may block, or that takes time in proportion to `bytes`. It
  // waits only for tasks of its size class, and is skipped if its client has
  // gone by then.
  virtual void RunOnPool(int64_t bytes, std::function<void()> task) = 0;
};

// Called on the loop, so no method may block.
class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  // Sees a request before its body is read, and may answer it at once.
  virtual std::optional<HttpResponse> Screen(const HttpRequest& head) = 0;
  // Gets the requests that Screen let through, and must answer each.
  virtual void Handle(HttpRequest request,
                      std::shared_ptr<HttpExchange> exchange) = 0;
  // Words a refusal of the server's own. `head` is empty if it could not be
  // read.
  virtual HttpResponse Refusal(const HttpRequest& head, int status,
                               absl::string_view message) = 0;
  // Told of each reply as it begins. `head` has only method, path and id, and
  // none of them if the request could not be read.
  virtual void OnReply(const HttpRequest& head, const HttpResponse& reply) = 0;
  // If so, the server keeps foreign web pages out.
  virtual bool AdmitsAnyone() const = 0;
};

class HttpServer {
 public:
  // Returns once it listens. Raises the process's limit on open files.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(
      HttpOptions options, std::unique_ptr<HttpHandler> handler);
  // Stops listening, and gives the replies that are due two seconds to be
  // written. Then abandons the rest, and waits for the tasks that are running.
  virtual ~HttpServer() = default;

  virtual int port() const = 0;
};

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_HTTP_HTTP_SERVER_H_
