#ifndef ANYSHARD_TOOLS_CUDA_EMULATOR_COMMUNICATOR_H_
#define ANYSHARD_TOOLS_CUDA_EMULATOR_COMMUNICATOR_H_

#include <nccl.h>

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "tools/cuda_emulator/machine.h"
#include "tools/cuda_emulator/mesh.h"

namespace anyshard::emulator {

// What an ncclComm_t stands for. `mutex` guards all that is not const.
struct Communicator {
  Communicator(Device& on, std::string id, int own_rank, int count, bool blocks)
      : device(on),
        name(std::move(id)),
        rank(own_rank),
        ranks(count),
        blocking(blocks) {}

  // Keeps the first error.
  void Fail(ncclResult_t result, const std::string& reason);

  Device& device;
  const std::string name;
  const int rank;
  const int ranks;
  const bool blocking;
  // Graphs that captured its work hold this too.
  const std::shared_ptr<char> in_graphs = std::make_shared<char>();

  std::recursive_mutex mutex;
  std::unique_ptr<Mesh> mesh;  // None after an abort.
  ncclResult_t error = ncclSuccess;
  // What is left of the last call. It is polled until it returns true.
  std::function<bool()> unfinished;
  int splits = 0;
};

// A call's messages: one to and one from each rank that takes part. They begin
// with `call`, a description on which the two sides have to agree.
class Exchange {
 public:
  // A send ends when its receive has begun, as a large one does in NCCL.
  enum class Pattern { kAll, kSend, kReceive };

  Exchange(std::string call, Pattern pattern, int peer = 0);

  bool started() const { return !tickets_.empty(); }
  void Start(Communicator& communicator, const std::string& payload,
             bool in_graph = false);
  // Never true after a mismatch or the loss of a peer, which fail
  // `communicator`.
  bool Poll(Communicator& communicator);
  // In rank order.
  const std::vector<std::string>& payloads() const { return payloads_; }

 private:
  std::string call_;
  Pattern pattern_;
  int peer_;
  std::vector<Mesh::Ticket> tickets_;
  std::vector<std::string> payloads_;
};

inline auto& communicators = *new Handles<ncclComm_t, Communicator>;

// Diagnoses `reason`, keeps it for ncclGetLastError and returns `result`.
ncclResult_t Reject(ncclResult_t result, const std::string& reason);

// Finds a communicator that can take another call.
ncclResult_t FindReady(ncclComm_t handle,
                       std::shared_ptr<Communicator>& communicator);

// Ends a call. A blocking communicator waits for `rest`; another leaves it to
// ncclCommGetAsyncError.
ncclResult_t Finish(Communicator& communicator, std::function<bool()> rest);

}  // namespace anyshard::emulator

#endif  // ANYSHARD_TOOLS_CUDA_EMULATOR_COMMUNICATOR_H_
