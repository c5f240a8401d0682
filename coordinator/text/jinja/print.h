// Values as text, the way Python writes them.

#ifndef ANYSHARD_COORDINATOR_TEXT_JINJA_PRINT_H_
#define ANYSHARD_COORDINATOR_TEXT_JINJA_PRINT_H_

#include <optional>
#include <string>

#include "absl/strings/string_view.h"
#include "coordinator/text/jinja/value.h"

namespace anyshard::jinja {

// str(value) and repr(value).
void AppendStr(Value value, std::string& out, Arena& arena);
void AppendRepr(Value value, std::string& out, Arena& arena);
Value ToStr(Value value, Arena& arena);

// The options of json.dumps.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<absl::string_view> indent;
  absl::string_view after_item = ", ";
  absl::string_view after_key = ": ";
};
Value ToJson(Value value, const JsonStyle& style, Arena& arena);

// `pattern % arguments`, for %s, %r, %d and %%.
Value FormatPercent(absl::string_view pattern, Value::Items arguments,
                    Arena& arena);

}  // namespace anyshard::jinja

#endif  // ANYSHARD_COORDINATOR_TEXT_JINJA_PRINT_H_
