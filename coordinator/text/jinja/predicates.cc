// Jinja's tests, as in `x is defined`.

#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/operators.h"

namespace anyshard::jinja {
namespace {

template <Kind... kKinds>
Value HasKind(const Call& call) {
  const Kind kind = call.OnlySelf().kind();
  return Value::Bool(((kind == kKinds) || ...));
}

template <Operator kOperator>
Value Compares(const Call& call) {
  return Apply(kOperator, call.self, Required(call.Bind("other")[0]),
               call.arena);
}

template <bool kWanted>
Value IsBool(const Call& call) {
  return Value::Bool(call.OnlySelf().is(Kind::kBool) &&
                     IsTrue(call.self) == kWanted);
}

Value Leaves(const Call& call, Value divisor, int rest) {
  return Value::Bool(
      Equal(Apply(Operator::kModulo, call.self, divisor, call.arena),
            Value::Int(rest), call.arena));
}

template <int kRest>
Value HasParity(const Call& call) {
  call.Bind();
  return Leaves(call, Value::Int(2), kRest);
}

Value IsDivisibleBy(const Call& call) {
  return Leaves(call, Required(call.Bind("num")[0]), 0);
}

Value IsDefined(const Call& call) {
  return Value::Bool(!call.OnlySelf().is(Kind::kUndefined));
}

Value IsSameAs(const Call& call) {
  const Value a = call.self;
  const Value b = Required(call.Bind("other")[0]);
  if (a.kind() != b.kind() || a.is(Kind::kUndefined)) return Value::Bool(false);
  if (a.kind() <= Kind::kString) return Value::Bool(Equal(a, b, call.arena));
  return Value::Bool(a.address() == b.address() && a.size() == b.size());
}

// As in Jinja, an undefined value passes for a sequence and for a function.
constexpr Builtin kTests[] = {
    {"!=", Compares<Operator::kNotEqual>},
    {"<", Compares<Operator::kLess>},
    {"<=", Compares<Operator::kLessEqual>},
    {"==", Compares<Operator::kEqual>},
    {">", Compares<Operator::kGreater>},
    {">=", Compares<Operator::kGreaterEqual>},
    {"boolean", HasKind<Kind::kBool>},
    {"callable",
     HasKind<Kind::kUndefined, Kind::kFunction, Kind::kMacro, Kind::kLoop>},
    {"defined", IsDefined},
    {"divisibleby", IsDivisibleBy},
    {"eq", Compares<Operator::kEqual>},
    {"equalto", Compares<Operator::kEqual>},
    {"even", HasParity<0>},
    {"false", IsBool<false>},
    {"float", HasKind<Kind::kFloat>},
    {"ge", Compares<Operator::kGreaterEqual>},
    {"greaterthan", Compares<Operator::kGreater>},
    {"gt", Compares<Operator::kGreater>},
    {"in", Compares<Operator::kIn>},
    {"integer", HasKind<Kind::kInt, Kind::kBigInt>},
    {"iterable", HasKind<Kind::kUndefined, Kind::kString, Kind::kList,
                         Kind::kTuple, Kind::kDict, Kind::kGenerator>},
    {"le", Compares<Operator::kLessEqual>},
    {"lessthan", Compares<Operator::kLess>},
    {"lt", Compares<Operator::kLess>},
    {"mapping", HasKind<Kind::kDict>},
    {"ne", Compares<Operator::kNotEqual>},
    {"none", HasKind<Kind::kNone>},
    {"number", HasKind<Kind::kBool, Kind::kInt, Kind::kBigInt, Kind::kFloat>},
    {"odd", HasParity<1>},
    {"sameas", IsSameAs},
    {"sequence", HasKind<Kind::kUndefined, Kind::kString, Kind::kList,
                         Kind::kTuple, Kind::kDict>},
    {"string", HasKind<Kind::kString>},
    {"true", IsBool<true>},
    {"undefined", HasKind<Kind::kUndefined>},
};

}  // namespace

const Builtin* FindTest(absl::string_view name) { return FindIn(kTests, name); }

}  // namespace anyshard::jinja
