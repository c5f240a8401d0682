// The server's limits, made small enough to reach. The protocol itself is
// tested from Python.

#include "coordinator/api/http/http_server.h"

#include <netinet/in.h>
#include <openssl/pem.h>
#include <openssl/x509.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/queue.h"
#include "common/base/status.h"
#include "common/net/tls.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/temp_dir.h"

namespace anyshard::api {
namespace {

using std::chrono_literals::operator""ms;
using ::testing::AllOf;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::StartsWith;

using Exchanges = Queue<std::shared_ptr<HttpExchange>>;

constexpr absl::string_view kGet = "GET / HTTP/1.1\r\n\r\n";

// Leaves the answers to the test.
class Relay final : public HttpHandler {
 public:
  explicit Relay(Exchanges& exchanges) : exchanges_(exchanges) {}

  std::optional<HttpResponse> Screen(const HttpRequest& /*head*/) override {
    return std::nullopt;
  }
  void Handle(HttpRequest /*request*/,
              std::shared_ptr<HttpExchange> exchange) override {
    exchanges_.Push(std::move(exchange));
  }
  HttpResponse Refusal(const HttpRequest& /*head*/, int status,
                       absl::string_view message) override {
    return {.status = status, .body = std::string(message)};
  }
  void OnReply(const HttpRequest& /*head*/,
               const HttpResponse& /*reply*/) override {}
  bool AdmitsAnyone() const override { return true; }

 private:
  Exchanges& exchanges_;
};

class Client {
 public:
  Client(const HttpServer& server, absl::string_view request)
      : socket_(socket(AF_INET, SOCK_STREAM, 0)) {
    const sockaddr_in address{.sin_family = AF_INET,
                              .sin_port = htons(server.port()),
                              .sin_addr = {htonl(INADDR_LOOPBACK)}};
    ANYSHARD_CHECK(connect(socket_, reinterpret_cast<const sockaddr*>(&address),
                           sizeof(address)) == 0);
    Send(request);
  }
  ~Client() { close(socket_); }

  void Send(absl::string_view bytes) const {
    EXPECT_EQ(send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL),
              std::ssize(bytes));
  }

  // Reads until `end` has come, or by default until the server closes.
  std::string Read(absl::string_view end = "") const {
    std::string text;
    char buffer[65536];
    while (end.empty() || !absl::StrContains(text, end)) {
      const ssize_t count = read(socket_, buffer, sizeof(buffer));
      if (count <= 0) break;
      text.append(buffer, count);
    }
    return text;
  }

 private:
  const int socket_;
};

// A key and a certificate that it has signed itself, in one file.
std::shared_ptr<net::ServerTls> SelfSigned(const std::string& path) {
  EVP_PKEY* const key = EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256");
  X509* const certificate = X509_new();
  X509_gmtime_adj(X509_getm_notBefore(certificate), 0);
  X509_gmtime_adj(X509_getm_notAfter(certificate), 3600);
  X509_set_pubkey(certificate, key);
  X509_sign(certificate, key, EVP_sha256());
  BIO* const file = BIO_new_file(path.c_str(), "w");
  PEM_write_bio_PrivateKey(file, key, nullptr, nullptr, 0, nullptr, nullptr);
  PEM_write_bio_X509(file, certificate);
  BIO_free(file);
  X509_free(certificate);
  EVP_PKEY_free(key);
  return net::ServerTls::Open({.certificate = path, .key = path}).value();
}

class HttpServerTest : public testing::Test {
 protected:
  void Start(const HttpLimits& limits,
             std::shared_ptr<net::ServerTls> tls = nullptr) {
    server_ =
        HttpServer::Start({.port = 0, .limits = limits, .tls = std::move(tls)},
                          std::make_unique<Relay>(exchanges_))
            .value();
  }

  std::shared_ptr<HttpExchange> NextWatched() {
    std::shared_ptr<HttpExchange> exchange = exchanges_.Pop();
    exchange->OnAbandon([this] { abandoned_.Push(true); });
    return exchange;
  }

