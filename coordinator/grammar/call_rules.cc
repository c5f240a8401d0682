#include "coordinator/grammar/call_rules.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "coordinator/grammar/keywords.h"
#include "coordinator/grammar/regex_parser.h"
#include "coordinator/grammar/schema.h"
#include "coordinator/grammar/tag_rules.h"
#include "coordinator/grammar/value_rules.h"
#include "coordinator/text/chat/literal.h"
#include "coordinator/text/chat/markers.h"
#include "coordinator/text/jinja/from_json.h"

namespace anyshard::grammar {
namespace {

using chat::ToolCallFormat;

class CallWriter {
 public:
  CallWriter(const Form& form, Rules& rules)
      : format_(static_cast<ToolCallFormat>(form.call_format())),
        markers_(chat::MarkersOf(format_)),
        single_(form.single_call()),
        forced_(form.must_call()),
        rules_(rules) {}

  // A tool that is not strict gets as much of its schema as can be enforced.
  absl::Status AddTool(jinja::Value function, const chat::ToolSet& all) {
    const absl::string_view name = function["name"].text();
    const chat::ToolParameters& parameters = all.ParametersOf(name);
    const bool strict =
        function["strict"].is_bool() && !IsFalse(function["strict"]);
    absl::StatusOr<Expression> arguments =
        Arguments(function["parameters"], !strict, parameters);
    // Nothing was promised of such a call.
    if (!arguments.ok() && !strict && !forced_)
      arguments = Arguments(jinja::Value::Bool(true), true, parameters);
    RETURN_IF_ERROR(Annotate(
        arguments.status(), absl::StrCat("the parameters of the tool ", name)));
    tools_.push_back({name, rules_.Add(*arguments)});
    return absl::OkStatus();
  }

  CallRules Finish() {
    std::vector<std::string> headings;
    std::vector<absl::string_view> openers(markers_.open.begin(),
                                           markers_.open.end());
    if (format_ == ToolCallFormat::kGlm4) {
      for (const Tool& tool : tools_)
        headings.push_back(absl::StrCat(tool.name, "\n{"));
      openers.assign(headings.begin(), headings.end());
    }
    if (format_ == ToolCallFormat::kHarmony) return {Calls()};
    Expression content = rules_.FreeText(openers);
    Expression preamble = content;
    if (format_ == ToolCallFormat::kGlm4) {
      preamble =
          Optional(content + AnyOf({Text("\n"), Mark(markers_.new_message)}));
    } else if (format_ == ToolCallFormat::kLlama3) {
      // A brace at the start begins a call, and text may lead only to a marker.
      content = Optional(*rules_.Matches(*ParseRegex(R"(\s{0,2}[^\s{<])"),
                                         Rules::Escapes::kNone, "") +
                         content);
      preamble = Optional(content + Mark(markers_.open[0]));
    }
    return {Calls(), content, preamble};
  }

 private:
  struct Tool {
    absl::string_view name;
    Expression arguments;
  };

  absl::StatusOr<Expression> Arguments(jinja::Value schema, bool lenient,
                                       const chat::ToolParameters& parameters) {
    ASSIGN_OR_RETURN(
        const Shapes shapes,
        ReadSchema(schema, {.only_objects = true, .lenient = lenient}));
    ValueRules values(rules_, format_ == ToolCallFormat::kGemma4
                                  ? ValueRules::Notation::kGemma
                                  : ValueRules::Notation::kJson);
    Expression arguments = markers_.open_key.empty()
                               ? values.Of(shapes.front())
                               : TagRules(rules_, values, markers_)
                                     .Arguments(shapes.front(), parameters);
    RETURN_IF_ERROR(values.status());
    return arguments;
  }

  Expression Mark(absl::string_view text) const { return rules_.Marker(text); }

  // What `call` makes of any one tool.
  template <typename Call>
  Expression AnyCall(Call call) {
    std::vector<Expression> options;
    options.reserve(tools_.size());
    for (const Tool& tool : tools_)
      options.push_back(call(tool.name, tool.arguments));
    return rules_.Add(AnyOf(options));
  }

  Expression Several(const Expression& call,
                     const Expression& separator) const {
    return single_ ? call : call + Repeat(separator + call, {});
  }

  // All but the last brace of {"name": "f", "arguments": {...}}.
  Expression Envelope(absl::string_view key) {
    const Expression space = Optional(Text(" "));
    return Text("{\"name\":") + space +
           AnyCall([&](absl::string_view name, const Expression& arguments) {
             std::string quoted = "\"";
             chat::AppendJsonEscaped(name, quoted);
             return Text(quoted + "\",") + space +
                    Text(absl::StrCat("\"", key, "\":")) + space + arguments;
           });
  }

