#include "coordinator/grammar/channel.h"

#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>

namespace anyshard::grammar {
namespace {

// Repeats `move` until all of `bytes` have gone through it.
template <typename Move>
bool MoveAll(std::span<char> bytes, Move move) {
  while (!bytes.empty()) {
    const ssize_t size = move(bytes);
    if (size < 0 && errno == EINTR) continue;
    if (size <= 0) return false;
    bytes = bytes.subspan(size);
  }
  return true;
}

// A message of one byte, with room for a descriptor.
struct Parcel {
  char byte = 0;
  iovec data = {&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message = {.msg_iov = &data,
                    .msg_iovlen = 1,
                    .msg_control = control,
                    .msg_controllen = sizeof(control)};
};

}  // namespace

absl::StatusOr<std::pair<Channel, Channel>> Channel::Pair() {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
    return absl::ErrnoToStatus(errno, "cannot make a socket for a grammar");
  return std::pair(Channel(ends[0]), Channel(ends[1]));
}

Channel::~Channel() {
  if (descriptor_ >= 0) close(descriptor_);
}

bool Channel::Send(const google::protobuf::MessageLite& message) const {
  std::string frame(sizeof(uint32_t), '\0');
  message.AppendToString(&frame);
  const auto size = static_cast<uint32_t>(frame.size() - sizeof(uint32_t));
  std::memcpy(frame.data(), &size, sizeof(size));
  return MoveAll(frame, [this](std::span<char> rest) {
    return send(descriptor_, rest.data(), rest.size(), MSG_NOSIGNAL);
  });
}

bool Channel::Receive(google::protobuf::MessageLite& message) const {
  const auto receive = [this](std::span<char> rest) {
    return recv(descriptor_, rest.data(), rest.size(), 0);
  };
  uint32_t size = 0;
  if (!MoveAll({reinterpret_cast<char*>(&size), sizeof(size)}, receive))
    return false;
  std::string bytes(size, '\0');
  return MoveAll(bytes, receive) && message.ParseFromString(bytes);
}

bool Channel::SendChannel(const Channel& other) const {
  Parcel parcel;
  cmsghdr* header = CMSG_FIRSTHDR(&parcel.message);
  header->cmsg_len = CMSG_LEN(sizeof(int));
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), &other.descriptor_, sizeof(int));
  return MoveAll({&parcel.byte, 1}, [&](std::span<char>) {
    return sendmsg(descriptor_, &parcel.message, MSG_NOSIGNAL);
  });
}

std::optional<Channel> Channel::ReceiveChannel() const {
  Parcel parcel;
  if (!MoveAll({&parcel.byte, 1}, [&](std::span<char>) {
        return recvmsg(descriptor_, &parcel.message, 0);
      }))
    return std::nullopt;
  const cmsghdr* header = CMSG_FIRSTHDR(&parcel.message);
  if (header == nullptr) return std::nullopt;
  int descriptor = -1;
  std::memcpy(&descriptor, CMSG_DATA(header), sizeof(int));
  return Channel(descriptor);
}

}  // namespace anyshard::grammar
