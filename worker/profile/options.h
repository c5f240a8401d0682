#ifndef ANYSHARD_WORKER_PROFILE_OPTIONS_H_
#define ANYSHARD_WORKER_PROFILE_OPTIONS_H_

#include <cstdint>
#include <string>

#include "common/base/units.h"

namespace anyshard::profile {

struct ProfileOptions {
  std::string path;  // Of a TraceFile that exists. Empty: no profile.
  int64_t max_bytes = 256 * kMiB;
};

}  // namespace anyshard::profile

#endif  // ANYSHARD_WORKER_PROFILE_OPTIONS_H_
