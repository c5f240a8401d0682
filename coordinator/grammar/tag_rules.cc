#include "coordinator/grammar/tag_rules.h"

#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace anyshard::grammar {
namespace {

using chat::ArgumentType;
using jinja::Kind;

Kind KindOf(const Alternative& alternative) {
  if (const auto* constant = std::get_if<Constant>(&alternative))
    return constant->value.kind();
  if (const auto* number = std::get_if<Number>(&alternative))
    return number->is_integer ? Kind::kInt : Kind::kFloat;
  if (std::holds_alternative<String>(alternative)) return Kind::kString;
  return std::holds_alternative<Array>(alternative) ? Kind::kList : Kind::kDict;
}

bool IsContainer(const Alternative& alternative) {
  return KindOf(alternative) == Kind::kList ||
         KindOf(alternative) == Kind::kDict;
}

ArgumentType KindsOf(const Shape& shape) {
  ArgumentType kinds = ArgumentType::Nothing();
  for (const Alternative& alternative : shape.alternatives) {
    kinds = kinds | ArgumentType::Only(KindOf(alternative));
    if (KindOf(alternative) == Kind::kFloat)
      kinds = kinds | ArgumentType::Only(Kind::kInt);
  }
  return kinds;
}

absl::string_view JsonTypeName(Kind kind) {
  if (kind == Kind::kNone) return "null";
  if (kind == Kind::kBool) return "boolean";
  return kind == Kind::kList   ? "array"
         : kind == Kind::kDict ? "object"
                               : "number";
}

// The characters with which a string could begin, and then be read as another
// value that `shape` does not allow.
CharSet MisleadingStarts(const Shape& shape, ArgumentType read_as) {
  if (shape.is_any) return {};
  const bool takes_any_number = std::ranges::any_of(
      shape.alternatives, [&](const Alternative& alternative) {
        const auto* number = std::get_if<Number>(&alternative);
        return number != nullptr && number->is_free() &&
               (!number->is_integer || !read_as.Allows(Kind::kFloat));
      });
  CharSet starts;
  if (read_as.Allows(Kind::kInt) && !takes_any_number)
    starts = {{'-', '-'}, {'0', '9'}};
  if (read_as.Allows(Kind::kList)) starts = starts | CharSet::Of('[');
  if (read_as.Allows(Kind::kDict)) starts = starts | CharSet::Of('{');
  return starts;
}

bool FitsInTag(absl::string_view name) {
  return !name.empty() && name[0] != '/' &&
         absl::StripAsciiWhitespace(name) == name &&
         std::ranges::none_of(name, [](char c) {
           return absl::ascii_iscntrl(c) || absl::StrContains("<>&\"'", c);
         });
}

}  // namespace

TagRules::TagRules(Rules& rules, ValueRules& json,
                   const chat::CallMarkers& markers)
    : rules_(rules), json_(json), markers_(markers), banned_(markers.All()) {}

// Where values stand on lines, the parser takes tags on one line for text.
Expression TagRules::Gap(const chat::TagLayout& tags) {
  return Repeat(Text("\n"), {tags.values_on_lines ? 1 : 0, 2});
}

Expression TagRules::Arguments(const Shape& shape,
                               const chat::ToolParameters& parameters) {
  std::vector<Expression> options;
  for (const Alternative& alternative : shape.alternatives)
    options.push_back(
        Entries(shape, std::get<Object>(alternative), &parameters));
  return AnyOf(options);
}

Expression TagRules::Entries(const Shape& shape, const Object& object,
                             const chat::ToolParameters* parameters) {
  const bool elements = markers_.tags.values_are_elements;
  std::vector<Expression> entries = {Text("")};
  for (const auto& [name, value, required] : object.properties) {
    if (value == nullptr) continue;
    if (!FitsInTag(name))
      return json_.Refuse(*value,
                          "the name cannot be written in this model's calls");
    const ArgumentType read_as =
        parameters != nullptr ? parameters->TypeOf(name) : KindsOf(*value);
    const Expression entry = elements ? Element(name, *value, read_as)
                                      : Argument(Text(name), *value, read_as);
    entries.push_back(
        Repeat(entry + Gap(markers_.tags), {required ? 1 : 0, 1}));
  }
  // An element's name comes twice, which no grammar can enforce of a free one.
  if (object.other_value != nullptr && object.properties.empty() && !elements &&
      HasFreeKeys(object)) {
    entries.push_back(
        Repeat(Argument(rules_.Regex(kPlainKeyRegex), *object.other_value,
                        parameters->other_type) +
                   Gap(markers_.tags),
               object.others));
  } else if (object.others.least > 0) {
    return json_.Refuse(
        shape, "minProperties cannot be enforced in this model's calls");
  }
  return absl::StrJoin(entries, "");
}

