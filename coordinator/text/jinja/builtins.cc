#include "coordinator/text/jinja/builtins.h"

#include <algorithm>
#include <ctime>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "coordinator/text/jinja/error.h"
#include "coordinator/text/jinja/operators.h"
#include "coordinator/text/jinja/print.h"
#include "coordinator/text/unicode.h"

namespace anyshard::jinja {
namespace {

Value MakeRange(const Call& call) {
  const auto [first, second, third] = call.Bind("start", "stop", "step");
  int64_t at = second ? AsInteger(Required(first)) : 0;
  const int64_t stop = AsInteger(Required(second ? second : first));
  const int64_t step = third ? AsInteger(*third) : 1;
  if (step == 0) Fail("the step of a range cannot be zero");
  std::vector<Value> items;
  while (step > 0 ? at < stop : at > stop) {
    if (items.size() == kMaxRange)
      Fail("a range is longer than the limit of ", kMaxRange, " items");
    items.push_back(Value::Int(at));
    if (__builtin_add_overflow(at, step, &at)) break;
  }
  return call.arena.NewList(items);
}

Value MakeDict(const Call& call) {
  if (call.positional.size() > 1) Fail("too many arguments for ", call.name);
  Dict& dict = call.arena.NewDict();
  for (const Value source : call.positional) {
    for (const Value pair :
         Iterate(source.is_dict() ? Pairs(source.dict().entries(), call.arena)
                                  : source,
                 call.arena)) {
      const Value::Items parts = Iterate(pair, call.arena);
      if (parts.size() != 2) Fail(call.name, " needs pairs of key and value");
      call.arena.Set(dict, AsKey(parts[0], call.arena), parts[1]);
    }
  }
  for (const auto& [name, value] : call.named)
    call.arena.Set(dict, AsKey(Value::String(name), call.arena), value);
  return Value::Object(dict);
}

Value MakeNamespace(const Call& call) {
  return Value::Of(Kind::kNamespace, &MakeDict(call).dict());
}

Value RaiseException(const Call& call) {
  std::string message;
  AppendStr(Required(call.Bind("message")[0]), message, call.arena);
  throw Error{absl::StatusCode::kInvalidArgument, message};
}

Value StrftimeNow(const Call& call) {
  const std::string format(AsText(Required(call.Bind("format")[0])));
  char text[1024];
  call.arena.SpendOnText(format.size() + sizeof(text));
  const std::time_t now = std::time(nullptr);
  std::tm local = {};
  localtime_r(&now, &local);
  const absl::string_view date(
      text, std::strftime(text, sizeof(text), format.c_str(), &local));
  if ((date.empty() && !format.empty()) || text::FindInvalidUtf8(date))
    Fail("strftime_now cannot use this format");
  return call.arena.NewString(date);
}

constexpr Builtin kGlobals[] = {
    {"dict", MakeDict},
    {"namespace", MakeNamespace},
    {"raise_exception", RaiseException},
    {"range", MakeRange},
    {"strftime_now", StrftimeNow},
};

}  // namespace

void Call::BindTo(std::span<const absl::string_view> names,
                  std::span<Argument> bound) const {
  if (positional.size() > names.size()) Fail("too many arguments for ", name);
  arena.Spend(names.size() * (1 + named.size()));
  for (size_t i = 0; i < positional.size(); ++i) bound[i] = positional[i];
  for (const auto& [key, value] : named) {
    const size_t at =
        std::find(names.begin(), names.end(), key) - names.begin();
    if (at == names.size()) Fail(name, " takes no argument '", key, "'");
    if (bound[at]) Fail(name, " is given '", key, "' twice");
    bound[at] = value;
  }
}

Value Required(const Argument& argument) {
  if (!argument) Fail("an argument is missing");
  return *argument;
}

bool IsSet(const Argument& flag) { return flag && IsTrue(*flag); }

std::optional<absl::string_view> OptionalText(const Argument& argument) {
  if (!argument || argument->is(Kind::kNone)) return std::nullopt;
  return AsText(*argument);
}

std::optional<int64_t> OptionalInteger(const Argument& argument) {
  if (!argument || argument->is(Kind::kNone)) return std::nullopt;
  return AsInteger(*argument);
}

const Builtin* FindIn(std::span<const Builtin> table, absl::string_view name) {
  for (const Builtin& builtin : table) {
    if (builtin.name == name) return &builtin;
  }
  return nullptr;
}

const Builtin* FindGlobal(absl::string_view name) {
  return FindIn(kGlobals, name);
}

Value NewFunction(const Builtin& builtin, Value self, Arena& arena) {
  const Value parts[] = {Value::Of(Kind::kNone, &builtin), self};
  return arena.NewList(parts, Kind::kFunction);
}

Value CallFunction(Value function, Call call) {
  const Builtin& builtin = function.items()[0].as<const Builtin>();
  call.name = builtin.name;
  call.self = function.items()[1];
  return builtin.function(call);
}

}  // namespace anyshard::jinja
