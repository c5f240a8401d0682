#ifndef ANYSHARD_COORDINATOR_WEIGHTS_RESTORE_H_
#define ANYSHARD_COORDINATOR_WEIGHTS_RESTORE_H_

#include "coordinator/weights/admin_options.h"
#include "coordinator/weights/catalog.h"

namespace anyshard::weights {

// The weights of `catalog`, which came from a worker. So it gets no more trust
// than a call to Admin: its folders must lie within the roots. If the model
// cannot be found with the same content, it is `missing`. Such an adapter is
// left out, with a warning. Only what a command line had named is taken as it
// is now.
Inventory Restore(const AdminOptions& options, const v1::Catalog& catalog,
                  Inventory at_start);

}  // namespace anyshard::weights

#endif  // ANYSHARD_COORDINATOR_WEIGHTS_RESTORE_H_
