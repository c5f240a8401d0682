#include "coordinator/api/openai/request_fields.h"

#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"

namespace anyshard::api {
namespace {

// NaN, which lies in no range, unless `value` stands for a number.
double NumberIn(const Json& value) {
  if (value.is_number()) return value.get<double>();
  if (value.is_boolean()) return value.get<bool>() ? 1 : 0;
  double number = 0;
  if (value.is_string() &&
      absl::SimpleAtod(value.get_ref<const std::string&>(), &number))
    return number;
  return NAN;
}

bool IsWhole(double number) { return number == std::trunc(number); }

}  // namespace

std::optional<int32_t> Integer(const text::JsonField& field, int32_t min) {
  constexpr int32_t kMax = std::numeric_limits<int32_t>::max();
  if (!field.present()) return std::nullopt;
  const double number = NumberIn(*field.value());
  if (IsWhole(number) && number >= min && number <= kMax)
    return static_cast<int32_t>(number);
  field.Expected(IsWhole(number)
                     ? absl::StrCat("a whole number from ", min, " to ", kMax)
                     : "a whole number");
  return std::nullopt;
}

std::optional<float> Real(const text::JsonField& field) {
  if (!field.present()) return std::nullopt;
  const double number = NumberIn(*field.value());
  if (std::abs(number) <= std::numeric_limits<float>::max())
    return static_cast<float>(number);
  field.Expected(std::isnan(number) ? "a number" : "a number of 32 bits");
  return std::nullopt;
}

std::optional<bool> Flag(const text::JsonField& field) {
  if (!field.present()) return std::nullopt;
  if (IsString(field)) {
    const absl::string_view text = field.String();
    if (bool flag = false; absl::SimpleAtob(text, &flag)) return flag;
    if (absl::EqualsIgnoreCase(text, "on")) return true;
    if (absl::EqualsIgnoreCase(text, "off")) return false;
  } else if (const double number = NumberIn(*field.value());
             number == 0 || number == 1) {
    return number == 1;
  }
  field.Expected("true or false");
  return std::nullopt;
}

std::optional<uint64_t> Seed(const text::JsonField& field) {
  if (!field.present()) return std::nullopt;
  const Json& value = *field.value();
  const double number = NumberIn(value);
  if (number == -1) return std::nullopt;
  // Not by way of a double if that can be helped: it would merge large seeds.
  if (value.is_number_integer()) return value.get<uint64_t>();
  if (value.is_string()) {
    if (uint64_t seed = 0; absl::SimpleAtoi(field.String(), &seed)) return seed;
    if (int64_t seed = 0; absl::SimpleAtoi(field.String(), &seed))
      return static_cast<uint64_t>(seed);
  }
  if (IsWhole(number) && std::abs(number) < 0x1p63)
    return static_cast<uint64_t>(static_cast<int64_t>(number));
  field.Expected("a whole number of at most 64 bits");
  return std::nullopt;
}

std::string Text(const text::JsonField& field) {
  return field.present() ? std::string(field.String()) : "";
}

bool IsString(const text::JsonField& field) {
  return field.present() && field.value()->is_string();
}

bool AsksForSomething(const text::JsonField& field) {
  const Json* value = field.value();
  if (value == nullptr) return false;
  if (value->is_structured()) return !value->empty();
  if (value->is_string()) {
    const absl::string_view text = field.String();
    if (text.empty() || absl::EqualsIgnoreCase(text, "false")) return false;
  }
  return NumberIn(*value) != 0;
}

}  // namespace anyshard::api
