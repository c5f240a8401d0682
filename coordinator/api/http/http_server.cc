#include "coordinator/api/http/http_server.h"

#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ip/v6_only.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <csignal>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/base/executor.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/net/tls.h"
#include "coordinator/api/http/connection.h"
#include "coordinator/api/http/socket_stream.h"
#include "coordinator/frontend/size_class.h"

namespace anyshard::api {
namespace {

namespace asio = boost::asio;
using Tcp = asio::ip::tcp;
using ErrorCode = boost::system::error_code;

using Pools = std::array<Executor, frontend::kSizeClasses>;

// Descriptors left to gRPC and files, and to clients that are being told that
// the server is full.
constexpr int64_t kOtherDescriptors = 256;
constexpr int64_t kSurplusConnections = 128;
constexpr std::chrono::seconds kSweepInterval{1};
constexpr std::chrono::seconds kStopGrace{2};
constexpr std::chrono::milliseconds kStopInterval{10};

// Returns how many files the process may now have open.
int64_t RaiseDescriptorLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit raised{limit.rlim_max, limit.rlim_max};
  if (setrlimit(RLIMIT_NOFILE, &raised) == 0) limit = raised;
  return static_cast<int64_t>(std::min<rlim_t>(limit.rlim_cur, 1 << 30));
}

void BlockSigpipe() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

// Lets exchanges outlive the server: once it is shut, tasks are dropped.
class Gate final : public HttpThreads {
 public:
  Gate(asio::io_context& loop, Pools& pools) : loop_(loop), pools_(pools) {}

  void PostToLoop(std::function<void()> task) override {
    const std::lock_guard lock(mutex_);
    if (open_) asio::post(loop_, std::move(task));
  }
  void PostToPool(int64_t bytes, std::function<void()> task) override {
    const std::lock_guard lock(mutex_);
    if (!open_) return;
    pools_[frontend::SizeClassOf(bytes)].Post([this, task = std::move(task)] {
      if (open_) task();
    });
  }
  void Shut() {
    const std::lock_guard lock(mutex_);
    open_ = false;
  }

 private:
  asio::io_context& loop_;
  Pools& pools_;
  std::mutex mutex_;
  std::atomic<bool> open_ = true;
};

class Server final : public HttpServer {
 public:
  Server(HttpOptions options, std::unique_ptr<HttpHandler> handler)
      : site_{.options = std::move(options), .handler = std::move(handler)} {
    site_.threads = gate_;
  }

  ~Server() override {
    if (loop_thread_.joinable()) {
      asio::post(loop_, [this] {
        ErrorCode ignored;
        acceptor_.close(ignored);
        WindDown(Clock::now() + kStopGrace);
      });
      loop_thread_.join();
    }
    gate_->Shut();
    for (Executor& pool : pools_) pool.Stop();
    for (const auto& connection : Snapshot()) connection->Close();
  }

  absl::Status Listen() {
    RETURN_IF_ERROR(RenewTls());
    if (const ErrorCode error = Bind()) {
      return absl::UnavailableError(absl::StrFormat(
          "cannot listen on port %d of %s: %s; %s", site_.options.port,
          site_.options.host, error.message(),
          error == asio::error::address_in_use ||
                  error == asio::error::access_denied
              ? "choose another --port"
              : "check --host"));
    }
    int64_t& connections = site_.options.limits.connections;
    connections = std::clamp<int64_t>(
        RaiseDescriptorLimit() - kOtherDescriptors - kSurplusConnections, 1,
        connections);
    Sweep();
    loop_thread_ = std::thread([this] {
      BlockSigpipe();
      loop_.run();
    });
    return absl::OkStatus();
  }

  int port() const override { return port_; }

 private:
  absl::Status RenewTls() {
    if (site_.options.tls == nullptr) return absl::OkStatus();
    std::shared_ptr<const net::TlsPem> pem = site_.options.tls->Current();
    if (pem == pem_) return absl::OkStatus();
    ASSIGN_OR_RETURN(tls_, net::NewSslContext({.certificate = pem->certificate,
                                               .key = pem->key}));
    pem_ = std::move(pem);
    return absl::OkStatus();
  }

