#include "coordinator/text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/error.h"
#include "coordinator/text/jinja/print.h"
#include "coordinator/text/jinja/strings.h"
#include "coordinator/text/unicode.h"

namespace anyshard::jinja {
namespace {

constexpr const char* kArithmeticSigns[] = {"+",  "-", "*", "/",
                                            "//", "%", "**"};

Value IntegerArithmetic(Operator op, int64_t a, int64_t b) {
  int64_t result = 1;
  bool overflow = false;
  if (op == Operator::kAdd) {
    overflow = __builtin_add_overflow(a, b, &result);
  } else if (op == Operator::kSubtract) {
    overflow = __builtin_sub_overflow(a, b, &result);
  } else if (op == Operator::kMultiply) {
    overflow = __builtin_mul_overflow(a, b, &result);
  } else if (op == Operator::kPower) {
    for (; b > 0; b /= 2) {
      if (b % 2 == 1) overflow |= __builtin_mul_overflow(result, a, &result);
      if (b > 1) overflow |= __builtin_mul_overflow(a, a, &a);
    }
  } else if (a == INT64_MIN && b == -1) {
    overflow = true;
  } else {
    // Python rounds down, where C++ rounds towards zero.
    const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
    result = op == Operator::kModulo ? a % b + (rounded_up ? b : 0)
                                     : a / b - rounded_up;
  }
  if (overflow) Fail("integers beyond 64 bits are not supported");
  return Value::Int(result);
}

Value Arithmetic(Operator op, Value a, Value b) {
  const double x = a.number();
  const double y = b.number();
  if (y == 0 && op >= Operator::kDivide && op <= Operator::kModulo)
    Fail("division by zero");
  if (a.is_integer() && b.is_integer() && op != Operator::kDivide &&
      (op != Operator::kPower || y >= 0)) {
    return IntegerArithmetic(op, a.integer(), b.integer());
  }
  if (op == Operator::kAdd) return Value::Float(x + y);
  if (op == Operator::kSubtract) return Value::Float(x - y);
  if (op == Operator::kMultiply) return Value::Float(x * y);
  if (op == Operator::kDivide) return Value::Float(x / y);
  if (op == Operator::kPower) return Value::Float(std::pow(x, y));
  double rest = std::fmod(x, y);
  if (rest != 0 && (rest < 0) != (y < 0)) rest += y;
  return Value::Float(op == Operator::kModulo ? std::copysign(rest, y)
                                              : std::round((x - rest) / y));
}

Value Repeat(Value unit, int64_t count, Arena& arena) {
  Value result = Value::Of(unit.kind(), nullptr);
  for (; count > 0; count /= 2) {
    if (count % 2 == 1) result = Apply(Operator::kAdd, result, unit, arena);
    if (count > 1) unit = Apply(Operator::kAdd, unit, unit, arena);
  }
  return result;
}

bool Contains(Value whole, Value part, Arena& arena) {
  if (whole.is_string())
    return Find(whole.text(), AsText(part), arena) != absl::string_view::npos;
  if (whole.is_dict()) return whole.dict().Find(AsKey(part, arena)) != nullptr;
  const Value::Items items = Iterate(whole, arena);
  return std::any_of(items.begin(), items.end(),
                     [&](Value item) { return Equal(item, part, arena); });
}

std::optional<Value> FindItem(Value object, Value key, Arena& arena) {
  if (object.is(Kind::kUndefined))
    Fail("cannot look inside ", Describe(object));
  if (object.is_dict() || object.is(Kind::kNamespace)) {
    if (key.is_string()) arena.SpendOnText(key.size());
    if (const Value* found = object.dict().Find(key)) return *found;
  } else if (object.is_list() && key.is_integer()) {
    const int64_t size = std::ssize(object.items());
    const int64_t at = key.integer() + (key.integer() < 0 ? size : 0);
    if (at >= 0 && at < size) return object.items()[at];
  } else if (object.is_string() && key.is_integer()) {
    const std::optional<size_t> start =
        OffsetOfChar(object.text(), key.integer(), arena);
    if (!start || *start == object.size()) return std::nullopt;
    size_t end = *start;
    text::NextChar(object.text(), end);
    return Value::String(object.text().substr(*start, end - *start));
  }
  return std::nullopt;
}

std::optional<Value> BindMethod(Value object, absl::string_view name,
                                Arena& arena) {
  const Builtin* method = FindMethod(object, name);
  if (method == nullptr) return std::nullopt;
  if (method->function == nullptr) return Value::Undefined(name);
  return NewFunction(*method, object, arena);
}

}  // namespace

Value Apply(Operator op, Value a, Value b, Arena& arena) {
  switch (op) {
    case Operator::kEqual:
    case Operator::kNotEqual:
      return Value::Bool(Equal(a, b, arena) == (op == Operator::kEqual));
    case Operator::kIn:
    case Operator::kNotIn:
      return Value::Bool(Contains(b, a, arena) == (op == Operator::kIn));
    case Operator::kLess:
      return Value::Bool(Less(a, b, arena));
    case Operator::kGreater:
      return Value::Bool(Less(b, a, arena));
    case Operator::kLessEqual:
      return Value::Bool(Less(a, b, arena) || Equal(a, b, arena));
    case Operator::kGreaterEqual:
      return Value::Bool(Less(b, a, arena) || Equal(a, b, arena));
    case Operator::kConcatenate:
      return arena.Concatenate(ToStr(a, arena).text(), ToStr(b, arena).text());
    default:
      break;
  }
  if (a.is_number() && b.is_number()) return Arithmetic(op, a, b);
  if (op == Operator::kAdd && a.kind() == b.kind()) {
    if (a.is_list()) return arena.Concatenate(a.items(), b.items(), a.kind());
    if (a.is_markup() || b.is_markup()) {
      return arena
          .Concatenate(EscapeHtml(a, arena).text(), EscapeHtml(b, arena).text())
          .AsMarkup();
    }
    if (a.is_string()) return arena.Concatenate(a.text(), b.text());
  }
  if (op == Operator::kMultiply) {
    if (a.is_integer()) std::swap(a, b);
    if ((a.is_string() || a.is_list()) && b.is_integer())
      return Repeat(a, b.integer(), arena);
  }
  if (op == Operator::kModulo && a.is_string()) {
    return FormatPercent(
        a.text(), b.is(Kind::kTuple) ? b.items() : Value::Items(&b, 1), arena);
  }
  Fail("cannot apply ", kArithmeticSigns[static_cast<int>(op)], " to ",
       Describe(a), " and ", Describe(b));
}

bool IsTrue(Value value) {
  if (value.is_number()) return value.number() != 0;
  if (value.is_string() || value.is_list()) return value.size() > 0;
  if (value.is_dict()) return !value.dict().entries().empty();
  return !value.is_nothing();
}

bool Equal(Value a, Value b, Arena& arena) {
  const Arena::Level level(arena);
  if (a.is_integer() && b.is_integer()) return a.integer() == b.integer();
  if (a.is_number() && b.is_number()) return a.number() == b.number();
  if (a.kind() != b.kind()) return false;
  if (a.is_nothing()) return true;
  if (a.size() != b.size()) return false;
  if (a.address() == b.address()) return true;
  if (a.is_string()) {
    // In pieces, so that texts that differ early cost little.
    constexpr size_t kPiece = 256;
    for (size_t at = 0; at < a.size(); at += kPiece) {
      if (a.text().substr(at, kPiece) != b.text().substr(at, kPiece))
        return false;
      arena.Spend(1);
    }
    return true;
  }
  if (a.is_list()) {
    return std::equal(a.items().begin(), a.items().end(), b.items().begin(),
                      [&](Value x, Value y) { return Equal(x, y, arena); });
  }
  if (!a.is_dict()) return false;
  const auto entries = a.dict().entries();
  return entries.size() == b.dict().entries().size() &&
         std::all_of(
             entries.begin(), entries.end(), [&](const Dict::Entry& entry) {
               const Value* other = b.dict().Find(AsKey(entry.first, arena));
               return other != nullptr && Equal(entry.second, *other, arena);
             });
}

bool Less(Value a, Value b, Arena& arena) {
  const Arena::Level level(arena);
  if (a.is_integer() && b.is_integer()) return a.integer() < b.integer();
  if (a.is_number() && b.is_number()) return a.number() < b.number();
  if (a.is_string() && b.is_string()) {
    arena.SpendOnText(std::min(a.size(), b.size()));
    return a.text() < b.text();  // UTF-8 sorts as its code points do.
  }
  if (!a.is_list() || a.kind() != b.kind())
    Fail("cannot order ", Describe(a), " and ", Describe(b));
  for (size_t i = 0; i < std::min(a.size(), b.size()); ++i) {
    if (!Equal(a.items()[i], b.items()[i], arena))
      return Less(a.items()[i], b.items()[i], arena);
  }
  return a.size() < b.size();
}

void SortByFirst(std::vector<Dict::Entry>& entries, bool reverse,
                 Arena& arena) {
  std::stable_sort(entries.begin(), entries.end(),
                   [&](const Dict::Entry& a, const Dict::Entry& b) {
                     return reverse ? Less(b.first, a.first, arena)
                                    : Less(a.first, b.first, arena);
                   });
}

std::string Describe(Value value) {
  if (!value.is(Kind::kUndefined))
    return absl::StrCat("a value of type ", value.type_name());
  constexpr size_t kLongestName = 100;
  if (value.size() == 0 || value.size() > kLongestName)
    return "an undefined value";
  return absl::StrCat("the undefined value '", value.text(), "'");
}

int64_t AsInteger(Value value) {
  if (!value.is_integer()) Fail("expected an integer, not ", Describe(value));
  return value.integer();
}

absl::string_view AsText(Value value) {
  if (!value.is_string()) Fail("expected a string, not ", Describe(value));
  return value.text();
}

Value AsKey(Value value, Arena& arena) {
  if (value.kind() > Kind::kString) Fail(Describe(value), " cannot be a key");
  // NaN equals nothing, so each would be a new key with the same hash.
  if (value.is(Kind::kFloat) && std::isnan(value.number()))
    Fail("nan cannot be a key");
  arena.SpendOnText(value.size());
  return value;
}

int64_t Length(Value value, Arena& arena) {
  if (value.is_string()) return CountChars(value.text(), arena);
  if (value.is_list()) return std::ssize(value.items());
  if (value.is_dict()) return std::ssize(value.dict().entries());
  if (!value.is(Kind::kUndefined)) Fail(Describe(value), " has no length");
  return 0;
}

Value::Items Iterate(Value value, Arena& arena) {
  if (value.is_list()) return value.items();
  if (value.is(Kind::kUndefined)) return {};
  if (value.is(Kind::kGenerator))
    return std::exchange(value.as<Value::Items>(), {});
  if (value.is_string())
    return arena.NewList(SplitChars(value.text(), arena)).items();
  if (!value.is_dict()) Fail(Describe(value), " is not iterable");
  std::vector<Value> keys;
  for (const Dict::Entry& entry : value.dict().entries())
    keys.push_back(entry.first);
  return arena.NewList(keys).items();
}

Value Pairs(std::span<const Dict::Entry> entries, Arena& arena) {
  std::vector<Value> pairs;
  for (const auto& [key, value] : entries) {
    const Value pair[] = {key, value};
    pairs.push_back(arena.NewList(pair, Kind::kTuple));
  }
  return arena.NewList(pairs);
}

Value GetAttribute(Value object, absl::string_view name, Arena& arena) {
  if (const std::optional<Value> method = BindMethod(object, name, arena))
    return *method;
  return FindItem(object, Value::String(name), arena)
      .value_or(Value::Undefined(name));
}

Value GetItem(Value object, Value key, Arena& arena) {
  if (const std::optional<Value> item = FindItem(object, key, arena))
    return *item;
  if (!key.is_string()) return {};
  return BindMethod(object, key.text(), arena)
      .value_or(Value::Undefined(key.text()));
}

Value Slice(Value object, Value start, Value stop, Value step, Arena& arena) {
  if (!object.is_string() && !object.is_list())
    Fail("cannot slice ", Describe(object));
  const int64_t stride =
      step.is(Kind::kNone)
          ? 1
          : std::clamp<int64_t>(AsInteger(step), -INT32_MAX, INT32_MAX);
  if (stride == 0) Fail("the step of a slice cannot be zero");
  if (object.is_string() && stride == 1) {
    const auto offset = [&](Value bound, size_t absent) {
      if (bound.is(Kind::kNone)) return absent;
      const int64_t index = AsInteger(bound);
      return OffsetOfChar(object.text(), index, arena)
          .value_or(index < 0 ? 0 : object.size());
    };
    const size_t begin = offset(start, 0);
    return Value::String(object.text().substr(
        begin, std::max(begin, offset(stop, object.size())) - begin));
  }

  const Value::Items items = Iterate(object, arena);
  const int64_t size = std::ssize(items);
  const int64_t low = stride > 0 ? 0 : -1;
  const int64_t high = size + low;
  const auto position = [&](Value bound, int64_t absent) {
    if (bound.is(Kind::kNone)) return absent;
    const int64_t index = AsInteger(bound);
    return std::clamp(index < 0 ? index + size : index, low, high);
  };
  const int64_t begin = position(start, stride > 0 ? low : high);
  const int64_t end = position(stop, stride > 0 ? high : low);
  if (stride == 1)
    return Value::List(items.subspan(begin, std::max(begin, end) - begin),
                       object.kind());
  std::vector<Value> chosen;
  for (int64_t i = begin; stride > 0 ? i < end : i > end; i += stride)
    chosen.push_back(items[i]);
  if (object.is_list()) return arena.NewList(chosen, object.kind());
  std::string text;
  for (const Value character : chosen) arena.Append(text, character.text());
  return arena.NewString(text);
}

}  // namespace anyshard::jinja
