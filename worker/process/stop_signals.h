// SIGTERM and SIGINT, in a process that hands its work over before it stops.

#ifndef ANYSHARD_WORKER_PROCESS_STOP_SIGNALS_H_
#define ANYSHARD_WORKER_PROCESS_STOP_SIGNALS_H_

namespace anyshard::worker {

// From now on either signal ends the process at once, with status 0.
// `relay`, unless zero, is a process that passes its own signals on to this
// one. Those are counted apart, since a service manager signals both.
void ExitOnStopSignals(int relay);

// While one exists, the first signal only makes StopRequested true.
class DeferredStop {
 public:
  DeferredStop();
  DeferredStop(const DeferredStop&) = delete;
  DeferredStop& operator=(const DeferredStop&) = delete;
  ~DeferredStop();
};

// Async-signal-safe.
bool StopRequested();

}  // namespace anyshard::worker

#endif  // ANYSHARD_WORKER_PROCESS_STOP_SIGNALS_H_