  // Stops the loop once no client is owed anything, or at `deadline`.
  void WindDown(TimePoint deadline) {
    for (const auto& connection : Snapshot()) {
      if (!connection->OwesReply()) connection->Close();
    }
    if (site_.connections.empty() || Clock::now() >= deadline)
      return loop_.stop();
    stop_timer_.expires_after(kStopInterval);
    stop_timer_.async_wait(
        [this, deadline](ErrorCode /*error*/) { WindDown(deadline); });
  }

  ErrorCode Bind() {
    const std::string host(
        absl::StripSuffix(absl::StripPrefix(site_.options.host, "["), "]"));
    ErrorCode error;
    const auto found = Tcp::resolver(loop_).resolve(
        host, absl::StrCat(site_.options.port), Tcp::resolver::passive, error);
    if (error) return error;
    // Of a name such as localhost, every client tries the IPv4 address.
    Tcp::endpoint endpoint = *found.begin();
    for (const auto& entry : found) {
      if (!endpoint.address().is_v4()) endpoint = entry;
    }
    site_.listens_on_loopback = endpoint.address().is_loopback();
    acceptor_.open(endpoint.protocol(), error);
    if (!error) acceptor_.set_option(Tcp::acceptor::reuse_address(true), error);
    if (!error && endpoint.address().is_v6())
      acceptor_.set_option(asio::ip::v6_only(false), error);
    if (!error) acceptor_.bind(endpoint, error);
    if (!error) acceptor_.listen(Tcp::acceptor::max_listen_connections, error);
    if (!error) port_ = acceptor_.local_endpoint(error).port();
    return error;
  }

  // Pauses until the next sweep when descriptors are short.
  void Accept() {
    const int64_t limit = site_.options.limits.connections;
    accepting_ = std::ssize(site_.connections) < limit + kSurplusConnections;
    if (!accepting_) return;
    acceptor_.async_accept([this, limit](ErrorCode error, Tcp::socket socket) {
      if (!acceptor_.is_open()) return;
      if (error) {
        LogWarning("cannot accept an HTTP connection: %s", error.message());
        accepting_ = false;
        return;
      }
      // Should this fail, the earlier certificate serves on.
      RenewTls().IgnoreError();
      socket.set_option(Tcp::no_delay(true), error);
      const auto connection = std::make_shared<HttpConnection>(
          site_, MakeSocketStream(std::move(socket), tls_),
          std::ssize(site_.connections) >= limit);
      site_.connections.insert(connection);
      connection->ReadRequest();
      Accept();
    });
  }

  void Sweep() {
    const TimePoint now = Clock::now();
    for (const auto& connection : Snapshot()) connection->Sweep(now);
    if (!accepting_) Accept();
    timer_.expires_after(std::min<Clock::duration>(
        kSweepInterval, site_.options.limits.idle / 4));
    timer_.async_wait([this](ErrorCode error) {
      if (!error) Sweep();
    });
  }

  // Closing a connection takes it out of the set.
  std::vector<std::shared_ptr<HttpConnection>> Snapshot() const {
    return {site_.connections.begin(), site_.connections.end()};
  }

  HttpSite site_;
  // No hint of a single thread: it would let other threads' posts overtake the
  // loop's own.
  asio::io_context loop_;
  Pools pools_ = {Executor(4), Executor(2), Executor(2)};
  const std::shared_ptr<Gate> gate_ = std::make_shared<Gate>(loop_, pools_);
  std::shared_ptr<const net::TlsPem> pem_;  // What `tls_` was made from.
  net::SslContext tls_;
  Tcp::acceptor acceptor_{loop_};
  asio::steady_timer timer_{loop_};
  asio::steady_timer stop_timer_{loop_};
  bool accepting_ = false;
  int port_ = 0;
  std::thread loop_thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(
    HttpOptions options, std::unique_ptr<HttpHandler> handler) {
  auto server =
      std::make_unique<Server>(std::move(options), std::move(handler));
  RETURN_IF_ERROR(server->Listen());
  return server;
}

}  // namespace anyshard::api
