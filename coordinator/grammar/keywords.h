// What the keywords of a single JSON Schema say, apart from any other.

#ifndef ANYSHARD_COORDINATOR_GRAMMAR_KEYWORDS_H_
#define ANYSHARD_COORDINATOR_GRAMMAR_KEYWORDS_H_

#include <span>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "coordinator/text/jinja/value.h"

namespace anyshard::grammar {

// Sets of JSON types. A number is an integer or a fraction.
using Types = unsigned;
inline constexpr Types kNull = 1, kBoolean = 2, kInteger = 4, kFraction = 8,
                       kString = 16, kArray = 32, kObject = 64;
inline constexpr Types kNumber = kInteger | kFraction;
inline constexpr Types kAllTypes = 127;

Types TypeOf(jinja::Value value);
// What its `type` allows.
Types StatedTypes(jinja::Value schema);
// The types that its other keywords are about, if any.
Types ImpliedTypes(jinja::Value schema);
// Whether it says anything about a value, other than through further schemas
// that apply to that same value.
bool HasAssertions(jinja::Value schema);

// InvalidArgument if the value of a known keyword has the wrong type, and else
// Unimplemented if one is never enforced. Others are annotations.
absl::Status CheckKeywords(jinja::Value schema);

// What a $ref points at. Undefined unless it is a JSON pointer into `root`.
jinja::Value Resolve(jinja::Value root, absl::string_view reference);

// The schema that applies to an item or an entry, or undefined.
jinja::Value SchemaOfItem(jinja::Value schema, size_t index);
jinja::Value SchemaOfEntry(jinja::Value schema, absl::string_view key);
// The schemas of an array's first items.
jinja::Value::Items PrefixOf(jinja::Value schema);

// Whether `const` and `enum` allow `value`.
bool IsListed(jinja::Value value, jinja::Value schema);

inline bool IsAbsent(jinja::Value value) {
  return value.is(jinja::Kind::kUndefined);
}
inline bool IsFalse(jinja::Value value) {
  return value.is_bool() && value.integer() == 0;
}
// Each of these is empty for any other kind of value.
inline jinja::Value::Items ItemsOf(jinja::Value list) {
  return list.is_list() ? list.items() : jinja::Value::Items();
}
inline std::span<const jinja::Dict::Entry> EntriesOf(jinja::Value dict) {
  return dict.is_dict() ? dict.dict().entries()
                        : std::span<const jinja::Dict::Entry>();
}

}  // namespace anyshard::grammar

#endif  // ANYSHARD_COORDINATOR_GRAMMAR_KEYWORDS_H_
