// The one typed reader of JSON, for files and for requests.

#ifndef ANYSHARD_COMMON_BASE_JSON_FIELD_H_
#define ANYSHARD_COMMON_BASE_JSON_FIELD_H_

#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/base/json.h"
#include "common/base/status.h"

namespace anyshard {

// Like ReadJsonObject, with an empty object for a file that is absent.
absl::StatusOr<Json> ReadOptionalConfig(const std::string& path);

// A value within a Json, which must outlive the view. Null stands for absent.
class JsonView {
 public:
  JsonView(const Json& value) : value_(&value) {}  // NOLINT: as a string_view.

  bool is_nothing() const;
  bool is_bool() const;
  bool is_number() const;  // Also true of a bool, as in Python.
  bool is_string() const;
  bool is_list() const;
  bool is_dict() const;

  JsonView operator[](absl::string_view key) const;  // Null if there is none.
  absl::string_view text() const;                    // Empty unless a string.
  // Each of these requires a kind that has it.
  double number() const;
  size_t size() const;
  JsonView item(size_t index) const;
  std::vector<absl::string_view> keys() const;

  // As JSON, in ASCII.
  friend std::string Spelling(JsonView value);

 private:
  const Json* value_;
};

// A place in a document, which need not exist; null counts as absent. A getter
// that meets the wrong type returns a harmless value and records an error that
// names the place, so a reader checks once, when it is done.
//
// `View` is JsonView, or has its interface. Requests use another, which keeps
// the order of keys and the digits of large numbers.
template <typename View>
class BasicJsonField {
 public:
  // Both must outlive this and every field below it. `error` keeps the first.
  BasicJsonField(View root, absl::Status& error)
      : value_(root), error_(&error) {}

  BasicJsonField operator[](absl::string_view key) const {
    if (present() && !is_object()) Expected("an object");
    return Below(value_[key],
                 absl::StrCat(path_, path_.empty() ? "" : ".", key));
  }
  // Of a list that has it.
  BasicJsonField Item(size_t index) const {
    return Below(value_.item(index), absl::StrCat(path_, "[", index, "]"));
  }

  bool ok() const { return error_->ok(); }
  bool present() const { return !value_.is_nothing(); }
  bool is_number() const { return value_.is_number() && !value_.is_bool(); }
  bool is_string() const { return value_.is_string(); }
  bool is_list() const { return value_.is_list(); }
  bool is_object() const { return value_.is_dict(); }
  View value() const { return value_; }

  // These three find nothing if the field is absent.
  size_t Size() const {
    if (present() && !is_list()) Expected("a list");
    return is_list() ? value_.size() : 0;
  }
  std::vector<BasicJsonField> Items() const {
    std::vector<BasicJsonField> items;
    for (size_t i = 0; i < Size(); ++i) items.push_back(Item(i));
    return items;
  }
  std::vector<absl::string_view> Keys() const {
    if (is_object()) return value_.keys();
    if (present()) Expected("an object");
    return {};
  }

  bool Bool(bool if_absent) const {
    if (value_.is_bool()) return value_.number() != 0;
    if (present()) Expected("true or false");
    return if_absent;
  }
  int64_t Int(int64_t min, int64_t max) const {
    const double number = is_number() ? value_.number() : NAN;
    if (number >= static_cast<double>(min) &&
        number <= static_cast<double>(max) && number == std::trunc(number))
      return static_cast<int64_t>(number);
    Expected(absl::StrCat("a whole number from ", min, " to ", max));
    return min;
  }
  double Number(double min, double max) const {
    const double number = is_number() ? value_.number() : NAN;
    if (number >= min && number <= max) return number;
    Expected(absl::StrCat("a number from ", min, " to ", max));
    return min;
  }
  absl::string_view String() const {
    if (is_string()) return value_.text();
    Expected("a string");
    return "";
  }
  // The same, and empty if the field is absent.
  std::string Text() const { return present() ? std::string(String()) : ""; }

  // These read as leniently as vLLM and SGLang do, through pydantic: a number
  // or a flag may come as a string or as one another. The first gives NaN, and
  // no error, for anything else. The others give nothing if it is absent or
  // wrong.
  double AsNumber() const {
    if (value_.is_number()) return value_.number();
    double number = 0;
    return is_string() && absl::SimpleAtod(value_.text(), &number) ? number
                                                                   : NAN;
  }
  std::optional<int32_t> AsInt(int32_t min = -INT32_MAX) const {
    const double number = AsNumber();
    const bool whole = number == std::trunc(number);
    if (whole && number >= min && number <= INT32_MAX)
      return static_cast<int32_t>(number);
    if (present()) {
      Expected(
          whole ? absl::StrCat("a whole number from ", min, " to ", INT32_MAX)
                : "a whole number");
    }
    return std::nullopt;
  }
  std::optional<float> AsFloat() const {
    const double number = AsNumber();
    if (std::abs(number) <= std::numeric_limits<float>::max())
      return static_cast<float>(number);
    if (present())
      Expected(std::isnan(number) ? "a number" : "a number of 32 bits");
    return std::nullopt;
  }
  std::optional<bool> AsBool() const {
    if (is_string()) {
      if (bool flag = false; absl::SimpleAtob(String(), &flag)) return flag;
      if (absl::EqualsIgnoreCase(String(), "on")) return true;
      if (absl::EqualsIgnoreCase(String(), "off")) return false;
    } else if (AsNumber() == 0 || AsNumber() == 1) {
      return AsNumber() == 1;
    }
    if (present()) Expected("true or false");
    return std::nullopt;
  }
  // Clients send false, 0, "", [] and {} to mean that they want no such thing.
  bool AsksForSomething() const {
    if (is_list()) return Size() > 0;
    if (is_object()) return !Keys().empty();
    if (is_string() &&
        (String().empty() || absl::EqualsIgnoreCase(String(), "false")))
      return false;
    return present() && AsNumber() != 0;
  }

  // Records that this field `problem`, such as "is empty".
  void Fail(absl::string_view problem) const {
    error_->Update(
        absl::InvalidArgumentError(absl::StrCat(path_, " ", problem)));
  }
  void Fail(const absl::Status& cause) const {
    error_->Update(Annotate(cause, path_));
  }
  // Records that it must be `what`, such as "a list", and what it is instead.
  void Expected(absl::string_view what) const {
    if (ok()) Fail(absl::StrCat("must be ", what, ", but is ", Describe()));
  }
  // Records that its value is not implemented, and `hint`s at what is.
  void Refuse(absl::string_view hint) const {
    if (!ok()) return;
    *error_ = absl::UnimplementedError(absl::StrCat(
        path_, " is ", Describe(), ", which is not supported: ", hint));
  }

 private:
  BasicJsonField Below(View value, std::string path) const {
    BasicJsonField field(value, *error_);
    field.path_ = std::move(path);
    return field;
  }
  std::string Describe() const {
    if (!present()) return "missing";
    if (is_list() || is_object()) return is_list() ? "a list" : "an object";
    return Spelling(value_).substr(0, 80);
  }

  View value_;
  std::string path_;
  absl::Status* error_;
};

using JsonField = BasicJsonField<JsonView>;

}  // namespace anyshard

#endif  // ANYSHARD_COMMON_BASE_JSON_FIELD_H_
