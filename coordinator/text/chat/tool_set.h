#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_TOOL_SET_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_TOOL_SET_H_

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/string_view.h"
#include "coordinator/text/chat/argument_type.h"
#include "coordinator/text/jinja/value.h"

namespace anyshard::chat {

// What a tool's schema says of a value at any depth of its arguments. It refers
// to the request's values, and reads them only when it is asked.
class ValueSchema {
 public:
  ValueSchema() = default;  // Anything.
  explicit ValueSchema(jinja::Value parameters)
      : root_(parameters), branches_({parameters}) {}

  ArgumentType Type() const;
  ValueSchema OfEntry(absl::string_view key) const;
  ValueSchema OfItem(size_t index) const;

 private:
  // The branches, and all that they refer to or combine.
  std::vector<jinja::Value> Expanded() const;

  jinja::Value root_;
  std::vector<jinja::Value> branches_;  // Any of them may apply.
};

// What a tool's schema says of its arguments.
struct ToolParameters {
  bool Allows(absl::string_view key) const {
    return !is_closed || types.contains(key);
  }
  ArgumentType TypeOf(absl::string_view key) const {
    const auto type = types.find(key);
    return type != types.end() ? type->second : other_type;
  }

  absl::flat_hash_map<std::string, ArgumentType> types;
  absl::flat_hash_set<std::string> required;
  ArgumentType other_type;  // Of the keys that are not listed.
  bool is_closed = false;   // There may be none of those.
  ValueSchema schema;       // Of use only while the request's values live.
};

// The names and parameters of a request's tools. Copies share them.
class ToolSet {
 public:
  // Passes over whatever is malformed. Takes linear time, however the schemas
  // refer to each other.
  explicit ToolSet(jinja::Value tools);

  bool empty() const { return tools_->empty(); }
  bool Has(absl::string_view name) const { return tools_->contains(name); }
  bool HasNameStartingWith(absl::string_view prefix) const;

  // An unknown tool takes anything. Valid as long as any copy of this set.
  const ToolParameters& ParametersOf(absl::string_view name) const;

 private:
  using Tools = std::map<std::string, ToolParameters, std::less<>>;

  std::shared_ptr<const Tools> tools_;
};

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_TOOL_SET_H_
