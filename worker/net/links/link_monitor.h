#ifndef ANYSHARD_WORKER_NET_LINKS_LINK_MONITOR_H_
#define ANYSHARD_WORKER_NET_LINKS_LINK_MONITOR_H_

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "anyshard/v1/cluster.pb.h"
#include "common/base/range.h"

namespace anyshard::links {

// Measures and watches the network between this worker and others, on a thread
// of its own. Keep one for the life of the process: it remembers measurements
// by the peer's incarnation. For each connection to a coordinator:
//
//   ASSIGN_OR_RETURN(v1::Contact contact, monitor.Open(interface, report));
//   ... send `contact`, and pass on each Watch that arrives ...
//   monitor.Close();
//
// A link is reported once it is measured, when its peer has not answered for
// Watch.timeout_seconds of the time in which this process could run, and when
// it answers again. Every report carries the figures that are known.
//
// Thread-safe. No call waits for the network.
class LinkMonitor {
 public:
  // Runs on the monitor's thread. It must not block, or call the monitor.
  using ReportFn = std::function<void(v1::LinkReport)>;

  // It listens on one of `ports`, or on any port if that is empty.
  explicit LinkMonitor(Range ports = {});
  ~LinkMonitor();

  // Closes, and then listens on the address of `interface`, at the same port as
  // before if that has not changed. ResourceExhausted: no port is free.
  absl::StatusOr<v1::Contact> Open(const std::string& interface,
                                   ReportFn report);

  // Replaces the peers to probe. Those that stay are not reported anew.
  void Watch(const v1::Watch& watch);

  // Stops probing. Once it returns, `report` is not running and has been
  // released. Other workers' probes are still answered.
  void Close();

 private:
  class Impl;
  const std::unique_ptr<Impl> impl_;
};

}  // namespace anyshard::links

#endif  // ANYSHARD_WORKER_NET_LINKS_LINK_MONITOR_H_
