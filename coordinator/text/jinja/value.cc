#include "coordinator/text/jinja/value.h"

#include <algorithm>
#include <new>

#include "absl/hash/hash.h"
#include "absl/strings/numbers.h"
#include "common/base/range.h"
#include "coordinator/text/jinja/error.h"

namespace anyshard::jinja {
namespace {

// Blocks grow with the arena, since a request keeps its own while it waits.
constexpr size_t kMinBlockBytes = 2 * kKiB;
constexpr size_t kMaxBlockBytes = 64 * kKiB;
constexpr size_t kUnindexedEntries = 8;

[[noreturn]] void OverLimit(absl::string_view what, absl::string_view limit) {
  throw Error{absl::StatusCode::kResourceExhausted,
              absl::StrCat(what, " than the limit of ", limit)};
}

[[noreturn]] void OutOfMemory() {
  OverLimit("rendering takes more memory", FormatBytes(kMaxMemoryBytes));
}

void CheckTextSize(size_t size) {
  if (size > kMaxTextBytes)
    OverLimit("the text grows longer", FormatBytes(kMaxTextBytes));
}

}  // namespace

Value Value::Float(double value) {
  Value result;
  result.kind_ = Kind::kFloat;
  result.float_ = value;
  return result;
}

double Value::number() const {
  if (is_integer()) return static_cast<double>(integer_);
  if (is(Kind::kFloat)) return float_;
  double value = 0;
  return absl::SimpleAtod(text(), &value) ? value : 0;
}

Value Value::operator[](absl::string_view key) const {
  const Value* found = is_dict() ? dict().Find(String(key)) : nullptr;
  return found != nullptr ? *found : Value();
}

std::vector<absl::string_view> Value::keys() const {
  std::vector<absl::string_view> keys;
  for (const Dict::Entry& entry : dict().entries())
    keys.push_back(entry.first.text());
  return keys;
}

absl::string_view Value::type_name() const {
  static constexpr const char* kNames[] = {
      "undefined", "NoneType",  "bool",     "int",   "int",
      "float",     "str",       "list",     "tuple", "dict",
      "Namespace", "generator", "function", "Macro", "LoopContext"};
  return kNames[static_cast<int>(kind_)];
}

size_t Dict::KeyHash::operator()(Value key) const {
  if (key.is_string()) return absl::HashOf(key.text());
  return absl::HashOf(key.is_number() ? key.number() : 0.5);
}

bool Dict::KeyEqual::operator()(Value a, Value b) const {
  if (a.is_string()) return b.is_string() && a.text() == b.text();
  if (a.is_integer() && b.is_integer()) return a.integer() == b.integer();
  if (a.is_number()) return b.is_number() && a.number() == b.number();
  return a.is_nothing() && a.kind() == b.kind();
}

size_t Dict::Position(Value key) const {
  if (index_ != nullptr) {
    const auto found = index_->find(key);
    return found != index_->end() ? found->second : entries_.size();
  }
  size_t at = 0;
  while (at < entries_.size() && !KeyEqual()(entries_[at].first, key)) ++at;
  return at;
}

const Value* Dict::Find(Value key) const {
  const size_t at = Position(key);
  return at < entries_.size() ? &entries_[at].second : nullptr;
}

char* Arena::Allocate(size_t size) {
  size = RoundUp(static_cast<int64_t>(size), alignof(Value));
  if (size > free_.size()) {
    const size_t usual =
        std::clamp<size_t>(bytes_, kMinBlockBytes, kMaxBlockBytes);
    const bool alone = size > usual / 4;
    const size_t block = alone ? size : usual;
    bytes_ += static_cast<int64_t>(block);
    char* start = blocks_.emplace_back(new char[block]).get();
    if (alone) return start;
    free_ = {start, block};
  }
  return std::exchange(free_, free_.subspan(size)).data();
}

Value Arena::NewString(absl::string_view text) {
  char* copy = Allocate(text.size());
  std::copy(text.begin(), text.end(), copy);
  return Value::String({copy, text.size()});
}

Value Arena::NewList(Value::Items items, Kind kind) {
  auto* copy = reinterpret_cast<Value*>(Allocate(items.size_bytes()));
  std::uninitialized_copy(items.begin(), items.end(), copy);
  return Value::List({copy, items.size()}, kind);
}

Dict& Arena::NewDict() {
  bytes_ += sizeof(Dict);
  return dicts_.emplace_back();
}

void Arena::Set(Dict& dict, Value key, Value value) {
  std::vector<Dict::Entry>& entries = dict.entries_;
  if (const size_t at = dict.Position(key); at < entries.size()) {
    entries[at].second = value;
    return;
  }
  bytes_ += 3 * sizeof(Dict::Entry);  // With its share of slack and index.
  entries.emplace_back(key, value);
  if (entries.size() <= kUnindexedEntries) return;
  size_t first = entries.size() - 1;
  if (dict.index_ == nullptr) {
    dict.index_ = std::make_unique<decltype(dict.index_)::element_type>();
    first = 0;
  }
  for (size_t i = first; i < entries.size(); ++i)
    dict.index_->emplace(entries[i].first, i);
}

void Arena::ExpectItems(size_t count) const {
  const int64_t left = std::max<int64_t>(kMaxMemoryBytes - bytes_, 0);
  // Items are gathered in a growing vector, and then copied.
  if (count > left / (3 * sizeof(Value))) OutOfMemory();
}

void Arena::Append(std::string& out, absl::string_view text) {
  CheckTextSize(out.size() + text.size());
  SpendOnText(text.size());
  out.append(text.data(), text.size());
}

const char* Arena::Join(const void* a, size_t a_size, const void* b,
                        size_t b_size) {
  constexpr size_t kWorthRoom = 256;
  const size_t size = a_size + b_size;
  // Written only past the end of `a`, where no value looks.
  char* start = static_cast<char*>(const_cast<void*>(a));
  size_t room = 0;
  const auto found = a_size < kWorthRoom ? room_after_.end()
                                         : room_after_.find(start + a_size);
  if (found != room_after_.end() && found->second >= b_size) {
    room = found->second - b_size;
    room_after_.erase(found);
  } else {
    room = size < kWorthRoom ? 0 : size / 2;
    SpendOnText(a_size);
    start = Allocate(size + room);
    std::copy_n(static_cast<const char*>(a), a_size, start);
  }
  SpendOnText(b_size);
  std::copy_n(static_cast<const char*>(b), b_size, start + a_size);
  if (room > 0) room_after_[start + size] = room;
  return start;
}

Value Arena::Concatenate(absl::string_view a, absl::string_view b) {
  if (a.empty() || b.empty()) return Value::String(a.empty() ? b : a);
  CheckTextSize(a.size() + b.size());
  return Value::String(
      {Join(a.data(), a.size(), b.data(), b.size()), a.size() + b.size()});
}

Value Arena::Concatenate(Value::Items a, Value::Items b, Kind kind) {
  ExpectItems(a.size() + b.size());
  return Value::Of(kind,
                   Join(a.data(), a.size_bytes(), b.data(), b.size_bytes()),
                   a.size() + b.size());
}

Value Arena::NewGenerator(Value::Items items) {
  const Value::Items unread = NewList(items).items();
  return Value::Of(Kind::kGenerator,
                   new (Allocate(sizeof(Value::Items))) Value::Items(unread));
}

void Arena::Overspent() const {
  if (bytes_ > kMaxMemoryBytes) OutOfMemory();
  OverLimit("rendering takes more steps", absl::StrCat(kMaxSteps));
}

void Arena::TooDeep() {
  OverLimit("macros or values are nested deeper",
            absl::StrCat(kMaxDepth, " levels"));
}

Value WithEntry(Value dict, absl::string_view key, Value value, Arena& arena) {
  Dict& copy = arena.NewDict();
  if (dict.is_dict()) {
    for (const auto& [name, item] : dict.dict().entries())
      arena.Set(copy, name, item);
  }
  arena.Set(copy, key, value);
  return Value::Object(copy);
}

}  // namespace anyshard::jinja
