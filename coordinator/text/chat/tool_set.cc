#include "coordinator/text/chat/tool_set.h"

#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace anyshard::chat {
namespace {

using jinja::Kind;
using jinja::Value;

// Of schemas within schemas, references included. Deeper ones allow anything.
constexpr int kMaxSchemaDepth = 128;

// JSON Schema's names, and those of Python, which hand-written schemas use.
constexpr std::pair<absl::string_view, Kind> kTypeNames[] = {
    {"string", Kind::kString}, {"str", Kind::kString},
    {"integer", Kind::kInt},   {"int", Kind::kInt},
    {"number", Kind::kFloat},  {"float", Kind::kFloat},
    {"boolean", Kind::kBool},  {"bool", Kind::kBool},
    {"array", Kind::kList},    {"list", Kind::kList},
    {"tuple", Kind::kList},    {"object", Kind::kDict},
    {"dict", Kind::kDict},     {"null", Kind::kNone},
};

// Keywords that tell the type of a schema that names none.
constexpr std::pair<absl::string_view, Kind> kTypeHints[] = {
    {"properties", Kind::kDict},  {"additionalProperties", Kind::kDict},
    {"items", Kind::kList},       {"prefixItems", Kind::kList},
    {"pattern", Kind::kString},   {"minLength", Kind::kString},
    {"maxLength", Kind::kString}, {"minimum", Kind::kFloat},
    {"maximum", Kind::kFloat},
};

Value::Items ItemsOf(Value list) {
  return list.is_list() ? list.items() : Value::Items();
}

std::span<const jinja::Dict::Entry> EntriesOf(Value dict) {
  if (!dict.is_dict()) return {};
  return dict.dict().entries();
}

bool IsFlag(Value value, bool flag) {
  return value.is(Kind::kBool) && (value.integer() != 0) == flag;
}

// With the narrower kinds of number.
ArgumentType TypeOfKind(Kind kind) {
  const ArgumentType type = ArgumentType::Only(kind);
  if (kind != Kind::kInt && kind != Kind::kBigInt && kind != Kind::kFloat)
    return type;
  return type | ArgumentType::Only(Kind::kInt) |
         ArgumentType::Only(Kind::kBigInt);
}

ArgumentType TypeNamed(Value type) {
  for (const auto& [name, kind] : kTypeNames) {
    if (type.is_string() && absl::EqualsIgnoreCase(type.text(), name))
      return TypeOfKind(kind);
  }
  return {};
}

template <typename TypeOfItem>
ArgumentType AnyOf(Value list, TypeOfItem type_of) {
  if (ItemsOf(list).empty()) return {};
  ArgumentType type = ArgumentType::Nothing();
  for (const Value item : list.items()) type = type | type_of(item);
  return type;
}

// What the schema's $ref points at, if that is within `root`.
Value Referent(Value schema, Value root) {
  if (!schema["$ref"].is_string()) return {};
  absl::string_view pointer = schema["$ref"].text();
  if (!absl::ConsumePrefix(&pointer, "#")) return {};
  Value at = root;
  for (const absl::string_view step :
       absl::StrSplit(pointer, '/', absl::SkipEmpty())) {
    size_t index = 0;
    at = absl::SimpleAtoi(step, &index) && index < ItemsOf(at).size()
             ? at.items()[index]
             : at[absl::StrReplaceAll(
                   step, {{"~1", "/"}, {"~0", "~"}, {"%20", " "}})];
  }
  return at;
}

// Adds `more` to what another branch of the schema has allowed.
void Widen(ArgumentType& type, ArgumentType more) {
  if (more == ArgumentType()) return;
  type = type == ArgumentType() ? more : type | more;
}

// Reads the `parameters` of one tool.
class SchemaReader {
 public:
  explicit SchemaReader(Value root) : root_(root) {}

  ToolParameters Read() && {
    AddProperties(root_, /*always_applies=*/true, 0);
    parameters_.schema = ValueSchema(root_);
    return std::move(parameters_);
  }

  ArgumentType TypeOf(Value schema, int depth) {
    if (!schema.is_dict() || depth > kMaxSchemaDepth) return {};
    // The entry is made first, so that a cycle of references ends.
    if (const auto [known, is_new] = types_.try_emplace(schema.address());
        !is_new)
      return known->second;
    const auto of_schema = [&](Value inner) {
      return TypeOf(inner, depth + 1);
    };
    const auto of_value = [](Value value) { return TypeOfKind(value.kind()); };
    ArgumentType type =
        TypeNamed(schema["type"]) & AnyOf(schema["type"], TypeNamed) &
        AnyOf(schema["anyOf"], of_schema) & AnyOf(schema["oneOf"], of_schema) &
        of_schema(Referent(schema, root_));
    for (const Value inner : ItemsOf(schema["allOf"]))
      type = type & of_schema(inner);
    ArgumentType listed = AnyOf(schema["enum"], of_value);
    if (!schema["const"].is(Kind::kUndefined))
      listed = of_value(schema["const"]);
    // Generators often list the values of an integer as strings.
    if ((type & listed) != ArgumentType::Nothing()) type = type & listed;
    for (const auto& [keyword, kind] : kTypeHints) {
      if (type == ArgumentType() && !schema[keyword].is_nothing())
        type = TypeOfKind(kind);
    }
    if (IsFlag(schema["nullable"], true)) type = type | TypeOfKind(Kind::kNone);
    if (type == ArgumentType::Nothing()) type = {};
    return types_[schema.address()] = type;
  }

