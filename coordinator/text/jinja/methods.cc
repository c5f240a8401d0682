// The methods of Python's str, list and dict.

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/error.h"
#include "coordinator/text/jinja/operators.h"
#include "coordinator/text/jinja/print.h"
#include "coordinator/text/jinja/strings.h"

namespace anyshard::jinja {
namespace {

template <Case kCase>
Value ToCase(const Call& call) {
  return ChangeCase(call.OnlySelf().text(), kCase, call.arena);
}

template <Sides kSides>
Value StripSides(const Call& call) {
  return Value::String(Strip(call.self.text(),
                             OptionalText(call.Bind("chars")[0]), kSides,
                             call.arena));
}

template <Sides kFrom>
Value SplitFrom(const Call& call) {
  const auto [separator, cuts] = call.Bind("sep", "maxsplit");
  return call.arena.NewList(Split(call.self.text(), OptionalText(separator),
                                  OptionalInteger(cuts).value_or(-1), kFrom,
                                  call.arena));
}

template <Sides kFrom>
Value Partition(const Call& call) {
  const Value separator = Required(call.Bind("sep")[0]);
  std::vector<Value> parts =
      Split(call.self.text(), AsText(separator), 1, kFrom, call.arena);
  if (parts.size() == 2) {
    parts.insert(parts.begin() + 1, separator);
  } else {
    parts.insert(kFrom == kLeft ? parts.end() : parts.begin(), 2,
                 Value::String(""));
  }
  return call.arena.NewList(parts, Kind::kTuple);
}

Value Lines(const Call& call) {
  return call.arena.NewList(SplitLines(
      call.self.text(), IsSet(call.Bind("keepends")[0]), call.arena));
}

bool HasAffix(absl::string_view text, Value affix, Sides side, Arena& arena) {
  arena.SpendOnText(AsText(affix).size());
  return side == kLeft ? absl::StartsWith(text, affix.text())
                       : absl::EndsWith(text, affix.text());
}

// The part of the text that a method's `start` and `end` select.
absl::string_view Window(const Call& call, const Argument& start,
                         const Argument& end) {
  const Value none = Value::None();
  return Slice(call.self, start.value_or(none), end.value_or(none), none,
               call.arena)
      .text();
}

template <Sides kSide>
Value TestAffix(const Call& call) {
  const auto [wanted, start, end] = call.Bind("affix", "start", "end");
  const Value one = Required(wanted);
  const absl::string_view text = Window(call, start, end);
  for (const Value affix :
       one.is(Kind::kTuple) ? one.items() : Value::Items(&one, 1)) {
    if (HasAffix(text, affix, kSide, call.arena)) return Value::Bool(true);
  }
  return Value::Bool(false);
}

template <Sides kSide>
Value RemoveAffix(const Call& call) {
  const Value affix = Required(call.Bind("affix")[0]);
  const absl::string_view text = call.self.text();
  if (!HasAffix(text, affix, kSide, call.arena)) return call.self;
  return Value::String(text.substr(kSide == kLeft ? affix.size() : 0,
                                   text.size() - affix.size()));
}

template <Sides kFrom>
Value FindFrom(const Call& call) {
  const auto [part, start, end] = call.Bind("sub", "start", "end");
  const absl::string_view window = Window(call, start, end);
  const size_t at = (kFrom == kLeft ? Find : FindLast)(
      window, AsText(Required(part)), call.arena);
  if (at == absl::string_view::npos) return Value::Int(-1);
  const absl::string_view text = call.self.text();
  return Value::Int(
      CountChars(text.substr(0, window.data() - text.data() + at), call.arena));
}

Value IndexOfText(const Call& call) {
  const Value at = FindFrom<kLeft>(call);
  if (at.integer() < 0) Fail("index did not find the text");
  return at;
}

Value CountText(const Call& call) {
  const auto [part, start, end] = call.Bind("sub", "start", "end");
  const absl::string_view window = Window(call, start, end);
  if (AsText(Required(part)).empty())
    return Value::Int(CountChars(window, call.arena) + 1);
  return Value::Int(
      std::ssize(Split(window, part->text(), -1, kLeft, call.arena)) - 1);
}

Value ReplaceText(const Call& call) {
  const auto [from, to, count] = call.Bind("old", "new", "count");
  return Replace(call.self.text(), AsText(Required(from)), AsText(Required(to)),
                 OptionalInteger(count).value_or(-1), call.arena);
}

Value JoinTexts(const Call& call) {
  std::string out;
  absl::string_view separator;
  for (const Value item :
       Iterate(Required(call.Bind("iterable")[0]), call.arena)) {
    call.arena.Append(out, std::exchange(separator, call.self.text()));
    call.arena.Append(out, AsText(item));
  }
  return call.arena.NewString(out);
}

Value FormatField(const Call& call, absl::string_view field, size_t& next) {
  size_t index = 0;
  if (field.empty()) index = next++;
  if (field.empty() || absl::SimpleAtoi(field, &index)) {
    if (index >= call.positional.size())
      Fail("too few arguments for the format");
    return call.positional[index];
  }
  for (const auto& [name, value] : call.named) {
    call.arena.SpendOnText(field.size());
    if (name == field) return value;
  }
  Fail(
      "format supports only fields such as {}, {0} and the {name} of an "
      "argument");
}

Value Format(const Call& call) {
  absl::string_view rest = call.self.text();
  std::string out;
  size_t next = 0;
  for (size_t at; (at = rest.find_first_of("{}")) != absl::string_view::npos;) {
    const bool doubled = at + 1 < rest.size() && rest[at + 1] == rest[at];
    call.arena.Append(out, rest.substr(0, at + doubled));
    const size_t end = doubled ? at + 1 : rest.find('}', at);
    if (end == absl::string_view::npos || end == at)
      Fail("the format has a lone brace");
    call.arena.SpendOnText(end - at);
    if (!doubled)
      AppendStr(FormatField(call, rest.substr(at + 1, end - at - 1), next), out,
                call.arena);
    rest.remove_prefix(end + 1);
  }
  call.arena.Append(out, rest);
  return call.arena.NewString(out);
}

Value CountItems(const Call& call) {
  const Value wanted = Required(call.Bind("value")[0]);
  const Value::Items items = call.self.items();
  return Value::Int(std::count_if(items.begin(), items.end(), [&](Value item) {
    return Equal(item, wanted, call.arena);
  }));
}

Value IndexOfItem(const Call& call) {
  const Value wanted = Required(call.Bind("value")[0]);
  for (int64_t i = 0; i < std::ssize(call.self.items()); ++i) {
    if (Equal(call.self.items()[i], wanted, call.arena)) return Value::Int(i);
  }
  Fail("index did not find the item");
}

Value Get(const Call& call) {
  const auto [key, fallback] = call.Bind("key", "default");
  const Value* found = call.self.dict().Find(AsKey(Required(key), call.arena));
  return found != nullptr ? *found : fallback.value_or(Value::None());
}

Value Keys(const Call& call) {
  return Value::List(Iterate(call.OnlySelf(), call.arena));
}

Value Values(const Call& call) {
  std::vector<Value> values;
  const Value self = call.OnlySelf();
  for (const Dict::Entry& entry : self.dict().entries())
    values.push_back(entry.second);
  return call.arena.NewList(values);
}

Value Entries(const Call& call) {
  return Pairs(call.OnlySelf().dict().entries(), call.arena);
}

// Nothing can change the original.
Value Copy(const Call& call) { return call.OnlySelf(); }

constexpr Builtin kStringMethods[] = {
    {"capitalize", ToCase<Case::kCapitalize>},
    {"count", CountText},
    {"endswith", TestAffix<kRight>},
    {"find", FindFrom<kLeft>},
    {"format", Format},
    {"index", IndexOfText},
    {"join", JoinTexts},
    {"lower", ToCase<Case::kLower>},
    {"lstrip", StripSides<kLeft>},
    {"partition", Partition<kLeft>},
    {"removeprefix", RemoveAffix<kLeft>},
    {"removesuffix", RemoveAffix<kRight>},
    {"replace", ReplaceText},
    {"rfind", FindFrom<kRight>},
    {"rpartition", Partition<kRight>},
    {"rsplit", SplitFrom<kRight>},
    {"rstrip", StripSides<kRight>},
    {"split", SplitFrom<kLeft>},
    {"splitlines", Lines},
    {"startswith", TestAffix<kLeft>},
    {"strip", StripSides<kBoth>},
    {"title", ToCase<Case::kTitle>},
    {"upper", ToCase<Case::kUpper>},
};

constexpr Builtin kListMethods[] = {
    {"copy", Copy},
    {"count", CountItems},
    {"index", IndexOfItem},
    {"append"},
    {"clear"},
    {"extend"},
    {"insert"},
    {"pop"},
    {"remove"},
    {"reverse"},
    {"sort"},
};

constexpr Builtin kDictMethods[] = {
    {"copy", Copy}, {"get", Get},       {"items", Entries},
    {"keys", Keys}, {"values", Values}, {"clear"},
    {"pop"},        {"popitem"},        {"setdefault"},
    {"update"},
};

}  // namespace

const Builtin* FindMethod(Value self, absl::string_view name) {
  if (self.is_dict()) return FindIn(kDictMethods, name);
  if (self.is_string()) return FindIn(kStringMethods, name);
  return self.is_list() ? FindIn(kListMethods, name) : nullptr;
}

}  // namespace anyshard::jinja
