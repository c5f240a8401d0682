// Collects and words the refusals of a config. JsonField checks the types.

#include "common/base/config_reader.h"

#include <algorithm>
#include <cfloat>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/json_field.h"
#include "nlohmann/json.hpp"

namespace anyshard {
namespace {

// "NaN", "Infinity" or "-Infinity" if `value` stands for that. Otherwise empty.
absl::string_view NonFiniteName(JsonView value) {
  return value["__float__"].text();
}

// What `read` makes of a field of `object`. If that is an error, `config` words
// it with `reason`, and the result is `harmless`.
template <typename T, typename Read>
T ReadOrRefuse(const ConfigReader& config, const Json& object,
               const std::string& key, absl::string_view reason, T harmless,
               Read read) {
  absl::Status error;
  T value = read(JsonField(object, error)[key]);
  if (error.ok()) return value;
  config.Refuse(key, reason);
  return harmless;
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
  if (!Has(key) && fallback) return *fallback;
  return ReadOrRefuse(
      *this, *object_, key,
      absl::StrCat("must be an integer from ", min, " to ", max), min,
      [&](const JsonField& field) { return field.Int(min, max); });
}

double ConfigReader::Number(const std::string& key,
                            std::optional<double> fallback) const {
  if (!Has(key) && fallback) return *fallback;
  // The arithmetic is in F32, where a larger one would be infinite.
  return ReadOrRefuse(
      *this, *object_, key, "must be a finite number, and not negative",
      fallback.value_or(1),
      [](const JsonField& field) { return field.Number(0, FLT_MAX); });
}

bool ConfigReader::Flag(const std::string& key, bool fallback) const {
  if (!Has(key)) return fallback;
  return ReadOrRefuse(*this, *object_, key, "must be true or false", fallback,
                      [](const JsonField& field) { return field.Bool(false); });
}

std::string ConfigReader::Text(const std::string& key,
                               absl::string_view fallback) const {
  if (!Has(key)) return std::string(fallback);
  return ReadOrRefuse(*this, *object_, key, "must be a string",
                      std::string(fallback),
                      [](const JsonField& field) { return field.Text(); });
}

std::vector<std::string> ConfigReader::TextList(const std::string& key) const {
  if (!Has(key)) return {};
  const auto read = [](const JsonField& field) {
    std::vector<std::string> list;
    for (const JsonField& item : field.Items())
      list.emplace_back(item.String());
    return list;
  };
  return ReadOrRefuse(*this, *object_, key, "must be a list of strings",
                      std::vector<std::string>(), read);
}

std::vector<int64_t> ConfigReader::IntegerList(const std::string& key) const {
  if (!Has(key)) return {};
  const auto read = [](const JsonField& field) {
    constexpr int64_t kMaxExact = int64_t{1} << 53;
    std::vector<int64_t> list;
    for (const JsonField& item : field.Items())
      list.push_back(item.Int(-kMaxExact, kMaxExact));
    return list;
  };
  return ReadOrRefuse(*this, *object_, key, "must be a list of integers",
                      std::vector<int64_t>(), read);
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