 private:
  void AddProperties(Value schema, bool always_applies, int depth) {
    if (!schema.is_dict() || depth > kMaxSchemaDepth ||
        !visited_.insert(schema.address()).second)
      return;
    for (const auto& [key, inner] : EntriesOf(schema["properties"]))
      Widen(parameters_.types[key.text()], TypeOf(inner, 0));
    Widen(parameters_.other_type, TypeOf(schema["additionalProperties"], 0));
    const auto patterns = EntriesOf(schema["patternProperties"]);
    for (const auto& [pattern, inner] : patterns)
      Widen(parameters_.other_type, TypeOf(inner, 0));
    if (always_applies) {
      parameters_.is_closed |=
          IsFlag(schema["additionalProperties"], false) && patterns.empty();
      for (const Value key : ItemsOf(schema["required"])) {
        if (key.is_string()) parameters_.required.emplace(key.text());
      }
    }
    AddProperties(Referent(schema, root_), always_applies, depth + 1);
    for (const Value inner : ItemsOf(schema["allOf"]))
      AddProperties(inner, always_applies, depth + 1);
    for (const char* keyword : {"anyOf", "oneOf"}) {
      for (const Value inner : ItemsOf(schema[keyword]))
        AddProperties(inner, /*always_applies=*/false, depth + 1);
    }
    for (const char* keyword : {"then", "else"})
      AddProperties(schema[keyword], /*always_applies=*/false, depth + 1);
  }

  const Value root_;
  ToolParameters parameters_;
  absl::flat_hash_map<const void*, ArgumentType> types_;
  absl::flat_hash_set<const void*> visited_;
};

}  // namespace

ArgumentType ValueSchema::Type() const {
  SchemaReader reader(root_);
  ArgumentType type;
  for (const Value branch : branches_) Widen(type, reader.TypeOf(branch, 0));
  return type;
}

ValueSchema ValueSchema::OfEntry(absl::string_view key) const {
  ValueSchema entry;
  entry.root_ = root_;
  std::vector<Value> others;
  for (const Value schema : Expanded()) {
    if (const Value listed = schema["properties"][key]; listed.is_dict())
      entry.branches_.push_back(listed);
    others.push_back(schema["additionalProperties"]);
    for (const auto& [pattern, inner] : EntriesOf(schema["patternProperties"]))
      others.push_back(inner);
  }
  if (entry.branches_.empty()) entry.branches_ = std::move(others);
  return entry;
}

ValueSchema ValueSchema::OfItem(size_t index) const {
  ValueSchema item;
  item.root_ = root_;
  for (const Value schema : Expanded()) {
    // Older drafts have the schemas of a tuple in "items".
    const Value::Items tuple =
        ItemsOf(schema[schema["items"].is_list() ? "items" : "prefixItems"]);
    item.branches_.push_back(index < tuple.size() ? tuple[index]
                                                  : schema["items"]);
  }
  return item;
}

std::vector<Value> ValueSchema::Expanded() const {
  std::vector<Value> all;
  absl::flat_hash_set<const void*> seen;
  const auto add = [&](Value schema) {
    if (schema.is_dict() && seen.insert(schema.address()).second)
      all.push_back(schema);
  };
  for (const Value branch : branches_) add(branch);
  for (size_t next = 0; next < all.size();) {
    const Value schema = all[next++];
    for (const Value inner :
         {Referent(schema, root_), schema["then"], schema["else"]})
      add(inner);
    for (const char* keyword : {"allOf", "anyOf", "oneOf"}) {
      for (const Value inner : ItemsOf(schema[keyword])) add(inner);
    }
  }
  return all;
}

ToolSet::ToolSet(Value tools) {
  Tools found;
  for (const Value tool : ItemsOf(tools)) {
    const Value name = tool["function"]["name"];
    if (!name.is_string()) continue;
    found.emplace(name.text(),
                  SchemaReader(tool["function"]["parameters"]).Read());
  }
  tools_ = std::make_shared<const Tools>(std::move(found));
}

bool ToolSet::HasNameStartingWith(absl::string_view prefix) const {
  const auto next = tools_->lower_bound(prefix);
  return next != tools_->end() && absl::StartsWith(next->first, prefix);
}

const ToolParameters& ToolSet::ParametersOf(absl::string_view name) const {
  static const ToolParameters kAnything;
  const auto tool = tools_->find(name);
  return tool != tools_->end() ? tool->second : kAnything;
}

}  // namespace anyshard::chat
