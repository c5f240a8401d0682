#ifndef ANYSHARD_COORDINATOR_GRAMMAR_STRING_FORMATS_H_
#define ANYSHARD_COORDINATOR_GRAMMAR_STRING_FORMATS_H_

#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace anyshard::grammar {

// A regex of which every match has this JSON Schema `format`. It may leave out
// rare spellings, such as a leap second. Nothing if the format is unknown.
std::optional<std::string> RegexOfFormat(absl::string_view format);

}  // namespace anyshard::grammar

#endif  // ANYSHARD_COORDINATOR_GRAMMAR_STRING_FORMATS_H_
