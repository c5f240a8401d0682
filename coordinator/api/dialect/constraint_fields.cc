#include "coordinator/api/dialect/constraint_fields.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "coordinator/api/dialect/json_text.h"

namespace anyshard::api {
namespace {

using ConstraintKind = v1::Constraint::KindCase;

constexpr std::pair<const char*, ConstraintKind> kStructuredOutputs[] = {
    {"json", v1::Constraint::kJsonSchema},
    {"json_object", v1::Constraint::kJsonObject},
    {"regex", v1::Constraint::kRegex},
    {"choice", v1::Constraint::kChoice},
    {"grammar", v1::Constraint::kGrammar},
};

constexpr std::pair<const char*, ConstraintKind> kTopLevelConstraints[] = {
    {"guided_json", v1::Constraint::kJsonSchema},
    {"guided_regex", v1::Constraint::kRegex},
    {"guided_choice", v1::Constraint::kChoice},
    {"guided_grammar", v1::Constraint::kGrammar},
    {"json_schema", v1::Constraint::kJsonSchema},
    {"regex", v1::Constraint::kRegex},
    {"ebnf", v1::Constraint::kGrammar},
    {"grammar", v1::Constraint::kGrammar},
};

v1::Constraint ConstraintOf(const RequestField& field, ConstraintKind kind) {
  v1::Constraint constraint;
  switch (kind) {
    case v1::Constraint::kJsonSchema:
      if (!field.is_string() && !field.is_object())
        field.Expected("a JSON Schema, as an object or as its text");
      constraint.set_json_schema(field.is_string() ? field.Text()
                                                   : JsonText(field.value()));
      break;
    case v1::Constraint::kRegex:
      constraint.set_regex(field.Text());
      break;
    case v1::Constraint::kChoice:
      if (field.Size() == 0) field.Fail("is empty, so nothing could be chosen");
      ForEachItem(field, [&](const RequestField& text) {
        constraint.mutable_choice()->add_texts(std::string(text.String()));
      });
      break;
    case v1::Constraint::kGrammar:
      constraint.set_grammar(field.Text());
      break;
    default:
      constraint.set_json_object(true);
  }
  return constraint;
}

// The one constraint of a request, and the field that gave it.
struct FoundConstraint {
  void Take(absl::string_view name, const RequestField& field,
            ConstraintKind kind) {
    if (constraint) {
      return field.Fail(
          absl::StrCat("and ", source, " both constrain the answer: keep one"));
    }
    source = std::string(name);
    constraint = ConstraintOf(field, kind);
  }

  std::optional<v1::Constraint> constraint;
  std::string source;
};

void ReadResponseFormat(const RequestField& format, FoundConstraint& found) {
  // SGLang and llama.cpp also take the schema beside the type.
  const RequestField schema = format["schema"].present()
                                  ? format["schema"]
                                  : format["json_schema"]["schema"];
  const std::string type = format["type"].Text();
  if (type == "json_schema" || (type == "json_object" && schema.present())) {
    found.Take("response_format", schema, v1::Constraint::kJsonSchema);
  } else if (type == "json_object") {
    found.Take("response_format", format, v1::Constraint::kJsonObject);
  } else if (type != "text" && format.AsksForSomething()) {
    format["type"].Refuse("use text, json_object or json_schema");
  }
}

void ReadStructuredOutputs(const RequestField& outputs,
                           FoundConstraint& found) {
  for (const absl::string_view key : outputs.Keys()) {
    const RequestField field = outputs[key];
    const auto* known = std::ranges::find_if(
        kStructuredOutputs,
        [&](const auto& entry) { return key == entry.first; });
    if (known == std::end(kStructuredOutputs)) {
      // There is no second engine to fall back on.
      if (key != "disable_fallback" && field.AsksForSomething())
        outputs.Fail(absl::StrCat("has the key ", Quoted(key),
                                  ", which is not supported: use json, "
                                  "json_object, regex, choice or grammar"));
    } else if (known->second == v1::Constraint::kJsonObject
                   ? field.AsBool().value_or(false)
                   : field.present()) {
      found.Take(absl::StrCat("structured_outputs.", key), field,
                 known->second);
    }
  }
}

}  // namespace

std::optional<v1::Constraint> ReadConstraint(const RequestField& body) {
  FoundConstraint found;
  ReadResponseFormat(body["response_format"], found);
  ReadStructuredOutputs(body["structured_outputs"], found);
  for (const auto& [name, kind] : kTopLevelConstraints) {
    const RequestField field = body[name];
    // Clients send "" or [] to mean that they want none.
    const bool empty =
        (field.is_string() || field.is_list()) && field.value().size() == 0;
    if (field.present() && !empty) found.Take(name, field, kind);
  }
  return std::move(found.constraint);
}

}  // namespace anyshard::api
