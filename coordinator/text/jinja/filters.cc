// Jinja's filters, as in `x | trim`.

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/error.h"
#include "coordinator/text/jinja/operators.h"
#include "coordinator/text/jinja/print.h"
#include "coordinator/text/jinja/strings.h"

namespace anyshard::jinja {
namespace {

absl::string_view SelfText(const Call& call) {
  return ToStr(call.self, call.arena).text();
}

Value::Items SelfItems(const Call& call) {
  const Value::Items items = Iterate(call.self, call.arena);
  call.arena.Spend(items.size());
  return items;
}

// Follows a path such as "function.name" or "0", if there is one.
Value Follow(Value item, const Argument& path, Arena& arena) {
  if (!path || path->is(Kind::kNone)) return item;
  if (!path->is_string()) return GetItem(item, *path, arena);
  arena.SpendOnText(path->size());
  for (const absl::string_view part : absl::StrSplit(path->text(), '.')) {
    uint32_t index = 0;
    item = GetItem(item,
                   absl::SimpleAtoi(part, &index) ? Value::Int(index)
                                                  : Value::String(part),
                   arena);
  }
  return item;
}

// Each item, after the key by which it is compared.
std::vector<Dict::Entry> Keyed(Value::Items items, const Argument& path,
                               const Argument& case_sensitive, Arena& arena) {
  arena.ExpectItems(items.size());
  std::vector<Dict::Entry> keyed;
  for (const Value item : items) {
    const Value key = Follow(item, path, arena);
    const bool fold = key.is_string() && !IsSet(case_sensitive);
    keyed.emplace_back(fold ? ChangeCase(key.text(), Case::kLower, arena) : key,
                       item);
  }
  return keyed;
}

Value Sorted(std::vector<Dict::Entry> keyed, const Argument& reverse,
             Arena& arena) {
  SortByFirst(keyed, IsSet(reverse), arena);
  std::vector<Value> items;
  for (const Dict::Entry& entry : keyed) items.push_back(entry.second);
  return arena.NewList(items);
}

// A width stands for that many spaces.
absl::string_view Indentation(Value width, Arena& arena) {
  if (width.is_string()) return width.text();
  return Apply(Operator::kMultiply, Value::String(" "), width, arena).text();
}

// Text.

template <Case kCase>
Value CaseFilter(const Call& call) {
  call.Bind();
  return ChangeCase(SelfText(call), kCase, call.arena);
}

Value String(const Call& call) { return ToStr(call.OnlySelf(), call.arena); }
Value Safe(const Call& call) { return String(call).AsMarkup(); }
Value Escape(const Call& call) { return EscapeHtml(String(call), call.arena); }

Value Trim(const Call& call) {
  return Value::String(Strip(SelfText(call),
                             OptionalText(call.Bind("chars")[0]), kBoth,
                             call.arena))
      .AsMarkup(call.self.is_markup());
}

Value ReplaceFilter(const Call& call) {
  const auto [from, to, count] = call.Bind("old", "new", "count");
  return Replace(SelfText(call), ToStr(Required(from), call.arena).text(),
                 ToStr(Required(to), call.arena).text(),
                 OptionalInteger(count).value_or(-1), call.arena);
}

Value FormatFilter(const Call& call) {
  if (!call.named.empty()) Fail("format with named arguments is not supported");
  return FormatPercent(SelfText(call), call.positional, call.arena);
}

Value Indent(const Call& call) {
  const auto [width, first, blank] = call.Bind("width", "first", "blank");
  const absl::string_view indentation =
      Indentation(width.value_or(Value::Int(4)), call.arena);
  const Value text = call.arena.Concatenate(AsText(call.self), "\n");
  const std::vector<Value> lines = SplitLines(text.text(), false, call.arena);
  std::string out;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i > 0) out += '\n';
    if (i == 0 ? IsSet(first) : IsSet(blank) || lines[i].size() > 0)
      call.arena.Append(out, indentation);
    call.arena.Append(out, lines[i].text());
  }
  return call.arena.NewString(out);
}

Value Json(const Call& call) {
  const auto [ensure_ascii, indent, separators, sort_keys] =
      call.Bind("ensure_ascii", "indent", "separators", "sort_keys");
  JsonStyle style = {.ensure_ascii = IsSet(ensure_ascii),
                     .sort_keys = IsSet(sort_keys)};
  if (indent && !indent->is(Kind::kNone)) {
    style.indent = Indentation(*indent, call.arena);
    style.after_item = ",";
  }
  if (separators && !separators->is(Kind::kNone)) {
    const Value::Items pair = Iterate(*separators, call.arena);
    if (pair.size() != 2) Fail("the separators of tojson must be a pair");
    style.after_item = AsText(pair[0]);
    style.after_key = AsText(pair[1]);
  }
  return ToJson(call.self, style, call.arena);
}

// Numbers.

