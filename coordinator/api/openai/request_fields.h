// Reads the fields of a request as leniently as vLLM and SGLang do, through
// pydantic: a number or a flag may come as a string or as one another, and a
// whole number as 1.0. Errors go where those of the field go.

#ifndef ANYSHARD_COORDINATOR_API_OPENAI_REQUEST_FIELDS_H_
#define ANYSHARD_COORDINATOR_API_OPENAI_REQUEST_FIELDS_H_

#include <cstdint>
#include <limits>
#include <optional>
#include <string>

#include "coordinator/text/json_field.h"

namespace anyshard::api {

// Each gives nothing, or nothing of use, if the field is absent or wrong.
std::optional<int32_t> Integer(
    const text::JsonField& field,
    int32_t min = -std::numeric_limits<int32_t>::max());
std::optional<float> Real(const text::JsonField& field);
std::optional<bool> Flag(const text::JsonField& field);
// -1 counts as absent, and other negative numbers wrap around.
std::optional<uint64_t> Seed(const text::JsonField& field);
std::string Text(const text::JsonField& field);

bool IsString(const text::JsonField& field);

// Clients send false, 0, "", [] and {} to mean that they want no such thing.
bool AsksForSomething(const text::JsonField& field);

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_OPENAI_REQUEST_FIELDS_H_
