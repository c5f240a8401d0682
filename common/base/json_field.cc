#include "common/base/json_field.h"

#include "nlohmann/json.hpp"

namespace anyshard {

absl::StatusOr<Json> ReadOptionalConfig(const std::string& path) {
  absl::StatusOr<Json> object = ReadJsonObject(path, kMaxConfigBytes);
  if (absl::IsNotFound(object.status())) return Json::object();
  return object;
}

bool JsonView::is_nothing() const { return value_->is_null(); }
bool JsonView::is_bool() const { return value_->is_boolean(); }
bool JsonView::is_number() const { return value_->is_number() || is_bool(); }
bool JsonView::is_string() const { return value_->is_string(); }
bool JsonView::is_list() const { return value_->is_array(); }
bool JsonView::is_dict() const { return value_->is_object(); }
size_t JsonView::size() const { return value_->size(); }
JsonView JsonView::item(size_t index) const { return (*value_)[index]; }

JsonView JsonView::operator[](absl::string_view key) const {
  static const auto* const kNull = new Json;
  const auto found = value_->find(std::string(key));
  return found == value_->end() ? *kNull : *found;
}

absl::string_view JsonView::text() const {
  if (!is_string()) return "";
  return value_->get_ref<const std::string&>();
}

double JsonView::number() const {
  if (is_bool()) return value_->get<bool>() ? 1 : 0;
  return value_->get<double>();
}

std::vector<absl::string_view> JsonView::keys() const {
  std::vector<absl::string_view> keys;
  for (const auto& [key, item] : value_->get_ref<const Json::object_t&>())
    keys.emplace_back(key);
  return keys;
}

std::string Spelling(JsonView value) {
  return value.value_->dump(-1, ' ', /*ensure_ascii=*/true,
                            Json::error_handler_t::replace);
}

}  // namespace anyshard
