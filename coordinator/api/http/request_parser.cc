// The only file that includes Beast, which is slow to compile.

#include "coordinator/api/http/request_parser.h"

#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/core/read_size.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/units.h"

namespace anyshard::api {
namespace {

namespace http = boost::beast::http;

constexpr int64_t kMaxHeadBytes = 32 * kKiB;
// No larger, or a trailer could exceed what Beast can store in a field.
constexpr int64_t kMaxBufferBytes = 64 * kKiB;

}  // namespace

struct RequestParser::State {
  boost::beast::flat_buffer input{kMaxBufferBytes};
  std::optional<http::request_parser<http::string_body>> parser;
  int64_t body_limit = 0;
};

RequestParser::RequestParser() : state_(std::make_unique<State>()) {}
RequestParser::~RequestParser() = default;

std::span<char> RequestParser::Room() {
  const auto room = state_->input.prepare(
      boost::beast::read_size(state_->input, kMaxBufferBytes));
  return {static_cast<char*>(room.data()), room.size()};
}

void RequestParser::Received(size_t bytes) { state_->input.commit(bytes); }

std::span<char> RequestParser::Discard() {
  state_->input.clear();
  state_->input.reserve(kMaxBufferBytes);
  return Room();
}

void RequestParser::BeginRequest() {
  state_->input.shrink_to_fit();
  auto& parser = state_->parser.emplace();
  parser.header_limit(kMaxHeadBytes);
  parser.body_limit(boost::none);  // BeginBody sets it, and can give numbers.
}

void RequestParser::EndRequest() { state_->parser.reset(); }

std::optional<RequestParser::Fault> RequestParser::Parse() {
  boost::beast::flat_buffer& input = state_->input;
  const bool had_head = HasHead();
  boost::system::error_code error;
  while (!error && input.size() > 0 && !IsComplete() && HasHead() == had_head)
    input.consume(state_->parser->put(input.data(), error));

  const bool starved = error == http::error::need_more;
  if (!error || (starved && input.size() < input.max_size()))
    return std::nullopt;
  if (starved || error == http::error::header_limit) {
    return Fault{431,
                 absl::StrFormat("the headers exceed the limit of %d bytes",
                                 kMaxHeadBytes)};
  }
  if (error == http::error::body_limit) {
    return Fault{413, absl::StrFormat("the body exceeds the limit of %d bytes",
                                      state_->body_limit)};
  }
  return Fault{400, absl::StrCat("the request is not valid HTTP/1.1: ",
                                 error.message())};
}

bool RequestParser::HasHead() const { return state_->parser->is_header_done(); }

bool RequestParser::IsComplete() const { return state_->parser->is_done(); }

HttpRequest RequestParser::Head() const {
  const auto& head = state_->parser->get();
  HttpRequest request;
  request.method = std::string(head.method_string());
  const std::string target(head.target());
  request.path = PathOfTarget(target);
  request.query = target.substr(std::min(target.find('?'), target.size()));
  for (const auto& field : head)
    request.headers.emplace_back(field.name_string(), field.value());
  return request;
}

bool RequestParser::IsHttp11() const {
  return state_->parser->get().version() >= 11;
}

bool RequestParser::KeepsAlive() const { return state_->parser->keep_alive(); }

std::optional<RequestParser::Fault> RequestParser::CheckEncoding() const {
  const auto& parser = *state_->parser;
  if (parser.get().count(http::field::transfer_encoding) == 0 ||
      parser.chunked())
    return std::nullopt;
  return Fault{400, "the only Transfer-Encoding understood is chunked"};
}

std::optional<RequestParser::Fault> RequestParser::BeginBody(int64_t limit) {
  auto& parser = *state_->parser;
  const uint64_t length = parser.content_length().value_or(0);
  if (std::cmp_greater(length, limit)) {
    return Fault{413,
                 absl::StrFormat("the body has %d bytes, but the limit is %d",
                                 length, limit)};
  }
  state_->body_limit = limit;
  parser.body_limit(limit);
  // Room gives no more at once than the buffer has.
  if (parser.chunked() || length > state_->input.capacity())
    state_->input.reserve(kMaxBufferBytes);
  return std::nullopt;
}

std::string& RequestParser::body() { return state_->parser->get().body(); }

std::string ReasonPhrase(int status) {
  return std::string(http::obsolete_reason(http::int_to_status(status)));
}

}  // namespace anyshard::api
