#ifndef ANYSHARD_WORKER_PROCESS_WORKER_H_
#define ANYSHARD_WORKER_PROCESS_WORKER_H_

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "anyshard/v1/cluster.pb.h"
#include "common/base/clock.h"
#include "common/base/range.h"
#include "common/net/tls_files.h"
#include "kernels/cuda_module.h"
#include "worker/profile/options.h"

namespace anyshard::worker {

struct WorkerOptions {
  std::string coordinator;  // HOST:PORT
  std::string cluster_token;
  net::TlsFiles tls;
  // The rest is optional.
  std::string
      interface;  // For the data plane, if not the one towards the coordinator.
  std::string model_path;  // Where this host keeps the model, if not where the
                           // coordinator does.
  std::string kernels;     // A CPU kernel set, if not the fastest.
  int threads = 0;         // If not as many as the coordinator says.
  std::string name;        // If not the host's.
  Range data_ports;        // For all that it listens on, if not any.
  // For how long a worker that is told to stop waits to be dismissed.
  Clock::duration drain_timeout = std::chrono::seconds(25);
  std::optional<GpuShare> gpu;  // If it is not to use the CPU.
  profile::ProfileOptions profile;
};

v1::Gpu ToWire(const Gpu& gpu);

// Serves the coordinator, waiting for it to appear and to come back as often as
// needed. Returns OK when it has been dismissed or has left after a stop
// signal (see stop_signals.h), and an error when trying again cannot help. It
// ends the process itself if its epoch will not end (see restart.h).
absl::Status RunWorker(const WorkerOptions& options);

}  // namespace anyshard::worker

#endif  // ANYSHARD_WORKER_PROCESS_WORKER_H_