Expression TagRules::Argument(const Expression& key, const Shape& value,
                              ArgumentType read_as) {
  const chat::TagLayout& tags = markers_.tags;
  const absl::string_view line = tags.values_on_lines ? "\n" : "";
  const Expression quote = Text(tags.quotes_names ? "\"" : "");
  const Expression open_value =
      tags.names_in_tags
          ? rules_.Marker(absl::StrCat(tags.end, line))
          : rules_.Marker(markers_.close_key) + Gap(markers_.tags) +
                rules_.Marker(markers_.open_value);
  std::vector<Expression> options;
  for (const Alternative& alternative : value.alternatives) {
    const Kind kind = KindOf(alternative);
    Expression attribute;
    if (!tags.type_attribute.empty()) {
      // DSML says only whether it is a string.
      const absl::string_view other =
          tags.string_type == "true" ? "false" : JsonTypeName(kind);
      attribute = Text(
          absl::StrCat(tags.type_attribute, "\"",
                       kind == Kind::kString ? tags.string_type : other, "\""));
      read_as = ArgumentType::Only(kind);
    }
    options.push_back(attribute + open_value +
                      Bare(value, alternative, read_as,
                           absl::StrCat(line, markers_.close_value)));
  }
  return rules_.Add(rules_.Marker(markers_.open_key) + quote + key + quote +
                    AnyOf(options));
}

Expression TagRules::Element(absl::string_view name, const Shape& value,
                             ArgumentType read_as) {
  std::vector<Expression> options;
  const Expression end = rules_.Marker(markers_.close_value);
  for (const Alternative& alternative : value.alternatives) {
    const auto* object = std::get_if<Object>(&alternative);
    // The parser tells types by the schema, so what that leaves open is JSON.
    if (!IsContainer(alternative) ||
        std::ranges::count_if(value.alternatives, IsContainer) > 1 ||
        read_as.Allows(Kind::kString) ||
        (object != nullptr && object->other_value != nullptr)) {
      options.push_back(
          Bare(value, alternative, read_as, markers_.close_value));
    } else {
      options.push_back(Children(value, alternative) + end);
    }
  }
  const Expression rest_of_tag = Text(absl::StrCat(name, ">"));
  return rules_.Add(rules_.Marker(markers_.open_key) + rest_of_tag +
                    AnyOf(options) + rest_of_tag);
}

Expression TagRules::Children(const Shape& shape,
                              const Alternative& container) {
  Expression& name = children_[&shape];
  if (!name.empty()) return name;
  name = rules_.Declare();
  if (const auto* array = std::get_if<Array>(&container)) {
    const Expression items =
        SomeItems(rules_, *array, "", [this](const Shape& item) {
          return Element("item", item, KindsOf(item));
        }).value_or(Text(""));
    rules_.Define(name, array->size.least == 0 ? Optional(items) : items);
  } else {
    rules_.Define(name, Entries(shape, std::get<Object>(container), nullptr));
  }
  return name;
}

Expression TagRules::Bare(const Shape& shape, const Alternative& alternative,
                          ArgumentType read_as, absl::string_view end) {
  if (const auto* string = std::get_if<String>(&alternative))
    return BareString(shape, *string, read_as, end);
  const auto* constant = std::get_if<Constant>(&alternative);
  const Kind kind = KindOf(alternative);
  Expression text = json_.Of(shape, alternative);
  if (kind == Kind::kString) {
    const absl::string_view value = constant->value.text();
    if (read_as.ToJson(value, markers_.tags.python_words)[0] != '"' ||
        absl::StrContains(value, kEndOfText) ||
        std::ranges::any_of(banned_, [&](absl::string_view tag) {
          return absl::StrContains(value, tag);
        }))
      return json_.Refuse(
          shape,
          "a constant would be read as something else in this model's calls");
    text = Text(value);
  } else if (markers_.tags.python_words &&
             (kind == Kind::kNone || kind == Kind::kBool)) {
    text = AnyOf({text, Text(kind == Kind::kNone              ? "None"
                             : constant->value.integer() != 0 ? "True"
                                                              : "False")});
  }
  return text + rules_.Marker(end);
}

Expression TagRules::BareString(const Shape& shape, const String& string,
                                ArgumentType read_as, absl::string_view end) {
  const CharSet misleading = MisleadingStarts(shape, read_as);
  if (misleading.empty()) return json_.BareString(shape, string, end, banned_);
  if (!string.is_free()) {
    return json_.Refuse(
        shape,
        "a string with pattern, format or a length cannot be told from the "
        "other types of its union in this model's calls");
  }
  const Pattern first =
      Pattern::Of(~(misleading | CharSet::Of(markers_.close_value[0])));
  return Optional(*rules_.Matches(first, Rules::Escapes::kNone, "") +
                  rules_.FreeText(banned_)) +
         rules_.Marker(end);
}

}  // namespace anyshard::grammar
