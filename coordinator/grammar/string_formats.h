#ifndef ANYSHARD_COORDINATOR_GRAMMAR_STRING_FORMATS_H_
#define ANYSHARD_COORDINATOR_GRAMMAR_STRING_FORMATS_H_

#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace anyshard::grammar {

// A regex of which every match has this JSON Schema `format`. It may leave out
// rare spellings, such as a leap second. Nothing if the format is unknown.
std::optional<std::string> RegexOfFormat(absl::string_view format);

// Whether the format says only what a text is for, as "password" does.
bool TakesAnyText(absl::string_view format);

// Whether `pattern` is known to match all that RegexOfFormat does.
bool IsImpliedByFormat(absl::string_view pattern, absl::string_view format);

}  // namespace anyshard::grammar

#endif  // ANYSHARD_COORDINATOR_GRAMMAR_STRING_FORMATS_H_
