#include "coordinator/grammar/exclusion.h"

#include <algorithm>

#include "coordinator/grammar/keywords.h"

namespace anyshard::grammar {
namespace {

using jinja::Value;

// Schemas may refer to themselves.
constexpr int kMaxProofDepth = 8;

Types TypesOf(const Alternative& alternative) {
  if (const auto* constant = std::get_if<Constant>(&alternative))
    return TypeOf(constant->value);
  if (const auto* number = std::get_if<Number>(&alternative))
    return number->is_integer ? kInteger : kNumber;
  if (std::holds_alternative<String>(alternative)) return kString;
  return std::holds_alternative<Array>(alternative) ? kArray : kObject;
}

bool IsOutOfBounds(const Number& number, Value schema) {
  const auto bound = [&](absl::string_view keyword) {
    return schema[keyword].is_number() ? std::optional(schema[keyword].number())
                                       : std::nullopt;
  };
  const auto below = [](std::optional<double> a, std::optional<double> b,
                        bool or_equal) {
    return a && b && (*a < *b || (or_equal && *a == *b));
  };
  return below(number.most, bound("minimum"), false) ||
         below(number.most, bound("exclusiveMinimum"), true) ||
         below(bound("maximum"), number.least, false) ||
         below(bound("exclusiveMaximum"), number.least, true);
}

bool RejectsAt(int depth, Value root, Value schema,
               const Alternative& alternative);

bool RejectsObject(int depth, Value root, Value schema, const Object& object) {
  for (const Value key : ItemsOf(schema["required"])) {
    if (key.is_string() && object.other_value == nullptr &&
        std::ranges::count(object.properties, key.text(),
                           &Object::Property::name) == 0)
      return true;
  }
  if (!IsAbsent(schema["patternProperties"])) return false;
  return std::ranges::any_of(object.properties, [&](const auto& property) {
    return property.required &&
           std::ranges::all_of(
               property.shape->alternatives, [&](const Alternative& value) {
                 return RejectsAt(depth + 1, root,
                                  SchemaOfEntry(schema, property.name), value);
               });
  });
}

bool RejectsAt(int depth, Value root, Value schema,
               const Alternative& alternative) {
  if (!schema.is_dict() || depth > kMaxProofDepth) return IsFalse(schema);
  const Types types = TypesOf(alternative);
  if ((types & StatedTypes(schema)) == 0) return true;
  const auto rejects = [&](Value other) {
    return RejectsAt(depth + 1, root, other, alternative);
  };
  if ((schema["$ref"].is_string() &&
       rejects(Resolve(root, schema["$ref"].text()))) ||
      std::ranges::any_of(ItemsOf(schema["allOf"]), rejects))
    return true;
  for (const char* keyword : {"anyOf", "oneOf"}) {
    if (schema[keyword].is_list() &&
        std::ranges::all_of(schema[keyword].items(), rejects))
      return true;
  }
  if (const auto* constant = std::get_if<Constant>(&alternative))
    return !IsListed(constant->value, schema);
  const auto differs = [&](Value value) {
    return (TypeOf(value) & types) == 0;
  };
  if ((!IsAbsent(schema["const"]) && differs(schema["const"])) ||
      (schema["enum"].is_list() &&
       std::ranges::all_of(schema["enum"].items(), differs)))
    return true;
  if (const auto* number = std::get_if<Number>(&alternative))
    return IsOutOfBounds(*number, schema);
  const auto* object = std::get_if<Object>(&alternative);
  return object != nullptr && RejectsObject(depth, root, schema, *object);
}

}  // namespace

bool Rejects(Value root, Value schema, const Alternative& alternative) {
  return RejectsAt(0, root, schema, alternative);
}

}  // namespace anyshard::grammar