std::optional<double> ReadNumber(const Call& call) {
  if (call.self.is(Kind::kUndefined))
    Fail(Describe(call.self), " is no number");
  if (call.self.is_number()) return call.self.number();
  if (!call.self.is_string()) return std::nullopt;
  call.arena.SpendOnText(call.self.size());
  double number = 0;
  if (!absl::SimpleAtod(call.self.text(), &number)) return std::nullopt;
  return number;
}

Value ToFloat(const Call& call) {
  const Value fallback = call.Bind("default")[0].value_or(Value::Float(0));
  const std::optional<double> number = ReadNumber(call);
  return number ? Value::Float(*number) : fallback;
}

Value ToInt(const Call& call) {
  const Value fallback = call.Bind("default")[0].value_or(Value::Int(0));
  if (call.self.is_integer()) return Value::Int(call.self.integer());
  if (call.self.is(Kind::kBigInt)) return call.self;
  const std::optional<double> number = ReadNumber(call);
  if (!number || !std::isfinite(*number)) return fallback;
  if (int64_t exact = 0;
      call.self.is_string() && absl::SimpleAtoi(call.self.text(), &exact))
    return Value::Int(exact);
  if (std::abs(*number) >= 0x1p63)
    Fail("integers beyond 64 bits are not supported");
  return Value::Int(static_cast<int64_t>(*number));
}

Value Abs(const Call& call) {
  const bool negative = Less(call.OnlySelf(), Value::Int(0), call.arena);
  return Apply(Operator::kMultiply, call.self, Value::Int(negative ? -1 : 1),
               call.arena);
}

Value Round(const Call& call) {
  const auto [precision, method] = call.Bind("precision", "method");
  const int64_t digits = OptionalInteger(precision).value_or(0);
  const absl::string_view how = OptionalText(method).value_or("common");
  if (!call.self.is_number()) Fail("cannot round ", Describe(call.self));
  if (digits < 0 || digits > 20) Fail("round supports 0 to 20 digits");
  double number = call.self.number();
  if (how == "common") {
    // Printing rounds the exact value, as Python does.
    const bool rounded =
        call.self.is(Kind::kFloat) &&
        absl::SimpleAtod(
            absl::StrFormat("%.*f", static_cast<int>(digits), number), &number);
    return rounded ? Value::Float(number) : call.self;
  }
  if (how != "ceil" && how != "floor")
    Fail("the method of round must be common, ceil or floor");
  const double scale = std::pow(10.0, digits);
  return Value::Float(
      (how == "ceil" ? std::ceil(number * scale) : std::floor(number * scale)) /
      scale);
}

// Collections.

Value Default(const Call& call) {
  const auto [fallback, boolean] = call.Bind("default_value", "boolean");
  const bool missing =
      IsSet(boolean) ? !IsTrue(call.self) : call.self.is(Kind::kUndefined);
  return missing ? fallback.value_or(Value::String("")) : call.self;
}

Value Count(const Call& call) {
  return Value::Int(Length(call.OnlySelf(), call.arena));
}
Value List(const Call& call) {
  return Value::List(Iterate(call.OnlySelf(), call.arena));
}

Value First(const Call& call) {
  if (call.OnlySelf().is_string())
    return GetItem(call.self, Value::Int(0), call.arena);
  const Value::Items items = Iterate(call.self, call.arena);
  if (items.empty()) return {};
  if (call.self.is(Kind::kGenerator))
    call.self.as<Value::Items>() = items.subspan(1);
  return items.front();
}

Value Last(const Call& call) {
  return GetItem(call.OnlySelf().is_string() ? call.self : List(call),
                 Value::Int(-1), call.arena);
}

Value Reverse(const Call& call) {
  const Value reversed =
      Slice(call.OnlySelf().is_string() ? call.self : List(call), Value::None(),
            Value::None(), Value::Int(-1), call.arena);
  return call.self.is_string() || call.self.is(Kind::kGenerator)
             ? reversed
             : call.arena.NewGenerator(reversed.items());
}

Value SelfPairs(const Call& call) {
  if (!call.self.is_dict())
    Fail(call.name, " needs a mapping, not ", Describe(call.self));
  return Pairs(call.self.dict().entries(), call.arena);
}

Value Items(const Call& call) {
  return call.arena.NewGenerator(call.OnlySelf().is(Kind::kUndefined)
                                     ? Value::Items()
                                     : SelfPairs(call).items());
}

Value DictSort(const Call& call) {
  const auto [case_sensitive, by, reverse] =
      call.Bind("case_sensitive", "by", "reverse");
  const absl::string_view part = OptionalText(by).value_or("key");
  if (part != "key" && part != "value")
    Fail("dictsort sorts by key or by value");
  return Sorted(Keyed(SelfPairs(call).items(), Value::Int(part == "value"),
                      case_sensitive, call.arena),
                reverse, call.arena);
}

Value Sort(const Call& call) {
  const auto [reverse, case_sensitive, path] =
      call.Bind("reverse", "case_sensitive", "attribute");
  return Sorted(Keyed(SelfItems(call), path, case_sensitive, call.arena),
                reverse, call.arena);
}

