// NCCL's calls that make, watch and end communicators.

#include "tools/cuda_emulator/communicator.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <set>
#include <utility>

#include "tools/cuda_emulator/stream.h"

namespace anyshard::emulator {
namespace {

constexpr std::string_view kIdPrefix = "anyshard-nccl-";

std::mutex last_error_mutex;
char last_error_text[1024];

ncclResult_t NoSuchCommunicator() {
  return Reject(ncclInvalidArgument, "there is no such communicator");
}

// Takes one more step of the last call, and gives the state after it.
ncclResult_t Progress(Communicator& communicator) {
  const std::lock_guard lock(communicator.mutex);
  if (communicator.mesh == nullptr) return ncclInvalidUsage;
  communicator.mesh->Pump();
  if (communicator.error == ncclSuccess && communicator.unfinished &&
      communicator.unfinished())
    communicator.unfinished = nullptr;
  if (const std::optional<int> peer = communicator.mesh->crashed_peer())
    communicator.Fail(ncclRemoteError, Format("rank %d has gone", *peer));
  return communicator.error == ncclSuccess && communicator.unfinished
             ? ncclInProgress
             : communicator.error;
}

// Opens the mesh, and returns what is left of joining it.
std::function<bool()> Join(Communicator& communicator) {
  communicator.mesh =
      std::make_unique<Mesh>(communicator.name, communicator.rank);
  if (!communicator.mesh->listening())
    communicator.Fail(
        ncclInvalidUsage,
        Format("cannot listen as rank %d: is it taken?", communicator.rank));
  const char* host = std::getenv("NCCL_HOSTID");
  Exchange gpus(Format("a communicator of %d ranks", communicator.ranks),
                Exchange::Pattern::kAll);
  gpus.Start(communicator, Format("%d on %s", communicator.device.physical,
                                  host ? host : ""));
  communicator.device.Count(&Counters::allocations);
  return [&communicator, gpus]() mutable {
    if (!gpus.Poll(communicator)) return false;
    if (std::ssize(std::set(gpus.payloads().begin(), gpus.payloads().end())) <
        communicator.ranks)
      communicator.Fail(ncclInvalidUsage,
                        "Duplicate GPU detected: two ranks have the same one");
    return true;
  };
}

ncclResult_t ReadConfig(const ncclConfig_t* config, bool& blocking) {
  if (config == nullptr) return ncclSuccess;
  if (config->size != sizeof(ncclConfig_t))
    return Reject(ncclInvalidArgument,
                  "the configuration was not made by NCCL_CONFIG_INITIALIZER");
  if (config->blocking != NCCL_CONFIG_UNDEF_INT && config->blocking != 0 &&
      config->blocking != 1)
    return Reject(ncclInvalidArgument, "blocking must be 0 or 1");
  blocking = config->blocking != 0;
  return ncclSuccess;
}

// `choices` holds each rank's color and key.
std::shared_ptr<Communicator> PartOf(Communicator& whole,
                                     const std::vector<std::string>& choices,
                                     int color, bool blocking) {
  std::vector<std::pair<int, int>> members;  // Key and rank.
  for (int rank = 0; rank < whole.ranks; ++rank) {
    char* key = nullptr;
    if (std::strtol(choices[rank].c_str(), &key, 10) == color)
      members.emplace_back(std::atoi(key), rank);
  }
  std::ranges::sort(members);
  const auto rank =
      std::ranges::find(members, whole.rank, &std::pair<int, int>::second) -
      members.begin();
  const size_t name = std::hash<std::string>()(
      Format("%s %d %d", whole.name.c_str(), whole.splits, color));
  return std::make_shared<Communicator>(
      whole.device, Format("%s%zx", kIdPrefix.data(), name),
      static_cast<int>(rank), static_cast<int>(members.size()), blocking);
}

// As in NCCL, this waits for the device, and for the end of every graph that
// captured the communicator.
ncclResult_t End(ncclComm_t handle, bool abort) {
  if (handle == nullptr) return ncclSuccess;
  const std::shared_ptr<Communicator> communicator =
      communicators.Remove(handle);
  if (communicator == nullptr) return NoSuchCommunicator();
  if (!abort && WaitForDevice(communicator->device) != cudaSuccess)
    return ncclUnhandledCudaError;
  {
    const std::lock_guard lock(communicator->mutex);
    communicator->mesh = nullptr;
    communicator->unfinished = nullptr;
  }
  cudaError_t error;
  WaitUntil([&] {
    error = WaitForDevice(communicator->device);
    return communicator->in_graphs.use_count() == 1;
  });
  return error == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

}  // namespace

void Communicator::Fail(ncclResult_t result, const std::string& reason) {
  if (error == ncclSuccess) error = Reject(result, reason);
}

Exchange::Exchange(std::string call, Pattern pattern, int peer)
    : call_(std::move(call)), pattern_(pattern), peer_(peer) {}

void Exchange::Start(Communicator& communicator, const std::string& payload,
                     bool in_graph) {
  // NCCL needs an operation to be captured by all its ranks or by none.
  if (in_graph) call_ += " in a graph";
  const bool all = pattern_ == Pattern::kAll;
  const Pattern opposite = all                          ? pattern_
                           : pattern_ == Pattern::kSend ? Pattern::kReceive
                                                        : Pattern::kSend;
  const std::string message = call_ + '\n' + payload;
  for (int peer = 0; peer < communicator.ranks; ++peer) {
    if (!all && peer != peer_) continue;
    communicator.mesh->Post(peer, static_cast<int>(pattern_), message);
    tickets_.push_back(
        communicator.mesh->Expect(peer, static_cast<int>(opposite)));
  }
}

bool Exchange::Poll(Communicator& communicator) {
  Mesh& mesh = *communicator.mesh;
  mesh.Pump();
  while (payloads_.size() < tickets_.size()) {
    const Mesh::Ticket& ticket = tickets_[payloads_.size()];
    const int peer = std::get<0>(ticket);
    const std::optional<std::string> message = mesh.Take(ticket);
    if (!message) {
      if (mesh.HasLeft(peer))
        communicator.Fail(ncclRemoteError, Format("rank %d has gone", peer));
      return false;
    }
    const std::string call = message->substr(0, message->find('\n'));
    if (call != call_) {
      communicator.Fail(
          ncclInvalidUsage,
          Format("rank %d asks for %s, but rank %d for %s", communicator.rank,
                 call_.c_str(), peer, call.c_str()));
      return false;
    }
    payloads_.push_back(message->substr(call.size() + 1));
  }
  return mesh.flushed();
}

ncclResult_t Reject(ncclResult_t result, const std::string& reason) {
  Diagnose("NCCL: " + reason);
  const std::lock_guard lock(last_error_mutex);
  std::snprintf(last_error_text, sizeof(last_error_text), "%s", reason.c_str());
  return result;
}

ncclResult_t FindReady(ncclComm_t handle,
                       std::shared_ptr<Communicator>& communicator) {
  communicator = communicators.Find(handle);
  if (communicator == nullptr) return NoSuchCommunicator();
  const std::lock_guard lock(communicator->mutex);
  if (communicator->error == ncclSuccess && communicator->unfinished)
    return Reject(ncclInvalidArgument,
                  "the communicator's last call is still in progress");
  return communicator->error;
}

ncclResult_t Finish(Communicator& communicator, std::function<bool()> rest) {
  {
    const std::lock_guard lock(communicator.mutex);
    communicator.unfinished = std::move(rest);
  }
  ncclResult_t state = ncclInProgress;
  if (communicator.blocking)
    WaitUntil(
        [&] { return (state = Progress(communicator)) != ncclInProgress; });
  return state;
}

}  // namespace anyshard::emulator

namespace emulator = anyshard::emulator;
using emulator::Communicator;
using emulator::communicators;
using emulator::Exchange;
using emulator::Join;
using emulator::PartOf;
using emulator::Progress;
using emulator::Reject;

const char* ncclGetErrorString(ncclResult_t result) {
  static constexpr const char* kTexts[] = {
      "no error",
      "unhandled CUDA error",
      "system error",
      "internal error",
      "invalid argument",
      "invalid usage",
      "a peer exited or the network failed",
      "in progress"};
  return kTexts[result];
}

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  static thread_local std::string copy;
  const std::lock_guard lock(emulator::last_error_mutex);
  copy = emulator::last_error_text;
  return copy.c_str();
}

