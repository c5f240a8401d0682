#ifndef ANYSHARD_COORDINATOR_MEMBERSHIP_WORKER_ID_H_
#define ANYSHARD_COORDINATOR_MEMBERSHIP_WORKER_ID_H_

#include <algorithm>
#include <cstdint>
#include <utility>

namespace anyshard::membership {

// Of one connection, and never reused: a worker that comes back is another one.
enum class WorkerId : uint64_t {};

using WorkerPair = std::pair<WorkerId, WorkerId>;  // The lower one first.

inline WorkerPair PairOf(WorkerId a, WorkerId b) { return std::minmax(a, b); }

}  // namespace anyshard::membership

#endif  // ANYSHARD_COORDINATOR_MEMBERSHIP_WORKER_ID_H_
