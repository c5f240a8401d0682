// What Python's operators and protocols do to values. All of it may throw.

#ifndef ANYSHARD_COORDINATOR_TEXT_JINJA_OPERATORS_H_
#define ANYSHARD_COORDINATOR_TEXT_JINJA_OPERATORS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "coordinator/text/jinja/value.h"

namespace anyshard::jinja {

enum class Operator {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kConcatenate,
  kEqual,
  kNotEqual,
  kLess,
  kLessEqual,
  kGreater,
  kGreaterEqual,
  kIn,
  kNotIn,
};

Value Apply(Operator op, Value a, Value b, Arena& arena);

bool IsTrue(Value value);
bool Equal(Value a, Value b, Arena& arena);
bool Less(Value a, Value b, Arena& arena);

// A stable sort.
void SortByFirst(std::vector<Dict::Entry>& entries, bool reverse, Arena& arena);

// For messages: "a value of type int", "the undefined value 'x'".
std::string Describe(Value value);

// These fail on any other type.
int64_t AsInteger(Value value);
absl::string_view AsText(Value value);
Value AsKey(Value value, Arena& arena);

int64_t Length(Value value, Arena& arena);

// What a loop over `value` visits. Uses up a generator.
Value::Items Iterate(Value value, Arena& arena);

// The (key, value) tuples of a dict, as a list.
Value Pairs(std::span<const Dict::Entry> entries, Arena& arena);

// object.name prefers a method, and object[key] an item; each falls back on the
// other, and then is undefined.
Value GetAttribute(Value object, absl::string_view name, Arena& arena);
Value GetItem(Value object, Value key, Arena& arena);

// Bounds that are left out are none.
Value Slice(Value object, Value start, Value stop, Value step, Arena& arena);

}  // namespace anyshard::jinja

#endif  // ANYSHARD_COORDINATOR_TEXT_JINJA_OPERATORS_H_
