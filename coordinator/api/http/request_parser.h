#ifndef ANYSHARD_COORDINATOR_API_HTTP_REQUEST_PARSER_H_
#define ANYSHARD_COORDINATOR_API_HTTP_REQUEST_PARSER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "coordinator/api/http/message.h"

namespace anyshard::api {

// Turns the bytes of one connection into requests. It does no input or output.
class RequestParser {
 public:
  // Why a request cannot be read. No other can follow it.
  struct Fault {
    int status;
    std::string message;
  };

  RequestParser();
  ~RequestParser();

  // Where the next bytes go, and then how many came.
  std::span<char> Room();
  void Received(size_t bytes);
  // Forgets all that was received, and gives room for much more.
  std::span<char> Discard();

  // What follows is valid between these two. Bytes of later requests are kept.
  void BeginRequest();
  void EndRequest();

  // Takes in what was received. It stops once at the end of the head.
  std::optional<Fault> Parse();
  bool HasHead() const;
  bool IsComplete() const;

  // These need the head. The request has only method, path and headers.
  HttpRequest Head() const;
  bool IsHttp11() const;
  bool KeepsAlive() const;
  std::optional<Fault> CheckEncoding() const;
  // Call before parsing on.
  std::optional<Fault> BeginBody(int64_t limit);
  std::string& body();

 private:
  struct State;
  const std::unique_ptr<State> state_;
};

// "Not Found" for 404.
std::string ReasonPhrase(int status);

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_HTTP_REQUEST_PARSER_H_
