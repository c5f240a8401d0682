#ifndef ANYSHARD_COORDINATOR_API_HTTP_BYTE_STREAM_H_
#define ANYSHARD_COORDINATOR_API_HTTP_BYTE_STREAM_H_

#include <cstddef>
#include <functional>
#include <span>

#include "absl/strings/string_view.h"

namespace anyshard::api {

// A client's connection, with TLS or without. For the loop alone. One read and
// one write may be under way at once. Each callback runs once, later, even
// after Close, and must keep the stream and the buffer alive until then.
class ByteStream {
 public:
  // Zero bytes mean that the stream has ended or failed.
  using Done = std::function<void(size_t bytes)>;

  enum class State {
    kOpen,
    kShakingHands,  // The first read does that.
    kLacksTls,      // TLS was expected. It goes on in plain text, to say so.
  };

  virtual ~ByteStream() = default;

  virtual void ReadSome(std::span<char> room, Done done) = 0;
  virtual void WriteSome(absl::string_view data, Done done) = 0;
  // Calls back when the client sends more or leaves, or after Cancel.
  virtual void AwaitInput(std::function<void()> callback) = 0;
  // Ends what is under way.
  virtual void Cancel() = 0;
  // Tells the client that no more will come. What is read afterwards is good
  // only for throwing away.
  virtual void EndOutput(std::function<void()> callback) = 0;
  virtual void Close() = 0;

  // Unlike a read, this sees the end of the stream behind unread bytes.
  virtual bool PeerHasLeft() = 0;
  virtual bool IsOverLoopback() const = 0;
  virtual State state() const = 0;
};

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_HTTP_BYTE_STREAM_H_
