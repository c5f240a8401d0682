#include "coordinator/api/http/socket_stream.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>

#include <boost/asio/post.hpp>
#include <utility>

#include "common/base/log.h"

namespace anyshard::api {
namespace {

namespace asio = boost::asio;
using Tcp = asio::ip::tcp;
using ErrorCode = boost::system::error_code;

class PlainStream : public ByteStream {
 public:
  explicit PlainStream(Tcp::socket socket) : socket_(std::move(socket)) {}

  void ReadSome(std::span<char> room, Done done) override {
    socket_.async_read_some(asio::buffer(room.data(), room.size()),
                            Counting(std::move(done)));
  }
  void WriteSome(absl::string_view data, Done done) override {
    socket_.async_write_some(asio::buffer(data.data(), data.size()),
                             Counting(std::move(done)));
  }
  void AwaitInput(std::function<void()> callback) override {
    socket_.async_wait(
        Tcp::socket::wait_read,
        [callback = std::move(callback)](ErrorCode /*error*/) { callback(); });
  }
  void Cancel() override {
    ErrorCode ignored;
    socket_.cancel(ignored);
  }
  void EndOutput(std::function<void()> callback) override {
    ErrorCode ignored;
    socket_.shutdown(Tcp::socket::shutdown_send, ignored);
    Post(std::move(callback));
  }
  void Close() override {
    ErrorCode ignored;
    socket_.close(ignored);
  }

  bool PeerHasLeft() override {
    pollfd probe{.fd = socket_.native_handle(), .events = POLLRDHUP};
    return poll(&probe, 1, 0) > 0;
  }
  bool IsOverLoopback() const override {
    ErrorCode error;
    const asio::ip::address peer = socket_.remote_endpoint(error).address();
    if (error) return false;
    if (peer.is_v6() && peer.to_v6().is_v4_mapped())
      return asio::ip::make_address_v4(asio::ip::v4_mapped, peer.to_v6())
          .is_loopback();
    return peer.is_loopback();
  }
  State state() const override { return State::kOpen; }

 protected:
  Tcp::socket& socket() { return socket_; }
  void Post(std::function<void()> task) {
    asio::post(socket_.get_executor(), std::move(task));
  }

 private:
  struct Counting {
    explicit Counting(Done callback) : done(std::move(callback)) {}
    void operator()(ErrorCode error, size_t bytes) const {
      done(error ? 0 : bytes);
    }
    Done done;
  };

  Tcp::socket socket_;
};

// OpenSSL works on the socket itself, where Asio's wrapper would hold 68 KiB of
// buffers for each idle client. Without a session this is a plain stream.
class TlsStream final : public PlainStream {
 public:
  TlsStream(Tcp::socket connected, const net::SslContext& context)
      : PlainStream(std::move(connected)), session_(SSL_new(context.get())) {
    ErrorCode error;
    socket().non_blocking(true, error);
    if (error || session_ == nullptr ||
        SSL_set_fd(session_.get(), socket().native_handle()) != 1) {
      Close();
      return;
    }
    SSL_set_mode(session_.get(),
                 SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_RELEASE_BUFFERS);
    // HTTP says where a request ends, and many clients just hang up.
    SSL_set_options(session_.get(), SSL_OP_IGNORE_UNEXPECTED_EOF);
    SSL_set_accept_state(session_.get());
  }

  void ReadSome(std::span<char> room, Done done) override {
    if (session_ == nullptr)
      return PlainStream::ReadSome(room, std::move(done));
    if (!begun_) return Begin(room, std::move(done));
    Drive(
        [room](SSL* session) {
          return SSL_read(session, room.data(), static_cast<int>(room.size()));
        },
        std::move(done));
  }
  void WriteSome(absl::string_view data, Done done) override {
    if (session_ == nullptr)
      return PlainStream::WriteSome(data, std::move(done));
    Drive(
        [record = data.substr(0, SSL3_RT_MAX_PLAIN_LENGTH)](SSL* session) {
          return SSL_write(session, record.data(),
                           static_cast<int>(record.size()));
        },
        std::move(done));
  }
  void EndOutput(std::function<void()> callback) override {
    if (session_ == nullptr) return PlainStream::EndOutput(std::move(callback));
    Drive([](SSL* session) { return SSL_shutdown(session) < 0 ? -1 : 1; },
          [this, callback = std::move(callback)](size_t /*bytes*/) {
            session_.reset();
            PlainStream::EndOutput(callback);
          });
  }
  void Close() override {
    session_.reset();  // The descriptor may soon be someone else's.
    PlainStream::Close();
  }

  bool PeerHasLeft() override {
    if (PlainStream::PeerHasLeft()) return true;
    if (session_ == nullptr) return false;
    char next = 0;
    ERR_clear_error();
    const int result = SSL_peek(session_.get(), &next, 1);
    return result <= 0 && !IsWait(SSL_get_error(session_.get(), result));
  }
  State state() const override { return state_; }

 private:
  struct FreeSession {
    void operator()(SSL* session) const { SSL_free(session); }
  };

  static bool IsWait(int error) {
    return error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE;
  }

  // The first byte tells a handshake from plain HTTP.
  void Begin(std::span<char> room, Done done) {
    socket().async_receive(asio::buffer(room.data(), 1),
                           Tcp::socket::message_peek,
                           [this, room, done = std::move(done)](
                               ErrorCode error, size_t /*bytes*/) {
                             if (error) return done(0);
                             begun_ = true;
                             if (room.front() != SSL3_RT_HANDSHAKE) {
                               session_.reset();
                               state_ = State::kLacksTls;
                             }
                             ReadSome(room, done);
                           });
  }

  // Repeats a call of OpenSSL's for as long as it needs the socket to be ready.
  void Drive(std::function<int(SSL*)> call, Done done) {
    ERR_clear_error();
    const int result = call(session_.get());
    if (SSL_is_init_finished(session_.get())) state_ = State::kOpen;
    const int error = SSL_get_error(session_.get(), result);
    if (!IsWait(error)) {
      if (const char* reason = ERR_reason_error_string(ERR_peek_error());
          error == SSL_ERROR_SSL && reason != nullptr)
        LogDebug("TLS with an HTTP client failed: %s", reason);
      return Post([done = std::move(done), bytes = result > 0 ? result : 0] {
        done(bytes);
      });
    }
    socket().async_wait(error == SSL_ERROR_WANT_READ ? Tcp::socket::wait_read
                                                     : Tcp::socket::wait_write,
                        [this, call = std::move(call),
                         done = std::move(done)](ErrorCode failure) {
                          if (failure || session_ == nullptr) return done(0);
                          Drive(call, done);
                        });
  }

  std::unique_ptr<SSL, FreeSession> session_;
  bool begun_ = false;
  State state_ = State::kShakingHands;
};

}  // namespace

std::unique_ptr<ByteStream> MakeSocketStream(Tcp::socket socket,
                                             const net::SslContext& tls) {
  if (tls == nullptr) return std::make_unique<PlainStream>(std::move(socket));
  return std::make_unique<TlsStream>(std::move(socket), tls);
}

}  // namespace anyshard::api
