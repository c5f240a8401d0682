#ifndef ANYSHARD_COORDINATOR_API_HTTP_SOCKET_STREAM_H_
#define ANYSHARD_COORDINATOR_API_HTTP_SOCKET_STREAM_H_

#include <boost/asio/ip/tcp.hpp>
#include <memory>

#include "common/net/tls.h"
#include "coordinator/api/http/byte_stream.h"

namespace anyshard::api {

// The server's end of `socket`: plain if `tls` is null. With TLS, a write to a
// client that has gone raises SIGPIPE, which the thread must block.
std::unique_ptr<ByteStream> MakeSocketStream(
    boost::asio::ip::tcp::socket socket, const net::SslContext& tls);

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_HTTP_SOCKET_STREAM_H_