  Exchanges exchanges_;
  Queue<bool> abandoned_;
  std::unique_ptr<HttpServer> server_;
};

TEST_F(HttpServerTest, ClosesOnClientsThatStall) {
  Start({.idle = 100ms});
  const Client silent(*server_, "");
  const Client in_head(*server_, "GET / HT");
  const Client in_body(*server_,
                       "POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf");
  for (const Client* client : {&silent, &in_head, &in_body})
    EXPECT_EQ(client->Read(), "");
}

TEST_F(HttpServerTest, ClosesOnHandshakesThatStall) {
  const TempDir folder;
  Start({.idle = std::chrono::hours(1), .handshake = 100ms},
        SelfSigned(folder.path() + "/both.pem"));
  const Client silent(*server_, "");
  const Client in_hello(*server_, "\x16\x03\x01");
  for (const Client* client : {&silent, &in_hello})
    EXPECT_EQ(client->Read(), "");
}

TEST_F(HttpServerTest, AnAnswerMayTakeLongerThanTheIdleLimit) {
  Start({.idle = 500ms});
  const Client patient(*server_, kGet);
  const auto exchange = exchanges_.Pop();
  EXPECT_EQ(Client(*server_, "").Read(), "");  // Lets the limit pass.
  exchange->Reply({.body = "late"});
  EXPECT_THAT(patient.Read("late"), EndsWith("\r\n\r\nlate"));
}

TEST_F(HttpServerTest, SilentStreamsGetHeartbeats) {
  Start({.silence = 1ms});
  const Client client(*server_, kGet);
  exchanges_.Pop()->BeginStream({}, "beat");
  EXPECT_THAT(client.Read("beat\r\n"), HasSubstr("\r\n\r\n4\r\nbeat\r\n"));
}

TEST_F(HttpServerTest, DropsAReaderWhoseBacklogPassesTheLimit) {
  Start({.backlog_bytes = kMiB, .idle = std::chrono::hours(1)});
  const Client client(*server_, kGet);
  const auto exchange = NextWatched();
  exchange->BeginStream({}, "");
  for (int i = 0; i < 64; ++i) exchange->Send(std::string(kMiB, 'x'));
  abandoned_.Pop();
  EXPECT_LT(std::ssize(client.Read()), 64 * kMiB);
}

TEST_F(HttpServerTest, DropsAReaderThatMakesNoProgress) {
  Start({.idle = 500ms});
  const Client client(*server_, kGet);
  NextWatched()->BeginStream({.body = std::string(64 * kMiB, 'x')}, "");
  abandoned_.Pop();
  EXPECT_LT(std::ssize(client.Read()), 64 * kMiB);
}

TEST_F(HttpServerTest, SeesAHangUpBehindAPipelinedRequest) {
  Start({});
  {
    const Client client(*server_, kGet);
    NextWatched();
    client.Send(kGet);
    // A round trip on another connection, so that the loop has seen that.
    EXPECT_THAT(Client(*server_, "?\r\n\r\n").Read(),
                StartsWith("HTTP/1.1 400"));
  }
  EXPECT_TRUE(abandoned_.Pop());
}

TEST_F(HttpServerTest, RefusesConnectionsBeyondTheLimit) {
  Start({.connections = 1});
  const Client first(*server_, kGet);
  const auto exchange = exchanges_.Pop();
  EXPECT_THAT(Client(*server_, kGet).Read(),
              AllOf(StartsWith("HTTP/1.1 503"), HasSubstr("limit of 1 conn")));
  exchange->Reply({.body = "served"});
  EXPECT_THAT(first.Read("served"), StartsWith("HTTP/1.1 200"));
}

TEST_F(HttpServerTest, BoundsTheBodiesOfAllUnansweredRequests) {
  Start({.all_bodies_bytes = 15});
  const std::string post =
      "POST / HTTP/1.1\r\nContent-Length: 10\r\n\r\n0123456789";
  const Client first(*server_, post);
  const auto exchange = exchanges_.Pop();
  EXPECT_THAT(Client(*server_, post).Read(),
              AllOf(StartsWith("HTTP/1.1 503"), HasSubstr("15 bytes")));
  exchange->Reply({.body = "one"});
  first.Read("one");
  first.Send(post);
  exchanges_.Pop()->Reply({.body = "two"});
  EXPECT_THAT(first.Read("two"), StartsWith("HTTP/1.1 200"));
}

TEST_F(HttpServerTest, AnExchangeCannotAnswerALaterRequest) {
  Start({});
  const Client client(*server_, absl::StrCat(kGet, kGet));
  const auto first = exchanges_.Pop();
  first->Reply({.body = "one"});
  client.Read("one");
  const auto second = exchanges_.Pop();
  first->Reply({.body = "stale!"});
  second->Reply({.body = "two!"});
  EXPECT_THAT(client.Read("!"), EndsWith("\r\n\r\ntwo!"));
}

TEST_F(HttpServerTest, SlowTasksHoldUpNoOthersAndAreSkippedOnceAbandoned) {
  Start({});
  const Client patient(*server_, kGet);
  const auto exchange = exchanges_.Pop();
  Queue<bool> gate;
  Queue<bool> done;
  constexpr int kTasks = 12;
  constexpr int64_t kLarge = 6 * kMiB;
  for (int i = 0; i < kTasks; ++i)
    exchange->RunOnPool(kLarge, [&] { gate.Pop(); });
  std::atomic<bool> ran = false;
  {
    const Client leaving(*server_, kGet);
    NextWatched()->RunOnPool(kLarge, [&] { ran = true; });
  }
  abandoned_.Pop();
  exchange->RunOnPool(200 * kKiB, [&] { done.Push(true); });
  done.Pop();
  exchange->RunOnPool(0, [&] { exchange->Reply({.body = "brief"}); });
  EXPECT_THAT(patient.Read("brief"), EndsWith("brief"));

  exchange->RunOnPool(kLarge, [&] { done.Push(true); });
  for (int i = 0; i < kTasks; ++i) gate.Push(true);
  done.Pop();
  server_.reset();
  EXPECT_FALSE(ran);
}

TEST_F(HttpServerTest, WritesWhatIsDueBeforeItStops) {
  Start({});
  const Client client(*server_, kGet);
  const auto exchange = exchanges_.Pop();
  const Client idle(*server_, "");
  std::thread stopper([this] { server_.reset(); });
  EXPECT_EQ(idle.Read(), "");  // So the server is stopping.
  exchange->Reply({.body = "farewell"});
  EXPECT_THAT(client.Read(), EndsWith("farewell"));
  stopper.join();
}

TEST_F(HttpServerTest, AnExchangeMayOutliveTheServer) {
  Start({});
  const Client client(*server_, kGet);
  const auto exchange = NextWatched();
  exchange->BeginStream({.body = "begun"}, "");
  client.Read("begun\r\n");
  server_.reset();
  EXPECT_TRUE(abandoned_.Pop());
  exchange->EndStream("too late");
  EXPECT_EQ(client.Read(), "");
}

}  // namespace
}  // namespace anyshard::api
