#ifndef ANYSHARD_COORDINATOR_GRAMMAR_CHANNEL_H_
#define ANYSHARD_COORDINATOR_GRAMMAR_CHANNEL_H_

#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "google/protobuf/message_lite.h"

namespace anyshard::grammar {

// One end of a socket between two processes of this machine. Calls block, and
// fail once the other end is gone.
class Channel {
 public:
  static absl::StatusOr<std::pair<Channel, Channel>> Pair();

  explicit Channel(int descriptor) : descriptor_(descriptor) {}
  Channel(Channel&& other) noexcept
      : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Channel& operator=(Channel&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Channel();

  bool Send(const google::protobuf::MessageLite& message) const;
  bool Receive(google::protobuf::MessageLite& message) const;
  // Hands the end of another channel over.
  bool SendChannel(const Channel& other) const;
  std::optional<Channel> ReceiveChannel() const;

  int descriptor() const { return descriptor_; }

 private:
  int descriptor_;
};

}  // namespace anyshard::grammar

#endif  // ANYSHARD_COORDINATOR_GRAMMAR_CHANNEL_H_
