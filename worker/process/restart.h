// Replacing a worker process that cannot go on as it is.

#ifndef ANYSHARD_WORKER_PROCESS_RESTART_H_
#define ANYSHARD_WORKER_PROCESS_RESTART_H_

#include "absl/strings/string_view.h"

namespace anyshard::worker {

// With this status a worker asks the process that started it for another.
inline constexpr int kRestartExitStatus = 75;

// For a worker that nothing supervises. From now on StartAfresh and SIGABRT,
// which is how UCX may answer the death of a peer, run its command line again
// under the same pid. That stops after five restarts, each of which came within
// a minute of the last start. Call it once, before any thread may abort.
void RestartInPlace();

// Whether this process has taken the place of another in that way.
bool HasRestarted();

// Logs `reason`, and restarts in place, or exits with status 1 if it has done
// so too often. Without RestartInPlace it exits with kRestartExitStatus, and
// after a stop signal with 0. Runs no destructors. From any thread.
[[noreturn]] void StartAfresh(absl::string_view reason);

}  // namespace anyshard::worker

#endif  // ANYSHARD_WORKER_PROCESS_RESTART_H_
