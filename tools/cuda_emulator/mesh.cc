#include "tools/cuda_emulator/mesh.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

namespace anyshard::emulator {
namespace {

constexpr int kFarewell = -1;  // A channel.
constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

struct Header {
  int32_t from;
  int32_t channel;
  uint64_t bytes;
};

// Gives a socket on which `attach`, bind or connect, has succeeded, or -1.
int Open(const std::string& name, int rank,
         int (*attach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  (name + "-" + std::to_string(rank))
      .copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  const int opened = socket(AF_UNIX, SOCK_STREAM | kSocketFlags, 0);
  if (opened < 0 || attach(opened, reinterpret_cast<sockaddr*>(&address),
                           sizeof(address)) == 0)
    return opened;
  close(opened);
  return -1;
}

}  // namespace

Mesh::Mesh(std::string name, int rank)
    : name_(std::move(name)), rank_(rank), listener_(Open(name_, rank, bind)) {
  if (listening() && listen(listener_, SOMAXCONN) != 0)
    close(std::exchange(listener_, -1));
}

Mesh::~Mesh() {
  for (auto& [peer, link] : outgoing_) {
    if (link.socket < 0) continue;
    Post(peer, kFarewell, "");
    Write(peer, link);
    close(link.socket);
  }
  for (const Incoming& link : incoming_) close(link.socket);
  if (listening()) close(listener_);
}

void Mesh::Post(int peer, int channel, const std::string& message) {
  if (peer == rank_) return Deliver(peer, channel, message);
  const Header header = {rank_, channel, message.size()};
  outgoing_[peer]
      .bytes.append(reinterpret_cast<const char*>(&header), sizeof(header))
      .append(message);
}

Mesh::Ticket Mesh::Expect(int peer, int channel) {
  return {peer, channel, expected_[{peer, channel}]++};
}

void Mesh::Pump() {
  for (auto& [peer, link] : outgoing_) Write(peer, link);
  for (int accepted;
       (accepted = accept4(listener_, nullptr, nullptr, kSocketFlags)) >= 0;)
    incoming_.push_back({accepted});
  for (auto link = incoming_.begin(); link != incoming_.end();) {
    if (Read(*link)) {
      ++link;
      continue;
    }
    close(link->socket);
    if (link->peer >= 0) left_.emplace(link->peer, false);
    link = incoming_.erase(link);
  }
}

std::optional<std::string> Mesh::Take(const Ticket& ticket) {
  auto node = inbox_.extract(ticket);
  if (!node) return std::nullopt;
  return std::move(node.mapped());
}

bool Mesh::flushed() const {
  return std::ranges::all_of(outgoing_, [this](const auto& entry) {
    return entry.second.bytes.empty() || HasLeft(entry.first);
  });
}

std::optional<int> Mesh::crashed_peer() const {
  for (const auto& [peer, in_good_order] : left_) {
    if (!in_good_order) return peer;
  }
  return std::nullopt;
}

void Mesh::Write(int peer, Outgoing& link) {
  if (link.socket < 0) link.socket = Open(name_, peer, connect);
  while (link.socket >= 0 && !link.bytes.empty()) {
    const ssize_t count = send(link.socket, link.bytes.data() + link.sent,
                               link.bytes.size() - link.sent, MSG_NOSIGNAL);
    if (count < 0) return;
    link.sent += count;
    if (link.sent < link.bytes.size()) continue;
    link.bytes.clear();
    link.sent = 0;
  }
}

bool Mesh::Read(Incoming& link) {
  char buffer[1 << 16];
  ssize_t count;
  while ((count = recv(link.socket, buffer, sizeof(buffer), 0)) > 0)
    link.bytes.append(buffer, count);
  const bool open = count < 0 && (errno == EAGAIN || errno == EINTR);
  for (Header header; link.bytes.size() >= sizeof(header);) {
    std::memcpy(&header, link.bytes.data(), sizeof(header));
    if (link.bytes.size() - sizeof(header) < header.bytes) break;
    link.peer = header.from;
    Deliver(header.from, header.channel,
            link.bytes.substr(sizeof(header), header.bytes));
    link.bytes.erase(0, sizeof(header) + header.bytes);
  }
  return open;
}

void Mesh::Deliver(int peer, int channel, std::string message) {
  if (channel == kFarewell) {
    left_[peer] = true;
  } else {
    inbox_[{peer, channel, delivered_[{peer, channel}]++}] = std::move(message);
  }
}

}  // namespace anyshard::emulator
