#include "tests/worker/net/ucx/rank_process.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <string>
#include <vector>

#include "common/base/status.h"

namespace anyshard::ucx {
namespace {

constexpr const char* kChildName = "anyshard-test-rank";

absl::Status ConnectOver(int socket, int rank, UcxCollective& collective) {
  const std::string mine = collective.address();
  std::string theirs(1 << 16, '\0');
  send(socket, mine.data(), mine.size(), MSG_NOSIGNAL);
  const ssize_t size = recv(socket, theirs.data(), theirs.size(), 0);
  if (size <= 0) return absl::UnavailableError("no address came");
  theirs.resize(size);
  std::array<std::string, 2> addresses = {theirs, theirs};
  addresses[rank] = mine;
  return collective.Connect(rank, addresses, std::array{0, 1},
                            absl::Seconds(30));
}

}  // namespace

RankProcess::RankProcess(bool shared_memory, int64_t count) {
  std::array<int, 2> ends = {};
  ANYSHARD_CHECK(
      socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) == 0);
  const std::string count_text = std::to_string(count);
  pid_ = fork();
  ANYSHARD_CHECK(pid_ >= 0);
  if (pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(ends[1], STDIN_FILENO);
    execl("/proc/self/exe", kChildName, shared_memory ? "1" : "0",
          count_text.c_str(), nullptr);
    _exit(127);
  }
  close(ends[1]);
  socket_ = ends[0];
}

absl::Status RankProcess::Connect(UcxCollective& collective) const {
  return ConnectOver(socket_, 0, collective);
}

void RankProcess::Freeze() const {
  kill(pid_, SIGSTOP);
  waitpid(pid_, nullptr, WUNTRACED);
}

void RankProcess::Kill() {
  if (pid_ == 0) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
  close(socket_);
  pid_ = 0;
}

void RankProcess::RunIfChild(int argc, char** argv) {
  if (argc != 3 || std::string(argv[0]) != kChildName) return;
  auto collective = UcxCollective::Create(
      {.interface = "lo", .shared_memory = argv[1][0] == '1'});
  ANYSHARD_CHECK(collective.ok());
  std::vector<double> data(std::stoll(argv[2]));
  absl::Status status = ConnectOver(STDIN_FILENO, 1, **collective);
  while (status.ok()) {
    status =
        (*collective)
            ->AllReduce({0, 2}, DType::kF64, data.data(), std::ssize(data));
  }
  std::_Exit(1);
}

}  // namespace anyshard::ucx
