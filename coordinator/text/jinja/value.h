// The values of templates. A Value is a view of memory that an Arena owns, so
// copies and slices are free, and nothing is freed before a rendering ends.

#ifndef ANYSHARD_COORDINATOR_TEXT_JINJA_VALUE_H_
#define ANYSHARD_COORDINATOR_TEXT_JINJA_VALUE_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/string_view.h"
#include "coordinator/text/jinja/limits.h"

namespace anyshard::jinja {

class Dict;

enum class Kind : uint8_t {
  kUndefined,
  kNone,
  kBool,
  kInt,
  kBigInt,  // From JSON, past 64 bits. Prints exactly; computes as a float.
  kFloat,
  kString,
  kList,
  kTuple,
  kDict,
  kNamespace,
  kGenerator,  // What filters such as map return: always true, and read once.
  kFunction,
  kMacro,
  kLoop,
};

class Value {
 public:
  using Items = std::span<const Value>;

  Value() = default;  // Undefined.

  // `name` says what was missing. The factories copy nothing.
  static Value Undefined(absl::string_view name) {
    return Of(Kind::kUndefined, name.data(), name.size());
  }
  static Value None() { return Of(Kind::kNone, nullptr); }
  static Value Bool(bool value) { return Whole(Kind::kBool, value); }
  static Value Int(int64_t value) { return Whole(Kind::kInt, value); }
  static Value Float(double value);
  // `text` must be valid UTF-8.
  static Value String(absl::string_view text) {
    return Of(Kind::kString, text.data(), text.size());
  }
  static Value List(Items items, Kind kind = Kind::kList) {
    return Of(kind, items.data(), items.size());
  }
  static Value Object(const Dict& dict) { return Of(Kind::kDict, &dict); }
  static Value Of(Kind kind, const void* data, size_t size = 0) {
    Value value;
    value.kind_ = kind;
    value.size_ = static_cast<uint32_t>(size);
    value.data_ = data;
    return value;
  }

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_nothing() const { return kind_ <= Kind::kNone; }
  bool is_bool() const { return is(Kind::kBool); }
  bool is_integer() const { return is(Kind::kBool) || is(Kind::kInt); }
  bool is_number() const {
    return kind_ >= Kind::kBool && kind_ <= Kind::kFloat;
  }
  bool is_string() const { return is(Kind::kString); }
  bool is_list() const { return is(Kind::kList) || is(Kind::kTuple); }
  bool is_dict() const { return is(Kind::kDict); }

  // Each of these requires a kind that has it.
  int64_t integer() const { return integer_; }
  double number() const;
  absl::string_view text() const {
    return {static_cast<const char*>(data_), size_};
  }
  Items items() const { return {static_cast<const Value*>(data_), size_}; }
  Value item(size_t index) const { return items()[index]; }
  std::vector<absl::string_view> keys() const;  // If all are strings.
  const Dict& dict() const { return as<Dict>(); }
  size_t size() const { return size_; }
  const void* address() const { return data_; }
  template <typename T>
  T& as() const {
    return *static_cast<T*>(const_cast<void*>(data_));
  }

  // The entry of a dict. Undefined if there is none, or if this is no dict.
  Value operator[](absl::string_view key) const;

  // Whether this is a string from the filter `safe`, to which + adds other
  // strings only after escaping them for HTML.
  bool is_markup() const { return is_markup_; }
  Value AsMarkup(bool markup = true) const {
    Value value = *this;
    value.is_markup_ = markup;
    return value;
  }

  // As Python calls it.
  absl::string_view type_name() const;

 private:
  static Value Whole(Kind kind, int64_t integer) {
    Value value;
    value.kind_ = kind;
    value.integer_ = integer;
    return value;
  }

  Kind kind_ = Kind::kUndefined;
  bool is_markup_ = false;
  uint32_t size_ = 0;
  // NOLINTBEGIN(readability-identifier-naming): private, as the union is.
  union {
    const void* data_ = nullptr;
    int64_t integer_;
    double float_;
  };
  // NOLINTEND(readability-identifier-naming)
};

// Keeps its keys in the order in which they were first set. Keys are strings,
// numbers or none.
class Dict {
 public:
  using Entry = std::pair<Value, Value>;

  const Value* Find(Value key) const;
  std::span<const Entry> entries() const { return entries_; }

 private:
  friend class Arena;

  struct KeyHash {
    size_t operator()(Value key) const;
  };
  struct KeyEqual {
    bool operator()(Value a, Value b) const;
  };

  size_t Position(Value key) const;

  std::vector<Entry> entries_;
  // Absent while there are few entries.
  std::unique_ptr<absl::flat_hash_map<Value, uint32_t, KeyHash, KeyEqual>>
      index_;
};

// Owns the values of one request or rendering, and keeps count of its time and
// memory.
class Arena {
 public:
  // `input_bytes` of another arena count towards the limit of this one.
  explicit Arena(int64_t input_bytes = 0) : bytes_(input_bytes) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // These copy, and never fail.
  Value NewString(absl::string_view text);
  Value NewList(Value::Items items, Kind kind = Kind::kList);
  Dict& NewDict();
  void Set(Dict& dict, Value key, Value value);
  void Set(Dict& dict, absl::string_view key, Value value) {
    Set(dict, Value::String(key), value);
  }

  int64_t bytes() const { return bytes_; }

  // The rest is for this folder alone, and throws Error at a limit.

  void Spend(size_t steps) {
    steps_ += static_cast<int64_t>(steps);
    if (steps_ > kMaxSteps || bytes_ > kMaxMemoryBytes) Overspent();
  }
  void SpendOnText(size_t size) { Spend(1 + size / kBytesPerStep); }

  // Checks, before they are made, that `count` more items would fit.
  void ExpectItems(size_t count) const;

  void Append(std::string& out, absl::string_view text);

  // Join two strings or two lists. Adding to the end of a result again and
  // again, as templates do with a namespace, takes linear time in all.
  Value Concatenate(absl::string_view a, absl::string_view b);
  Value Concatenate(Value::Items a, Value::Items b, Kind kind);

  Value NewGenerator(Value::Items items);

  // Held by every function that recurses.
  class Level {
   public:
    explicit Level(Arena& arena) : arena_(arena) {
      arena.Spend(1);
      if (arena.depth_ == kMaxDepth) TooDeep();
      ++arena.depth_;
    }
    Level(const Level&) = delete;
    ~Level() { --arena_.depth_; }

   private:
    Arena& arena_;
  };

 private:
  char* Allocate(size_t size);
  const char* Join(const void* a, size_t a_size, const void* b, size_t b_size);
  [[noreturn]] void Overspent() const;
  [[noreturn]] static void TooDeep();

  std::vector<std::unique_ptr<char[]>> blocks_;
  std::span<char> free_;
  std::deque<Dict> dicts_;
  // The unused bytes that follow the end of a joined string or list.
  absl::flat_hash_map<const char*, size_t> room_after_;
  int64_t bytes_;
  int64_t steps_ = 0;
  int depth_ = 0;
};

// A copy of `dict`, or else a new one, with `value` for `key`.
Value WithEntry(Value dict, absl::string_view key, Value value, Arena& arena);

}  // namespace anyshard::jinja

#endif  // ANYSHARD_COORDINATOR_TEXT_JINJA_VALUE_H_
