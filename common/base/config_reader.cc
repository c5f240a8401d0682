#include "common/base/config_reader.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"

namespace anyshard {
namespace {

// "NaN", "Infinity" or "-Infinity" if `value` stands for that. Otherwise empty.
absl::string_view NonFiniteName(const Json& value) {
  const auto name = value.find("__float__");
  if (name == value.end() || !name->is_string()) return {};
  return name->get_ref<const std::string&>();
}

}  // namespace

ConfigReader::ConfigReader(const Json& object,
                           std::vector<std::string>& problems,
                           std::string prefix)
    : object_(&object), problems_(&problems), prefix_(std::move(prefix)) {}

const Json* ConfigReader::Find(const std::string& key) const {
  const auto found = object_->find(key);
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

bool ConfigReader::IsNull(const std::string& key) const {
  return object_->contains(key) && !Has(key);
}

bool ConfigReader::IsText(const std::string& key) const {
  return Has(key) && Find(key)->is_string();
}

bool ConfigReader::IsList(const std::string& key) const {
  return Has(key) && Find(key)->is_array();
}

std::vector<std::string> ConfigReader::Keys() const {
  std::vector<std::string> keys;
  for (const auto& item : object_->items()) keys.push_back(item.key());
  return keys;
}

void ConfigReader::Refuse(const std::string& key,
                          absl::string_view reason) const {
  constexpr size_t kShown = 80;
  const Json* value = Find(key);
  std::string shown = value != nullptr ? DumpJson(*value) : "missing";
  if (value != nullptr && !NonFiniteName(*value).empty())
    shown = std::string(NonFiniteName(*value));
  if (shown.size() > kShown) shown = shown.substr(0, kShown) + "...";
  problems_->push_back(
      absl::StrCat(prefix_, key, " is ", shown, ", but ", reason));
}

bool ConfigReader::WasRefused(const std::string& key) const {
  const std::string start = absl::StrCat(prefix_, key, " is ");
  return std::any_of(
      problems_->begin(), problems_->end(),
      [&](const std::string& problem) { return problem.starts_with(start); });
}

int64_t ConfigReader::Integer(const std::string& key, int64_t min, int64_t max,
                              std::optional<int64_t> fallback) const {
  const Json* value = Find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value != nullptr && value->is_number()) {
    const auto number = value->get<double>();  // 4096.0 is an integer too.
    if (number == std::floor(number) && number >= static_cast<double>(min) &&
        number <= static_cast<double>(max)) {
      return static_cast<int64_t>(number);
    }
  }
  Refuse(key, absl::StrCat("must be an integer from ", min, " to ", max));
  return min;
}

double ConfigReader::Number(const std::string& key,
                            std::optional<double> fallback) const {
  const Json* value = Find(key);
  if (value == nullptr && fallback) return *fallback;
  // The arithmetic is in F32, where a larger one would be infinite.
  if (value != nullptr && value->is_number() && value->get<double>() >= 0 &&
      value->get<double>() <= std::numeric_limits<float>::max()) {
    return value->get<double>();
  }
  Refuse(key, "must be a finite number, and not negative");
  return fallback.value_or(1);
}

bool ConfigReader::Flag(const std::string& key, bool fallback) const {
  const Json* value = Find(key);
  if (value == nullptr) return fallback;
  if (value->is_boolean()) return value->get<bool>();
  Refuse(key, "must be true or false");
  return fallback;
}

std::string ConfigReader::Text(const std::string& key,
                               absl::string_view fallback) const {
  const Json* value = Find(key);
  if (value != nullptr && value->is_string()) return value->get<std::string>();
  if (value != nullptr) Refuse(key, "must be a string");
  return std::string(fallback);
}

std::vector<std::string> ConfigReader::TextList(const std::string& key) const {
  const Json* value = Find(key);
  if (value == nullptr) return {};
  std::vector<std::string> list;
  for (const Json& item : *value) {
    if (item.is_string()) list.push_back(item.get<std::string>());
  }
  if (value->is_array() && list.size() == value->size()) return list;
  Refuse(key, "must be a list of strings");
  return {};
}

std::vector<int64_t> ConfigReader::IntegerList(const std::string& key) const {
  const Json* value = Find(key);
  if (value == nullptr) return {};
  const auto is_integer = [](const Json& item) {
    return item.is_number_integer();
  };
  if (value->is_array() &&
      std::all_of(value->begin(), value->end(), is_integer))
    return value->get<std::vector<int64_t>>();
  Refuse(key, "must be a list of integers");
  return {};
}

std::optional<ConfigReader> ConfigReader::Object(const std::string& key) const {
  const Json* value = Find(key);
  if (value == nullptr || value->empty()) return std::nullopt;
  if (value->is_object() && NonFiniteName(*value).empty())
    return ConfigReader(*value, *problems_, absl::StrCat(prefix_, key, "."));
  Refuse(key, "must be an object");
  return std::nullopt;
}

}  // namespace anyshard
