// Ranks in processes of their own, which a test can kill or freeze.

#ifndef ANYSHARD_TESTS_WORKER_NET_UCX_RANK_PROCESS_H_
#define ANYSHARD_TESTS_WORKER_NET_UCX_RANK_PROCESS_H_

#include <sys/types.h>

#include <cstdint>

#include "absl/status/status.h"
#include "worker/net/ucx/ucx_collective.h"

namespace anyshard::ucx {

// Rank 1 of two, on loopback. The child is this executable started afresh,
// since UCX has a thread that a bare fork would lose. It makes all-reduces of
// `count` F64 zeros until one fails.
class RankProcess {
 public:
  RankProcess(bool shared_memory, int64_t count);
  ~RankProcess() { Kill(); }
  RankProcess(const RankProcess&) = delete;
  RankProcess& operator=(const RankProcess&) = delete;

  // Trades addresses, and connects `collective` as rank 0.
  absl::Status Connect(UcxCollective& collective) const;

  // Both return once the signal has taken effect.
  void Freeze() const;
  void Kill();

  // Call first in main. In a child, it plays the rank and exits.
  static void RunIfChild(int argc, char** argv);

 private:
  pid_t pid_ = 0;
  int socket_ = -1;
};

}  // namespace anyshard::ucx

#endif  // ANYSHARD_TESTS_WORKER_NET_UCX_RANK_PROCESS_H_
