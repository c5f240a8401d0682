#include "coordinator/text/jinja/from_json.h"

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/base/json.h"
#include "nlohmann/json.hpp"

namespace anyshard::jinja {
namespace {

class Builder final : public Json::json_sax_t {
 public:
  explicit Builder(Arena& arena) : arena_(arena) {}

  Value result() const { return stack_.empty() ? Value() : stack_.back(); }
  const std::string& error() const { return error_; }

  // After an error, closes what is open. A key without a value is dropped.
  void CloseAll() {
    while (!starts_.empty()) {
      if (!is_object_.back()) {
        end_array();
        continue;
      }
      if (OpenItems().size() % 2 == 1) stack_.pop_back();
      end_object();
    }
  }

  bool null() override { return Push(Value::None()); }
  bool boolean(bool value) override { return Push(Value::Bool(value)); }
  bool number_integer(int64_t value) override {
    return Push(Value::Int(value));
  }
  bool number_unsigned(uint64_t value) override {
    return value <= INT64_MAX ? number_integer(static_cast<int64_t>(value))
                              : PushBigInt(absl::StrCat(value));
  }
  bool number_float(double value, const std::string& spelling) override {
    return spelling.find_first_of(".eE") == std::string::npos
               ? PushBigInt(spelling)
               : Push(Value::Float(value));
  }
  bool string(std::string& text) override {
    return Push(arena_.NewString(text));
  }
  bool key(std::string& text) override { return string(text); }
  bool binary(Json::binary_t&) override { return false; }
  bool start_array(size_t) override { return Open(/*is_object=*/false); }
  bool start_object(size_t) override { return Open(/*is_object=*/true); }
  bool end_array() override { return Close(arena_.NewList(OpenItems())); }
  bool end_object() override {
    Dict& dict = arena_.NewDict();
    const Value::Items items = OpenItems();
    for (size_t i = 0; i < items.size(); i += 2)
      arena_.Set(dict, items[i], items[i + 1]);
    return Close(Value::Object(dict));
  }
  bool parse_error(size_t, const std::string&,
                   const Json::exception& error) override {
    // Drop the library's "[json.exception...] " tag, and the bytes it quotes.
    absl::string_view reason = error.what();
    reason.remove_prefix(reason.find(' ') + 1);
    error_ = absl::StrCat(
        "is not valid JSON: ",
        reason.substr(0, reason.find("; last read")).substr(0, 240));
    return false;
  }

 private:
  bool Push(Value value) {
    stack_.push_back(value);
    if (arena_.bytes() + 3 * stack_.size() * sizeof(Value) <= kMaxMemoryBytes)
      return true;
    error_ = absl::StrCat("takes more memory than the limit of ",
                          FormatBytes(kMaxMemoryBytes));
    return false;
  }

  bool PushBigInt(absl::string_view digits) {
    return Push(Value::Of(Kind::kBigInt, arena_.NewString(digits).text().data(),
                          digits.size()));
  }

  bool Open(bool is_object) {
    is_object_.push_back(is_object);
    starts_.push_back(stack_.size());
    if (starts_.size() <= kMaxJsonDepth) return true;
    error_ = absl::StrCat("is nested deeper than the limit of ", kMaxJsonDepth,
                          " levels");
    return false;
  }

  Value::Items OpenItems() const {
    return Value::Items(stack_).subspan(starts_.back());
  }

  bool Close(Value container) {
    stack_.resize(starts_.back());
    starts_.pop_back();
    is_object_.pop_back();
    return Push(container);
  }

  Arena& arena_;
  std::vector<Value> stack_;    // The items and keys of all open containers.
  std::vector<size_t> starts_;  // Where each of those begins.
  std::vector<bool> is_object_;
  std::string error_;
};

}  // namespace

absl::StatusOr<Value> ValueFromJson(absl::string_view text,
                                    absl::string_view name, Arena& arena) {
  Builder builder(arena);
  if (Json::sax_parse(text.begin(), text.end(), &builder))
    return builder.result();
  return absl::InvalidArgumentError(absl::StrCat(name, " ", builder.error()));
}

absl::StatusOr<Value> ObjectFromJson(absl::string_view text,
                                     absl::string_view name, Arena& arena) {
  absl::StatusOr<Value> value = ValueFromJson(text, name, arena);
  if (!value.ok() || value->is_dict()) return value;
  return absl::InvalidArgumentError(
      absl::StrCat(name, " must be a JSON object"));
}

std::string Spelling(Value value) {
  if (value.is(Kind::kBigInt)) return std::string(value.text());
  anyshard::Json json;
  if (value.is_bool()) json = value.integer() != 0;
  if (value.is(Kind::kInt)) json = value.integer();
  if (value.is(Kind::kFloat)) json = value.number();
  if (value.is_string()) json = std::string(value.text());
  return json.dump(-1, ' ', /*ensure_ascii=*/true);
}

Value SalvageJsonObject(absl::string_view text, Arena& arena) {
  // The quote ends a string that was cut off, and is an error anywhere else.
  const std::string ended = absl::StrCat(text, "\"");
  Builder builder(arena);
  Json::sax_parse(ended.data(), ended.data() + ended.size(), &builder);
  builder.CloseAll();
  return builder.result().is_dict() ? builder.result()
                                    : Value::Object(arena.NewDict());
}

}  // namespace anyshard::jinja
