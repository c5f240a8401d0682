#ifndef ANYSHARD_COORDINATOR_GRAMMAR_PRUNING_H_
#define ANYSHARD_COORDINATOR_GRAMMAR_PRUNING_H_

#include "absl/status/status.h"
#include "coordinator/grammar/shape.h"

namespace anyshard::grammar {

// Removes every way into a shape that has no finite value, since a text that
// took it could never end. InvalidArgument if the root has none.
absl::Status Prune(Shapes& shapes);

}  // namespace anyshard::grammar

#endif  // ANYSHARD_COORDINATOR_GRAMMAR_PRUNING_H_
