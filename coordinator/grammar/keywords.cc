#include "coordinator/grammar/keywords.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace anyshard::grammar {
namespace {

using jinja::Value;

constexpr Types kSchema = kObject | kBoolean;

struct Keyword {
  absl::string_view name;
  Types value;      // What it takes. kInteger stands for a count.
  Types about = 0;  // The values that it constrains. None: it is an applicator.
};

constexpr Keyword kKeywords[] = {
    {"$ref", kString},
    {"allOf", kArray},
    {"anyOf", kArray},
    {"oneOf", kArray},
    {"type", kString | kArray, kAllTypes},
    {"const", kAllTypes, kAllTypes},
    {"enum", kArray, kAllTypes},
    {"minimum", kNumber, kNumber},
    {"maximum", kNumber, kNumber},
    {"exclusiveMinimum", kNumber | kBoolean, kNumber},
    {"exclusiveMaximum", kNumber | kBoolean, kNumber},
    {"multipleOf", kNumber, kNumber},
    {"minLength", kInteger, kString},
    {"maxLength", kInteger, kString},
    {"pattern", kString, kString},
    {"format", kString, kString},
    {"prefixItems", kArray, kArray},
    {"items", kSchema | kArray, kArray},
    {"additionalItems", kSchema, kArray},
    {"minItems", kInteger, kArray},
    {"maxItems", kInteger, kArray},
    {"uniqueItems", kBoolean, kArray},
    {"properties", kObject, kObject},
    {"required", kArray, kObject},
    {"additionalProperties", kSchema, kObject},
    {"patternProperties", kObject, kObject},
    {"propertyNames", kSchema, kObject},
    {"minProperties", kInteger, kObject},
    {"maxProperties", kInteger, kObject},
};

constexpr absl::string_view kNeverEnforced[] = {
    "$dynamicRef",  "$recursiveRef",     "contains",
    "dependencies", "dependentRequired", "dependentSchemas",
    "if",           "maxContains",       "minContains",
    "not",          "unevaluatedItems",  "unevaluatedProperties"};

constexpr std::pair<absl::string_view, Types> kNamedTypes[] = {
    {"null", kNull},     {"boolean", kBoolean}, {"integer", kInteger},
    {"number", kNumber}, {"string", kString},   {"array", kArray},
    {"object", kObject}};

Types TypesNamed(Value name) {
  for (const auto& [known, types] : kNamedTypes) {
    if (name.is_string() && name.text() == known) return types;
  }
  return 0;
}

bool IsWellFormed(const Keyword& keyword, Value value) {
  if ((TypeOf(value) & keyword.value) == 0) return false;
  if (keyword.value == kInteger) return value.number() >= 0;
  if (keyword.name == "multipleOf") return value.number() > 0;
  if (keyword.name == "required")
    return std::ranges::all_of(value.items(), &Value::is_string);
  if (keyword.name != "type") return true;
  return value.is_list() ? std::ranges::all_of(value.items(), TypesNamed)
                         : TypesNamed(value) != 0;
}

bool AreEqual(Value a, Value b) {
  if (TypeOf(a) != TypeOf(b)) return false;
  if (a.is_string()) return a.text() == b.text();
  if (a.is_list()) return std::ranges::equal(a.items(), b.items(), AreEqual);
  if (!a.is_dict()) return a.is_nothing() || a.number() == b.number();
  return EntriesOf(a).size() == EntriesOf(b).size() &&
         std::ranges::all_of(EntriesOf(a), [&](const auto& entry) {
           return AreEqual(entry.second, b[entry.first.text()]);
         });
}

std::string PercentDecoded(absl::string_view text) {
  std::string decoded;
  for (size_t at = 0; at < text.size(); ++at) {
    uint32_t byte = static_cast<unsigned char>(text[at]);
    if (byte == '%' && absl::SimpleHexAtoi(text.substr(at + 1, 2), &byte))
      at += 2;
    decoded += static_cast<char>(byte);
  }
  return decoded;
}

}  // namespace

Types TypeOf(Value value) {
  if (value.is_nothing()) return IsAbsent(value) ? 0 : kNull;
  if (value.is_bool()) return kBoolean;
  if (value.is_number())
    return std::trunc(value.number()) == value.number() ? kInteger : kFraction;
  return value.is_string() ? kString : value.is_list() ? kArray : kObject;
}

Types StatedTypes(Value schema) {
  const Value type = schema["type"];
  if (IsAbsent(type)) return kAllTypes;
  Types types = TypesNamed(type);
  for (const Value name : ItemsOf(type)) types |= TypesNamed(name);
  return types;
}

Types ImpliedTypes(Value schema) {
  Types types = 0;
  for (const Keyword& keyword : kKeywords) {
    if (keyword.about != kAllTypes && !IsAbsent(schema[keyword.name]))
      types |= keyword.about;
  }
  return types;
}

bool HasAssertions(Value schema) {
  return std::ranges::any_of(kKeywords, [&](const Keyword& keyword) {
    return keyword.about != 0 && !IsAbsent(schema[keyword.name]);
  });
}

absl::Status CheckKeywords(Value schema) {
  if ((TypeOf(schema) & kSchema) == 0)
    return absl::InvalidArgumentError(
        "a schema must be an object or a boolean");
  for (const Keyword& keyword : kKeywords) {
    const Value value = schema[keyword.name];
    if (!IsAbsent(value) && !IsWellFormed(keyword, value))
      return absl::InvalidArgumentError(
          absl::StrCat(keyword.name, " has an invalid value"));
  }
  for (const absl::string_view name : kNeverEnforced) {
    if (!IsAbsent(schema[name]))
      return absl::UnimplementedError(
          absl::StrCat(name, " cannot be enforced"));
  }
  return absl::OkStatus();
}

Value Resolve(Value root, absl::string_view reference) {
  if (reference == "#") return root;
  if (!absl::ConsumePrefix(&reference, "#/")) return {};
  for (const absl::string_view step :
       absl::StrSplit(PercentDecoded(reference), '/')) {
    size_t index = 0;
    root = absl::SimpleAtoi(step, &index) && index < ItemsOf(root).size()
               ? root.item(index)
               : root[absl::StrReplaceAll(step, {{"~1", "/"}, {"~0", "~"}})];
  }
  return root;
}

Value::Items PrefixOf(Value schema) {
  return ItemsOf(schema[schema["items"].is_list() ? "items" : "prefixItems"]);
}

Value SchemaOfItem(Value schema, size_t index) {
  if (index < PrefixOf(schema).size()) return PrefixOf(schema)[index];
  return schema[schema["items"].is_list() ? "additionalItems" : "items"];
}

Value SchemaOfEntry(Value schema, absl::string_view key) {
  const Value own = schema["properties"][key];
  return IsAbsent(own) ? schema["additionalProperties"] : own;
}

bool IsListed(Value value, Value schema) {
  const auto equals = [&](Value other) { return AreEqual(value, other); };
  return (IsAbsent(schema["const"]) || equals(schema["const"])) &&
         (IsAbsent(schema["enum"]) ||
          std::ranges::any_of(ItemsOf(schema["enum"]), equals));
}

}  // namespace anyshard::grammar
