#ifndef ANYSHARD_COORDINATOR_API_DIALECT_CONSTRAINT_FIELDS_H_
#define ANYSHARD_COORDINATOR_API_DIALECT_CONSTRAINT_FIELDS_H_

#include <optional>

#include "anyshard/v1/inference.pb.h"
#include "coordinator/api/dialect/request_body.h"

namespace anyshard::api {

// Reads the form that the answer must have, from response_format,
// structured_outputs, or the older fields of vLLM, SGLang and llama.cpp. It is
// an error to give two.
std::optional<v1::Constraint> ReadConstraint(const RequestField& body);

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_DIALECT_CONSTRAINT_FIELDS_H_
