#include <dlfcn.h>
#include <ucs/debug/debug.h>

#include <csignal>
#include <cstdlib>
#include <mutex>

#include "absl/strings/match.h"
#include "worker/net/ucx/ucx_collective.h"

namespace anyshard::ucx {
namespace {

bool IsInUcx(void* function) {
  Dl_info library = {};
  return dladdr(function, &library) != 0 && library.dli_fname != nullptr &&
         absl::StrContains(library.dli_fname, "libucs");
}

}  // namespace

// ucs_global_opts lists the signals, but a program that names a variable of a
// library holds it at the size that it was built with, and later UCX outgrows
// it.
void ReclaimSignalsFromUcx() {
  static std::once_flag once;
  std::call_once(once, [] {
    for (int signal = 1; signal < NSIG; ++signal) {
      struct sigaction action = {};
      if (sigaction(signal, nullptr, &action) != 0 ||
          !IsInUcx(reinterpret_cast<void*>(action.sa_handler)))
        continue;
      // Only its handler of errors asks for the details.
      const bool error = (action.sa_flags & SA_SIGINFO) != 0;
      if (std::getenv(error ? "UCX_HANDLE_ERRORS" : "UCX_DEBUG_SIGNO") ==
          nullptr)
        ucs_debug_disable_signal(signal);
    }
  });
}

}  // namespace anyshard::ucx
