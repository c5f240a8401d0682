#ifndef ANYSHARD_COMMON_NET_MACHINE_H_
#define ANYSHARD_COMMON_NET_MACHINE_H_

#include <string>

#include "anyshard/v1/cluster.pb.h"

namespace anyshard::net {

// Equal for workers that fail together with their machine, whatever host names
// and memory limits their containers give them.
inline std::string KernelOf(const v1::Registration& worker) {
  const std::string& id = worker.machine_id();  // "BOOT-ID/MEMORY-POOL"
  return id.empty() ? worker.host() : id.substr(0, id.find('/'));
}

}  // namespace anyshard::net

#endif  // ANYSHARD_COMMON_NET_MACHINE_H_
