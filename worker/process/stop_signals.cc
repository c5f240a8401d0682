#include "worker/process/stop_signals.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <initializer_list>

namespace anyshard::worker {
namespace {

std::atomic<bool> deferred = false;
std::atomic<int> relay_pid = 0;
std::atomic<int> from_relay = 0;
std::atomic<int> from_others = 0;

void OnSignal(int /*signal*/, siginfo_t* info, void* /*context*/) {
  const bool relayed =
      relay_pid != 0 && info->si_code == SI_USER && info->si_pid == relay_pid;
  if (++(relayed ? from_relay : from_others) > 1 || !deferred) _exit(0);
}

}  // namespace

void ExitOnStopSignals(int relay) {
  relay_pid = relay;
  struct sigaction action = {};
  action.sa_sigaction = OnSignal;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM})
    sigaction(signal, &action, nullptr);
}

DeferredStop::DeferredStop() { deferred = true; }
DeferredStop::~DeferredStop() { deferred = false; }

bool StopRequested() { return from_relay + from_others > 0; }

}  // namespace anyshard::worker