ncclResult_t ncclGetVersion(int* version) {
  const int chosen = emulator::Machine::Get().options.nccl_version;
  *version = chosen != 0 ? chosen : NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  std::snprintf(id->internal, sizeof(id->internal), "%s%08x%08x",
                emulator::kIdPrefix.data(), random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id,
                              int rank) {
  return ncclCommInitRankConfig(comm, ranks, id, rank, nullptr);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks,
                                    ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  *comm = nullptr;
  emulator::Device* device = nullptr;
  if (Enter(device) != cudaSuccess) return ncclUnhandledCudaError;
  bool blocking = true;
  if (const ncclResult_t result = emulator::ReadConfig(config, blocking);
      result != ncclSuccess)
    return result;
  if (rank < 0 || rank >= ranks)
    return Reject(ncclInvalidArgument,
                  emulator::Format("there is no rank %d of %d", rank, ranks));
  const std::string name(id.internal,
                         strnlen(id.internal, sizeof(id.internal)));
  if (!name.starts_with(emulator::kIdPrefix))
    return Reject(ncclInvalidArgument, "the id is not from ncclGetUniqueId");
  const auto communicator =
      std::make_shared<Communicator>(*device, name, rank, ranks, blocking);
  const ncclResult_t state = Finish(*communicator, Join(*communicator));
  if (state == ncclSuccess || state == ncclInProgress)
    *comm = communicators.Add(communicator);
  return state;
}

// `part` is written only when `comm` is no longer in progress.
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key,
                           ncclComm_t* part, ncclConfig_t* config) {
  *part = nullptr;
  std::shared_ptr<Communicator> found;
  if (const ncclResult_t result = FindReady(comm, found); result != ncclSuccess)
    return result;
  Communicator& whole = *found;
  bool blocking = whole.blocking;
  if (const ncclResult_t result = emulator::ReadConfig(config, blocking);
      result != ncclSuccess)
    return result;
  if (color < NCCL_SPLIT_NOCOLOR)
    return Reject(ncclInvalidArgument, "a color is negative");
  return Finish(
      whole, [=, &whole, choices = Exchange("a split", Exchange::Pattern::kAll),
              joining = std::shared_ptr<Communicator>()]() mutable {
        if (!choices.started()) {
          ++whole.splits;
          choices.Start(whole, emulator::Format("%d %d", color, key));
        }
        if (!choices.Poll(whole)) return false;
        if (color == NCCL_SPLIT_NOCOLOR) return true;
        if (joining == nullptr) {
          joining = PartOf(whole, choices.payloads(), color, blocking);
          joining->unfinished = Join(*joining);
        }
        const ncclResult_t state = Progress(*joining);
        if (state == ncclInProgress) return false;
        if (state == ncclSuccess) *part = communicators.Add(joining);
        whole.error = state;
        return true;
      });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const std::shared_ptr<Communicator> found = communicators.Find(comm);
  if (found == nullptr) return emulator::NoSuchCommunicator();
  *state = Progress(*found);
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  std::shared_ptr<Communicator> found;
  const ncclResult_t result = FindReady(comm, found);
  if (result == ncclSuccess) *count = found->ranks;
  return result;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  std::shared_ptr<Communicator> found;
  const ncclResult_t result = FindReady(comm, found);
  if (result == ncclSuccess) *rank = found->rank;
  return result;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return emulator::End(comm, false);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return emulator::End(comm, true);
}