Value Unique(const Call& call) {
  const auto [case_sensitive, path] = call.Bind("case_sensitive", "attribute");
  Dict& seen = call.arena.NewDict();
  std::vector<Value> items;
  for (const auto& [key, item] :
       Keyed(SelfItems(call), path, case_sensitive, call.arena)) {
    if (seen.Find(AsKey(key, call.arena)) != nullptr) continue;
    call.arena.Set(seen, key, item);
    items.push_back(item);
  }
  return call.arena.NewGenerator(items);
}

template <Operator kBeats>
Value Extreme(const Call& call) {
  const auto [case_sensitive, path] = call.Bind("case_sensitive", "attribute");
  std::optional<Dict::Entry> best;
  for (const Dict::Entry& entry :
       Keyed(SelfItems(call), path, case_sensitive, call.arena)) {
    if (!best || IsTrue(Apply(kBeats, entry.first, best->first, call.arena)))
      best = entry;
  }
  return best ? best->second : Value();
}

Value Sum(const Call& call) {
  const auto [path, start] = call.Bind("attribute", "start");
  Value sum = start.value_or(Value::Int(0));
  for (const Value item : SelfItems(call))
    sum =
        Apply(Operator::kAdd, sum, Follow(item, path, call.arena), call.arena);
  return sum;
}

Value Join(const Call& call) {
  const auto [glue, path] = call.Bind("d", "attribute");
  const Value between = ToStr(glue.value_or(Value()), call.arena);
  std::string out;
  absl::string_view separator;
  for (const Value item : SelfItems(call)) {
    call.arena.Append(out, std::exchange(separator, between.text()));
    AppendStr(Follow(item, path, call.arena), out, call.arena);
  }
  return call.arena.NewString(out);
}

// Applies to `item` the filter or test that positional argument `at` names.
Value Delegate(const Call& call, size_t at,
               const Builtin* (*find)(absl::string_view), Value item) {
  const Arena::Level level(call.arena);
  const absl::string_view name = AsText(call.positional[at]);
  const Builtin* builtin = find(name);
  if (builtin == nullptr) Fail("'", name, "' is not supported in ", call.name);
  return builtin->function(
      {call.arena, name, item, call.positional.subspan(at + 1), call.named});
}

Value Map(const Call& call) {
  std::vector<Value> items;
  for (const Value item :
       IsTrue(call.self) ? SelfItems(call) : Value::Items()) {
    if (!call.positional.empty()) {
      items.push_back(Delegate(call, 0, FindFilter, item));
      continue;
    }
    const auto [path, fallback] = call.Bind("attribute", "default");
    const Value found = Follow(item, Required(path), call.arena);
    items.push_back(found.is(Kind::kUndefined) && fallback &&
                            !fallback->is(Kind::kNone)
                        ? *fallback
                        : found);
  }
  return call.arena.NewGenerator(items);
}

template <bool kKeep, bool kByAttribute>
Value Select(const Call& call) {
  if (kByAttribute && call.positional.empty())
    Fail(call.name, " needs an attribute");
  std::vector<Value> items;
  for (const Value item :
       IsTrue(call.self) ? SelfItems(call) : Value::Items()) {
    Value subject =
        kByAttribute ? Follow(item, call.positional[0], call.arena) : item;
    if (call.positional.size() > size_t{kByAttribute})
      subject = Delegate(call, kByAttribute, FindTest, subject);
    if (IsTrue(subject) == kKeep) items.push_back(item);
  }
  return call.arena.NewGenerator(items);
}

constexpr Builtin kFilters[] = {
    {"abs", Abs},
    {"capitalize", CaseFilter<Case::kCapitalize>},
    {"count", Count},
    {"d", Default},
    {"default", Default},
    {"dictsort", DictSort},
    {"e", Escape},
    {"escape", Escape},
    {"first", First},
    {"float", ToFloat},
    {"format", FormatFilter},
    {"indent", Indent},
    {"int", ToInt},
    {"items", Items},
    {"join", Join},
    {"last", Last},
    {"length", Count},
    {"list", List},
    {"lower", CaseFilter<Case::kLower>},
    {"map", Map},
    {"max", Extreme<Operator::kGreater>},
    {"min", Extreme<Operator::kLess>},
    {"reject", Select<false, false>},
    {"rejectattr", Select<false, true>},
    {"replace", ReplaceFilter},
    {"reverse", Reverse},
    {"round", Round},
    {"safe", Safe},
    {"select", Select<true, false>},
    {"selectattr", Select<true, true>},
    {"sort", Sort},
    {"string", String},
    {"sum", Sum},
    {"title", CaseFilter<Case::kTitleFilter>},
    {"tojson", Json},
    {"trim", Trim},
    {"unique", Unique},
    {"upper", CaseFilter<Case::kUpper>},
};

}  // namespace

const Builtin* FindFilter(absl::string_view name) {
  return FindIn(kFilters, name);
}

}  // namespace anyshard::jinja
