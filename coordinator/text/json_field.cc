#include "coordinator/text/json_field.h"

#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "coordinator/text/unicode.h"
#include "nlohmann/json.hpp"

namespace anyshard::text {

JsonField::JsonField(const Json& root, absl::Status& error)
    : JsonField(&root, "", &error) {}

JsonField::JsonField(const Json* value, std::string path, absl::Status* error)
    : value_(value), path_(std::move(path)), error_(error) {}

JsonField JsonField::operator[](absl::string_view key) const {
  const Json* member = nullptr;
  if (is_object()) {
    const auto found = value_->find(std::string(key));
    if (found != value_->end()) member = &*found;
  } else if (present()) {
    Expected("an object");
  }
  return {member, absl::StrCat(path_, path_.empty() ? "" : ".", key), error_};
}

bool JsonField::present() const {
  return value_ != nullptr && !value_->is_null();
}
bool JsonField::is_list() const { return present() && value_->is_array(); }
bool JsonField::is_object() const { return present() && value_->is_object(); }

bool JsonField::Bool(bool if_absent) const {
  if (!present()) return if_absent;
  if (value_->is_boolean()) return value_->get<bool>();
  Expected("true or false");
  return if_absent;
}

int64_t JsonField::Int(int64_t min, int64_t max) const {
  if (present() && value_->is_number()) {
    const auto number = value_->get<double>();
    if (number >= static_cast<double>(min) &&
        number <= static_cast<double>(max) && number == std::trunc(number)) {
      return static_cast<int64_t>(number);
    }
  }
  Expected(absl::StrCat("a whole number from ", min, " to ", max));
  return min;
}

double JsonField::Number(double min, double max) const {
  if (present() && value_->is_number()) {
    const auto number = value_->get<double>();
    if (number >= min && number <= max) return number;
  }
  Expected(absl::StrCat("a number from ", min, " to ", max));
  return min;
}

absl::string_view JsonField::String() const {
  if (present() && value_->is_string()) {
    return value_->get_ref<const std::string&>();
  }
  Expected("a string");
  return "";
}

absl::string_view JsonField::Character() const {
  const absl::string_view text = String();
  if (!text.empty() && ScanUtf8(text).size == text.size()) return text;
  Expected("one character");
  return " ";
}

std::vector<JsonField> JsonField::Items() const {
  std::vector<JsonField> items;
  if (is_list()) {
    for (size_t i = 0; i < value_->size(); ++i) items.push_back(Item(i));
  } else if (present()) {
    Expected("a list");
  }
  return items;
}

JsonField JsonField::Item(size_t index) const {
  return {&(*value_)[index], absl::StrCat(path_, "[", index, "]"), error_};
}

void JsonField::Fail(absl::string_view problem) const {
  error_->Update(absl::InvalidArgumentError(absl::StrCat(path_, " ", problem)));
}

void JsonField::Fail(const absl::Status& cause) const {
  error_->Update(Annotate(cause, path_));
}

void JsonField::Refuse(absl::string_view hint) const {
  if (!ok()) return;
  *error_ = absl::UnimplementedError(absl::StrCat(
      path_, " is ", Describe(), ", which is not supported: ", hint));
}

std::string JsonField::Describe() const {
  if (!present()) return "missing";
  if (value_->is_structured()) return is_list() ? "a list" : "an object";
  // In ASCII, so that it can be cut anywhere.
  return value_->dump(-1, ' ', /*ensure_ascii=*/true).substr(0, 80);
}

void JsonField::Expected(absl::string_view what) const {
  if (ok()) Fail(absl::StrCat("must be ", what, ", but is ", Describe()));
}

}  // namespace anyshard::text
