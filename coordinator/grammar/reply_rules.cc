#include "coordinator/grammar/reply_rules.h"

#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "coordinator/grammar/call_rules.h"
#include "coordinator/grammar/regex_parser.h"
#include "coordinator/grammar/rules.h"
#include "coordinator/grammar/schema.h"
#include "coordinator/grammar/value_rules.h"
#include "coordinator/text/chat/markers.h"
#include "coordinator/text/jinja/from_json.h"
#include "coordinator/text/unicode.h"

namespace anyshard::grammar {
namespace {

constexpr absl::string_view kEnd(&kEndOfText, 1);

// These are followed by `end`.

absl::StatusOr<Expression> SchemaAnswer(const std::string& json,
                                        absl::string_view end, Rules& rules) {
  jinja::Arena arena;
  ASSIGN_OR_RETURN(const jinja::Value schema,
                   jinja::ValueFromJson(json, "its text", arena));
  ASSIGN_OR_RETURN(const Shapes shapes, ReadSchema(schema));
  ValueRules values(rules, ValueRules::Notation::kJson);
  const Expression value = values.Of(shapes.front());
  RETURN_IF_ERROR(values.status());
  return value + rules.Marker(end);
}

absl::StatusOr<Expression> RegexAnswer(const std::string& regex,
                                       absl::string_view end, Rules& rules) {
  ASSIGN_OR_RETURN(const Pattern pattern, ParseRegex(regex));
  const std::optional<Expression> matches =
      rules.Matches(pattern, Rules::Escapes::kNone, end);
  if (!matches) return absl::InvalidArgumentError("it is unsatisfiable");
  return *matches;
}

absl::StatusOr<Expression> ChoiceAnswer(const Form::Choices& choices,
                                        absl::string_view end, Rules& rules) {
  std::vector<Expression> options;
  for (const std::string& choice : choices.texts()) {
    if (text::FindInvalidUtf8(choice) || absl::StrContains(choice, kEndOfText))
      return absl::InvalidArgumentError("each must be UTF-8 without U+0001");
    options.push_back(Text(choice));
  }
  if (options.empty()) return absl::InvalidArgumentError("there are none");
  return rules.Add(AnyOf(options)) + rules.Marker(end);
}

absl::StatusOr<Expression> ConstrainedAnswer(const Form& form,
                                             absl::string_view end,
                                             Rules& rules) {
  const auto about = [](absl::string_view what,
                        const absl::StatusOr<Expression>& answer) {
    return answer.ok() ? answer : Annotate(answer.status(), what);
  };
  if (form.has_json_schema())
    return about("the JSON schema",
                 SchemaAnswer(form.json_schema(), end, rules));
  if (form.has_regex())
    return about("the regex", RegexAnswer(form.regex(), end, rules));
  if (form.has_choice())
    return about("the choices", ChoiceAnswer(form.choice(), end, rules));
  ASSIGN_OR_RETURN(const Expression root,
                   about("the grammar", rules.Include(form.grammar())));
  return root + rules.Marker(end);
}

// What a reply may be, apart from its reasoning.
struct Bodies {
  std::optional<Expression> answer;  // With all that follows it.
  std::optional<CallRules> calls;
  bool is_free = false;  // Any content will do, and it may lead to calls.
};

// A series of messages, of which the last is the answer or a call.
Expression HarmonyReply(const Form& form, const Bodies& bodies, Rules& rules) {
  namespace harmony = chat::harmony;
  const Expression text = rules.FreeText(harmony::kMarkers);
  const auto header = [&](absl::string_view channel, const Expression& type) {
    return rules.Marker(harmony::kChannel) + Text(channel) + type +
           rules.Marker(harmony::kMessage);
  };
  const Expression next =
      rules.Marker(absl::StrCat(harmony::kEnd, harmony::kStart, "assistant"));
  const Expression answer = bodies.answer.value_or(text + Text(kEnd));
  std::vector<Expression> asides = {header("analysis", "")};
  std::vector<Expression> endings;
  if (bodies.is_free) asides.push_back(header("commentary", ""));
  if (bodies.calls) endings.push_back(bodies.calls->calls + Text(kEnd));
  if (!form.must_call()) {
    const Expression type =
        Optional(Text(" ") + rules.Marker(harmony::kConstrain) + Text("json"));
    endings.push_back(header("final", type) + answer);
  }
  const Expression messages = Repeat(AnyOf(asides) + text + next,
                                     {0, bodies.is_free ? Count::kAny : 1}) +
                              AnyOf(endings);
  if (form.start() == Form::IN_REASONING) return text + next + messages;
  if (form.start() != Form::IN_ANSWER) return messages;
  return form.must_call() ? next + messages : answer;
}

Expression PlainReply(const Form& form, const chat::ReasoningMarkers& think,
                      const Bodies& bodies, Rules& rules) {
  const Expression lines = Repeat(Text("\n"), {0, 4});
  const Expression close_answer = rules.Marker(think.close_answer);
  const Expression end = rules.Marker(absl::StrCat(think.close_message, kEnd));
  std::vector<Expression> options;
  if (bodies.answer) options.push_back(*bodies.answer);
  if (bodies.calls) {
    const auto& [calls, content, preamble] = *bodies.calls;
    options.push_back((bodies.is_free ? preamble : "") + close_answer + calls +
                      end);
    if (bodies.is_free) options.push_back(content + close_answer + end);
  }
  Expression body = rules.Add(AnyOf(options));
  if (form.start() == Form::IN_HEADING) body = Optional(Text("\n")) + body;
  if (think.open.empty() || form.start() == Form::IN_ANSWER) return body;

  // The token that a format's tags are made of could join the closing marker.
  const absl::string_view closers[] = {
      think.close, think.open_answer,
      chat::MarkersOf(static_cast<chat::ToolCallFormat>(form.call_format()))
          .token};
  const Expression reasoning =
      rules.FreeText(closers) + rules.Marker(think.close) + lines;
  const Expression rest = rules.Marker(think.open_answer) + body;
  if (form.start() == Form::IN_REASONING) return reasoning + rest;
  return Optional(Optional(Text("\n")) + rules.Marker(think.open) + reasoning) +
         rest;
}

}  // namespace

absl::StatusOr<std::string> WriteGrammar(const Form& form,
                                         std::vector<std::string> tokens) {
  const chat::OutputFormat format = {
      static_cast<chat::ReasoningFormat>(form.reasoning_format()),
      static_cast<chat::ToolCallFormat>(form.call_format())};
  const chat::ReasoningMarkers think = chat::MarkersOf(format.reasoning);
  Rules rules(std::move(tokens));
  Bodies bodies;
  if (form.answer_case() != Form::ANSWER_NOT_SET) {
    ASSIGN_OR_RETURN(
        bodies.answer,
        ConstrainedAnswer(
            form, absl::StrCat(think.close_answer, think.close_message, kEnd),
            rules));
  }
  if (!form.tools().empty()) {
    ASSIGN_OR_RETURN(bodies.calls, WriteCalls(form, rules));
  }
  bodies.is_free = !bodies.answer && !form.must_call();
  if (form.must_call()) bodies.answer.reset();
  const Expression reply = chat::IsHarmony(format)
                               ? HarmonyReply(form, bodies, rules)
                               : PlainReply(form, think, bodies, rules);
  return std::move(rules).Finish(reply);
}

}  // namespace anyshard::grammar
