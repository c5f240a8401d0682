// The filters, tests, methods and global functions that templates can call.

#ifndef ANYSHARD_COORDINATOR_TEXT_JINJA_BUILTINS_H_
#define ANYSHARD_COORDINATOR_TEXT_JINJA_BUILTINS_H_

#include <array>
#include <optional>
#include <span>
#include <utility>

#include "absl/strings/string_view.h"
#include "coordinator/text/jinja/value.h"

namespace anyshard::jinja {

using Argument = std::optional<Value>;
using NamedArgument = std::pair<absl::string_view, Value>;

struct Call {
  // Matches the arguments to parameters of these names, and fails on extra
  // ones.
  template <typename... Names>
  std::array<Argument, sizeof...(Names)> Bind(const Names&... names) const {
    std::array<Argument, sizeof...(Names)> bound;
    BindTo(std::array<absl::string_view, sizeof...(Names)>{names...}, bound);
    return bound;
  }
  void BindTo(std::span<const absl::string_view> names,
              std::span<Argument> bound) const;

  // `self`, for a function that has no parameters.
  Value OnlySelf() const {
    Bind();
    return self;
  }

  Arena& arena;
  absl::string_view name;
  Value self;  // What is filtered or tested, or whose method this is.
  Value::Items positional;
  std::span<const NamedArgument> named;
};

Value Required(const Argument& argument);
bool IsSet(const Argument& flag);

// Nothing if the argument is absent or none.
std::optional<absl::string_view> OptionalText(const Argument& argument);
std::optional<int64_t> OptionalInteger(const Argument& argument);

struct Builtin {
  absl::string_view name;
  Value (*function)(const Call& call);
};

// Each returns null for a name that it does not know. Methods that would change
// their object are known, but have no function.
const Builtin* FindFilter(absl::string_view name);
const Builtin* FindTest(absl::string_view name);
const Builtin* FindMethod(Value self, absl::string_view name);
const Builtin* FindGlobal(absl::string_view name);
const Builtin* FindIn(std::span<const Builtin> table, absl::string_view name);

// A value of Kind::kFunction remembers the object that it was taken from.
Value NewFunction(const Builtin& builtin, Value self, Arena& arena);
Value CallFunction(Value function, Call call);

}  // namespace anyshard::jinja

#endif  // ANYSHARD_COORDINATOR_TEXT_JINJA_BUILTINS_H_
