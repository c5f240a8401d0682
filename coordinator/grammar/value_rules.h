#ifndef ANYSHARD_COORDINATOR_GRAMMAR_VALUE_RULES_H_
#define ANYSHARD_COORDINATOR_GRAMMAR_VALUE_RULES_H_

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "coordinator/grammar/rules.h"
#include "coordinator/grammar/shape.h"

namespace anyshard::grammar {

// An entry of an object, in any notation.
struct Member {
  Expression text;
  Count count;
};

// These members in their order, with `separator` between any two. Each but the
// last comes at most once. Nothing if there are none; otherwise at least one is
// written, even if all are optional.
std::optional<Expression> SomeMembers(Rules& rules,
                                      std::span<const Member> members,
                                      const Expression& separator);

// The rules for values in JSON, or in Gemma's variant of it. The shapes must
// outlive this. The first error sticks.
class ValueRules {
 public:
  enum class Notation { kJson, kGemma };

  ValueRules(Rules& rules, Notation notation)
      : rules_(rules), notation_(notation) {}

  Expression Of(const Shape& shape);
  Expression Of(const Shape& shape, const Alternative& alternative);

  // A string without quotes or escapes, and then `end`. It cannot hold `end`
  // or, if it is free, any of `markers`.
  Expression BareString(const Shape& shape, const String& string,
                        absl::string_view end,
                        std::span<const absl::string_view> markers);

  // Records that the value at `shape` cannot be written as its schema asks.
  Expression Refuse(const Shape& shape, absl::string_view why);
  const absl::Status& status() const { return status_; }

 private:
  Expression Write(const Shape& shape, const Constant& constant);
  Expression Write(const Shape& shape, const Number& number);
  Expression Write(const Shape& shape, const String& string);
  Expression Write(const Shape& shape, const Array& array);
  Expression Write(const Shape& shape, const Object& object);
  Expression Key(const Shape& shape, absl::string_view name);
  Expression OtherKey(const Shape& shape, const Object& object);
  Expression Enclose(absl::string_view brackets,
                     std::optional<Expression> inside, bool may_be_empty);
  Expression Space();
  bool is_json() const { return notation_ == Notation::kJson; }

  Rules& rules_;
  const Notation notation_;
  std::map<const Shape*, Expression> names_;
  absl::Status status_;
};

// The items of an array that is not empty, each as `item` writes it.
std::optional<Expression> SomeItems(
    Rules& rules, const Array& array, const Expression& separator,
    const std::function<Expression(const Shape&)>& item);

// Whether other entries may have any name.
bool HasFreeKeys(const Object& object);
// For their names, in notations that have no escapes.
inline constexpr absl::string_view kPlainKeyRegex = R"([A-Za-z_][\w-]{0,63})";

}  // namespace anyshard::grammar

#endif  // ANYSHARD_COORDINATOR_GRAMMAR_VALUE_RULES_H_
