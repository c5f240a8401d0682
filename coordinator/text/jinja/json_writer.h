// Writes compact JSON for programs to read. Templates have the tojson filter.

#ifndef ANYSHARD_COORDINATOR_TEXT_JINJA_JSON_WRITER_H_
#define ANYSHARD_COORDINATOR_TEXT_JINJA_JSON_WRITER_H_

#include <string>

#include "absl/strings/string_view.h"
#include "coordinator/text/jinja/value.h"

namespace anyshard::jinja {

// Returns a JSON string. Bytes that are not UTF-8 become U+FFFD.
std::string Quoted(absl::string_view text);

// Writes a value that was parsed from JSON, with its keys in their order.
std::string JsonText(Value value);

}  // namespace anyshard::jinja

#endif  // ANYSHARD_COORDINATOR_TEXT_JINJA_JSON_WRITER_H_