  // The name, then `between`, and then the arguments.
  Expression Named(const Expression& between) {
    return AnyCall([&](absl::string_view name, const Expression& arguments) {
      return Text(name) + between + arguments;
    });
  }

  Expression HarmonyCall() {
    namespace harmony = chat::harmony;
    const Expression channel = Mark(harmony::kChannel) + Text("commentary");
    const Expression to = Text(" to=functions.");
    const Expression body =
        Optional(Optional(Text(" ")) + Mark(harmony::kConstrain) +
                 Text("json") + "| " + Text(" json")) +
        Mark(harmony::kMessage);
    return AnyOf({to + Named(channel + body), channel + to + Named(body)});
  }

  Expression Calls() {
    const auto& [open, open_inner] = markers_.open;
    const auto& [close, close_inner] = markers_.close;
    const chat::TagLayout& tags = markers_.tags;
    const Expression gap = TagRules::Gap(tags);
    const Expression before_arguments = Mark(markers_.before_arguments);
    const auto section = [&](const Expression& call) {
      return Mark(open) + gap +
             Several(Mark(open_inner) + call + Mark(close_inner), gap) + gap +
             Mark(close);
    };
    switch (format_) {
      case ToolCallFormat::kHermes:
        return Several(Mark(open) + gap + Envelope("arguments") + Text("}") +
                           gap + Mark(close),
                       gap);
      case ToolCallFormat::kLlama3:
        return Optional(Mark(open)) +
               Several(Envelope("parameters") + Text("}"), Text("; "));
      case ToolCallFormat::kMistral: {
        const Expression id = rules_.Regex("[a-zA-Z0-9]{9}");
        const Expression listed =
            Envelope("arguments") +
            Optional(Text(R"(, "id": ")") + id + Text("\"")) + Text("}");
        return AnyOf(
            {Mark(open) + Optional(Text(" ")) + Text("[") +
                 Several(listed, Text(", ")) + Text("]"),
             Several(
                 Mark(open) + Named(Optional(Mark(markers_.before_id) + id) +
                                    before_arguments),
                 "")});
      }
      case ToolCallFormat::kGlm4:
        return Several(Named(Text("\n")), Mark(markers_.new_message));
      case ToolCallFormat::kDeepSeek:
        return section(AnyOf({Named(before_arguments),
                              Text("function") + before_arguments +
                                  Named(Text("\n```json\n")) + Text("\n```")}));
      case ToolCallFormat::kKimi:
        return section(Text("functions.") +
                       Named(rules_.Regex(R"(:\d{1,5})") + before_arguments));
      case ToolCallFormat::kGemma4:
        return Several(Mark(open) + Text("call:") + Named("") + Mark(close),
                       "");
      case ToolCallFormat::kHarmony:
        return HarmonyCall();  // The token that ends it also ends the turn.
      case ToolCallFormat::kGlm45:
        return Several(Mark(open) + Named(gap) + Mark(close), gap);
      case ToolCallFormat::kQwenXml:
      case ToolCallFormat::kMimo:
        return Several(Mark(open) + gap + Mark(open_inner) +
                           Named(Mark(tags.end) + gap) + Mark(close_inner) +
                           gap + Mark(close),
                       gap);
      case ToolCallFormat::kDsml:
      case ToolCallFormat::kDsmlV4:
      case ToolCallFormat::kDsmlV41:
      case ToolCallFormat::kMiniMax:
      case ToolCallFormat::kMiniMaxM3:
      case ToolCallFormat::kXtml: {
        const Expression index =
            tags.index_attribute.empty()
                ? ""
                : Text(tags.index_attribute) + rules_.Regex(R"("\d{1,3}")");
        return section(Text("\"") +
                       Named(Text("\"") + index + Mark(tags.end) + gap));
      }
      case ToolCallFormat::kNone:
        break;
    }
    return Text("");
  }

  const ToolCallFormat format_;
  const chat::CallMarkers markers_;
  const bool single_;
  const bool forced_;
  Rules& rules_;
  std::vector<Tool> tools_;
};

}  // namespace

absl::StatusOr<CallRules> WriteCalls(const Form& form, Rules& rules) {
  jinja::Arena arena;
  ASSIGN_OR_RETURN(const jinja::Value tools,
                   jinja::ValueFromJson(form.tools(), "tools", arena));
  const chat::ToolSet all(tools);
  CallWriter writer(form, rules);
  for (const jinja::Value tool : tools.items())
    RETURN_IF_ERROR(writer.AddTool(tool["function"], all));
  return writer.Finish();
}

}  // namespace anyshard::grammar
