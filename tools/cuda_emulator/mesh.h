#ifndef ANYSHARD_TOOLS_CUDA_EMULATOR_MESH_H_
#define ANYSHARD_TOOLS_CUDA_EMULATOR_MESH_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

namespace anyshard::emulator {

// Messages between the ranks that share a name, threads or processes of one
// network namespace, over abstract Unix sockets. No call blocks.
class Mesh {
 public:
  // Names the n-th message from a peer on a channel.
  using Ticket = std::tuple<int, int, int64_t>;

  Mesh(std::string name, int rank);
  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;
  // Tells the peers that this was no crash.
  ~Mesh();

  // False if another has this rank, or the system has no sockets to give.
  bool listening() const { return listener_ >= 0; }

  // The peer may be this rank, and need not exist yet.
  void Post(int peer, int channel, const std::string& message);
  Ticket Expect(int peer, int channel);
  // Moves what bytes can be moved.
  void Pump();
  std::optional<std::string> Take(const Ticket& ticket);
  // Whether all that was posted has left, or can never leave.
  bool flushed() const;

  // Whether nothing more will come from `peer`.
  bool HasLeft(int peer) const { return left_.contains(peer); }
  std::optional<int> crashed_peer() const;

 private:
  struct Outgoing {
    int socket = -1;
    std::string bytes;
    size_t sent = 0;
  };
  struct Incoming {
    int socket;
    int peer = -1;
    std::string bytes;
  };

  void Write(int peer, Outgoing& link);
  // False at the end of the stream.
  bool Read(Incoming& link);
  void Deliver(int peer, int channel, std::string message);

  const std::string name_;
  const int rank_;
  int listener_ = -1;
  std::map<int, Outgoing> outgoing_;
  std::vector<Incoming> incoming_;
  std::map<std::pair<int, int>, int64_t> expected_;
  std::map<std::pair<int, int>, int64_t> delivered_;
  std::map<Ticket, std::string> inbox_;
  std::map<int, bool> left_;  // Whether in good order.
};

}  // namespace anyshard::emulator

#endif  // ANYSHARD_TOOLS_CUDA_EMULATOR_MESH_H_
