// Keeps what a caller names within a folder that the server's owner chose.

#ifndef ANYSHARD_COORDINATOR_WEIGHTS_CONFINEMENT_H_
#define ANYSHARD_COORDINATOR_WEIGHTS_CONFINEMENT_H_

#include <string>

#include "absl/status/statusor.h"

namespace anyshard::weights {

// The absolute path of a folder, without links.
absl::StatusOr<std::string> RealFolder(const std::string& path);

// The same for `path`, which may be relative to `root`, itself a result of
// RealFolder. InvalidArgument unless the folder, and each config or weights
// file in it, lies within `root` once all links are followed. The error does
// not tell what exists elsewhere.
absl::StatusOr<std::string> FolderWithin(const std::string& root,
                                         const std::string& path);

}  // namespace anyshard::weights

#endif  // ANYSHARD_COORDINATOR_WEIGHTS_CONFINEMENT_H_
