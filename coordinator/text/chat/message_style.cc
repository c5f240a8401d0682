#include "coordinator/text/chat/message_style.h"

#include <initializer_list>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"
#include "coordinator/text/chat/output_format.h"

namespace anyshard::chat {
namespace {

constexpr absl::string_view kText = R"("Hello")";
constexpr absl::string_view kFirst = R"("PROBE_1")";
constexpr absl::string_view kSecond = R"("PROBE_2")";

std::string Say(absl::string_view role, absl::string_view content = kText) {
  return absl::Substitute(R"({"role": "$0", "content": $1})", role, content);
}

std::string TwoParts(absl::string_view first_type = "text") {
  return absl::Substitute(
      R"([{"type": "$0", "$0": $1}, {"type": "text", "text": $2}])", first_type,
      kFirst, kSecond);
}

// An assistant's calls, and their results. The arguments are text, since some
// templates take nothing else.
std::string Calls(std::initializer_list<absl::string_view> ids,
                  absl::string_view content = "null",
                  absl::string_view result = kText,
                  absl::string_view reasoning = "null") {
  std::string calls, results;
  for (const absl::string_view id : ids) {
    absl::SubstituteAndAppend(
        &calls,
        R"($0{"id": "$1", "function": {"name": "probe", "arguments": "{\"of\": \"CALL_$1\"}"}})",
        calls.empty() ? "" : ",", id);
    absl::SubstituteAndAppend(
        &results, R"(,{"role": "tool", "tool_call_id": "$0", "content": $1})",
        id, result);
  }
  return absl::Substitute(
      R"({"role": "assistant", "content": $0, "reasoning": $1, "tool_calls": [$2]}$3)",
      content, reasoning, calls, results);
}

// `calls` with the ids of its two results exchanged.
std::string WithResultsSwapped(absl::string_view calls, absl::string_view one,
                               absl::string_view other) {
  const std::string first = absl::StrCat(R"("tool_call_id": ")", one);
  const std::string second = absl::StrCat(R"("tool_call_id": ")", other);
  return absl::StrReplaceAll(calls, {{first, second}, {second, first}});
}

// Whether both parts are there, and not as a dump of the list.
bool ShowsParts(const absl::StatusOr<std::string>& prompt) {
  if (!prompt.ok()) return false;
  const size_t first = prompt->find("PROBE_1");
  const size_t second = prompt->find("PROBE_2", first);
  return second != prompt->npos &&
         !absl::StrContains(prompt->substr(first, second - first), "type");
}

bool Shows(const absl::StatusOr<std::string>& prompt, absl::string_view text) {
  return prompt.ok() && absl::StrContains(*prompt, text);
}

bool ShowsSecondFirst(const absl::StatusOr<std::string>& prompt) {
  return Shows(prompt, "PROBE_1") &&
         prompt->find("PROBE_2") < prompt->find("PROBE_1");
}

bool DropsEither(const absl::StatusOr<std::string>& prompt) {
  return prompt.ok() && !(Shows(prompt, "PROBE_1") && Shows(prompt, "PROBE_2"));
}

}  // namespace

MessageStyle ProbeMessageStyle(
    absl::string_view source,
    absl::FunctionRef<absl::StatusOr<std::string>(absl::string_view messages,
                                                  const MessageStyle& style)>
        render) {
  const auto [reasoning, calls] = DetectOutputFormat(source);
  MessageStyle style = {
      .has_developer_role = absl::StrContains(source, "'developer'") ||
                            absl::StrContains(source, "\"developer\""),
      .calls_are_messages = calls == ToolCallFormat::kGlm4 &&
                            !absl::StrContains(source, "tool_calls"),
      .numbered_call_ids = calls == ToolCallFormat::kKimi,
      .has_thinking_mode = reasoning == ReasoningFormat::kMmThinkTags};
  if (calls == ToolCallFormat::kHarmony)
    style.reasoning_efforts = {"low", "medium", "high"};
  MessageStyle plain = style;
  plain.takes_parts = {true, true, true, true, true, true};
  const auto chat = [&](std::initializer_list<absl::string_view> messages) {
    return render(absl::StrCat("[", absl::StrJoin(messages, ","), "]"), plain);
  };
  const std::string user = Say("user");
  const std::string answer = Say("assistant");
  if (!chat({user, answer, user}).ok()) return style;

  constexpr absl::string_view kId = "123456789";
  const std::string parts = TwoParts();
  style.takes_parts = {
      .system = ShowsParts(chat({Say("system", parts), user})),
      .user = ShowsParts(chat({Say("user", parts), answer, user})) &&
              ShowsParts(chat({user, answer, Say("user", parts)})),
      .assistant = ShowsParts(chat({user, Say("assistant", parts), user})),
      .beside_calls = ShowsParts(chat({user, Calls({kId}, parts)})),
      .tool = ShowsParts(chat({user, Calls({kId}, "null", parts)})),
      .thinking = ShowsParts(
          chat({user, Say("assistant", TwoParts("thinking")), user}))};
  style.reasoning_is_a_part =
      style.takes_parts.thinking &&
      !Shows(chat({user, Calls({kId}, "null", kText, kFirst)}), "PROBE_1");

  // A template that refuses such a message gets a second try when it does.
  const std::string first = Say("system", kFirst);
  const std::string second = Say("system", kSecond);
  style.one_system_message =
      !DropsEither(chat({first, Say("user", kSecond)})) &&
      (DropsEither(chat({first, second, user})) ||
       DropsEither(chat({first, user, answer, second, user})));
  style.no_system_role = !Shows(chat({first, user}), "PROBE_1");
  // Some templates know this role only in the first message.
  const std::string developer = Say("developer", kSecond);
  for (const absl::StatusOr<std::string>& prompt :
       {chat({first, developer, user}),
        chat({first, user, answer, developer, user})})
    style.has_developer_role &= prompt.ok() && !DropsEither(prompt);
  style.no_empty_answers = !chat({user, Say("assistant", "null"), user}).ok();
  style.joins_user_messages = !chat({user, user}).ok();
  if (chat({user, Calls({kId})}).ok()) {
    style.answers_after_calls = !chat({user, Calls({kId}), user}).ok() &&
                                chat({user, Calls({kId}), answer, user}).ok();
    style.short_call_ids = !chat({user, Calls({"call_123456789"})}).ok();
    constexpr absl::string_view kOtherId = "987654321";
    const std::string both = Calls({kId, kOtherId});
    const auto two = chat({user, both});
    style.results_in_call_order =
        two == chat({user, WithResultsSwapped(both, kId, kOtherId)});
    style.one_call_per_message = !two.ok() || (Shows(two, "CALL_123456789") &&
                                               !Shows(two, "CALL_987654321"));
    const auto with_text = chat({user, Calls({kId}, kFirst, kSecond)});
    style.no_text_beside_calls = !with_text.ok();
    style.text_joins_reasoning =
        with_text.ok() &&
        (ShowsSecondFirst(with_text) ||
         !chat({user, Calls({kId}, kText, kText, kText)}).ok());
    style.takes_parts.beside_calls &= !style.text_joins_reasoning;
  }
  return style;
}

}  // namespace anyshard::chat
