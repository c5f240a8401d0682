// The fields of other servers' requests. One that would change the output is
// either put into our words or refused.

#ifndef ANYSHARD_COORDINATOR_API_DIALECT_FOREIGN_FIELDS_H_
#define ANYSHARD_COORDINATOR_API_DIALECT_FOREIGN_FIELDS_H_

#include "coordinator/api/dialect/request_body.h"

namespace anyshard::api {

// Returns `request` with the fields that others stand for. Records an error for
// a field that has no equal here, such as an image.
RequestBody Translated(const RequestBody& request);

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_DIALECT_FOREIGN_FIELDS_H_
