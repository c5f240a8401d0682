#ifndef ANYSHARD_COORDINATOR_GRAMMAR_TAG_RULES_H_
#define ANYSHARD_COORDINATOR_GRAMMAR_TAG_RULES_H_

#include <map>
#include <vector>

#include "coordinator/grammar/rules.h"
#include "coordinator/grammar/shape.h"
#include "coordinator/grammar/value_rules.h"
#include "coordinator/text/chat/markers.h"
#include "coordinator/text/chat/tool_set.h"

namespace anyshard::grammar {

// The rules for arguments in the formats that write each between tags of its
// own. There a string has no quotes, and any other value is JSON, so the rules
// keep to texts that chat::OutputParser reads back as what they stand for.
class TagRules {
 public:
  // Errors go to `json`. All arguments must outlive this.
  TagRules(Rules& rules, ValueRules& json, const chat::CallMarkers& markers);

  // `parameters` is how the parser sees the schema of `shape`.
  Expression Arguments(const Shape& shape,
                       const chat::ToolParameters& parameters);
  // What may stand between two tags.
  static Expression Gap(const chat::TagLayout& tags);

 private:
  Expression Entries(const Shape& shape, const Object& object,
                     const chat::ToolParameters* parameters);
  Expression Argument(const Expression& key, const Shape& value,
                      chat::ArgumentType read_as);
  Expression Element(absl::string_view name, const Shape& value,
                     chat::ArgumentType read_as);
  Expression Bare(const Shape& shape, const Alternative& alternative,
                  chat::ArgumentType read_as, absl::string_view end);
  Expression BareString(const Shape& shape, const String& string,
                        chat::ArgumentType read_as, absl::string_view end);
  Expression Children(const Shape& shape, const Alternative& container);

  Rules& rules_;
  ValueRules& json_;
  const chat::CallMarkers& markers_;
  std::vector<absl::string_view> banned_;  // From a string.
  std::map<const Shape*, Expression> children_;
};

}  // namespace anyshard::grammar

#endif  // ANYSHARD_COORDINATOR_GRAMMAR_TAG_RULES_H_
