#ifndef ANYSHARD_COMMON_BASE_CONFIG_READER_H_
#define ANYSHARD_COMMON_BASE_CONFIG_READER_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "common/base/json.h"

namespace anyshard {

// Typed access to one object of a config.json. Null counts as absent. A bad
// field adds a line to `problems` and gives a harmless value, so that one pass
// finds every obstacle. Borrows both arguments.
class ConfigReader {
 public:
  ConfigReader(const Json& object, std::vector<std::string>& problems,
               std::string prefix = "");

  bool Has(const std::string& key) const { return Find(key) != nullptr; }
  bool IsNull(const std::string& key) const;
  bool IsText(const std::string& key) const;
  bool IsList(const std::string& key) const;
  std::vector<std::string> Keys() const;

  // An integer from `min` to `max`. Required unless there is a fallback.
  int64_t Integer(const std::string& key, int64_t min, int64_t max,
                  std::optional<int64_t> fallback = std::nullopt) const;
  // A finite number that is not negative. Required unless there is a fallback.
  double Number(const std::string& key,
                std::optional<double> fallback = std::nullopt) const;
  bool Flag(const std::string& key, bool fallback) const;
  std::string Text(const std::string& key, absl::string_view fallback) const;
  std::vector<std::string> TextList(const std::string& key) const;
  std::vector<int64_t> IntegerList(const std::string& key) const;
  // Empty if the object is absent or has no members.
  std::optional<ConfigReader> Object(const std::string& key) const;

  // Records "`key` is VALUE, but `reason`".
  void Refuse(const std::string& key, absl::string_view reason) const;
  // If so, its value was made up, and no other field should be held to it.
  bool WasRefused(const std::string& key) const;

 private:
  const Json* Find(const std::string& key) const;

  const Json* object_;
  std::vector<std::string>* problems_;
  std::string prefix_;
};

}  // namespace anyshard

#endif  // ANYSHARD_COMMON_BASE_CONFIG_READER_H_
