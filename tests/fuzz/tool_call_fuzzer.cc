// The input is a line that names a tool-call parser, a line with the parameters
// of the tool "f", and then a completion.

#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/base/json.h"
#include "common/base/status.h"
#include "coordinator/text/chat/conversation.h"
#include "coordinator/text/chat/output_parser.h"
#include "coordinator/text/jinja/from_json.h"
#include "coordinator/text/unicode.h"
#include "tests/fuzz/fuzzer.h"

namespace anyshard {
namespace {

chat::OutputDelta Parse(chat::OutputParser parser, absl::string_view text,
                        size_t step, bool cut_off) {
  chat::OutputDelta message;
  const auto add = [&](const chat::OutputDelta& delta) {
    ANYSHARD_CHECK(!text::FindInvalidUtf8(delta.reasoning));
    ANYSHARD_CHECK(!text::FindInvalidUtf8(delta.content));
    for (const chat::ToolCallDelta& call : delta.tool_calls) {
      const bool is_new = call.index == std::ssize(message.tool_calls);
      ANYSHARD_CHECK(call.name.empty() != is_new && call.id.empty() != is_new);
      ANYSHARD_CHECK(!text::FindInvalidUtf8(call.arguments));
      message.Append({.tool_calls = {call}});
    }
    message.Append({.reasoning = delta.reasoning, .content = delta.content});
  };
  for (size_t at = 0; at < text.size(); at += step)
    add(parser.Push(text.substr(at, step)));
  add(parser.Finish(cut_off));
  ANYSHARD_CHECK(parser.has_tool_calls() == !message.tool_calls.empty());
  return message;
}

std::vector<std::string> Fields(const chat::OutputDelta& message) {
  std::vector<std::string> fields = {message.reasoning, message.content};
  for (const chat::ToolCallDelta& call : message.tool_calls)
    fields.insert(fields.end(), {call.id, call.name, call.arguments});
  return fields;
}

}  // namespace

bool FuzzOne(absl::string_view input) {
  const std::vector<absl::string_view> lines =
      absl::StrSplit(input, absl::MaxSplits('\n', 2));
  if (lines.size() < 3) return false;
  const absl::StatusOr<chat::ToolCallFormat> format =
      chat::ParseToolCallFormat(lines[0]);
  if (!format.ok()) return false;
  const absl::StatusOr<chat::Conversation> conversation =
      chat::ParseConversation(absl::StrCat(
          R"({"tools": [{"function": {"name": "f", "parameters": )", lines[1],
          "}}]}"));
  if (!conversation.ok()) return false;
  // A family whose two parsers have one name gets both.
  const chat::ReasoningFormat reasoning =
      chat::ParseReasoningFormat(lines[0]).value_or(
          chat::ReasoningFormat::kThinkTags);
  const std::string text = ToValidUtf8(lines[2]);
  // In half the inputs markers are tokens, and one after a space is spelled.
  chat::OutputParser parser(
      {reasoning, *format}, *conversation, "",
      [&](absl::string_view) { return text.size() % 2 == 0; });
  for (size_t at = 0; at < text.size(); ++at) {
    if (absl::StrContains("<]", text[at]) && (at == 0 || text[at - 1] != ' '))
      parser.ExpectToken(at);
  }
  for (const bool cut_off : {false, true}) {
    const chat::OutputDelta whole = Parse(parser, text, text.size(), cut_off);
    ANYSHARD_CHECK(Fields(whole) ==
                   Fields(Parse(parser, text, 1 + text.size() % 5, cut_off)));
    // Whatever is returned can be read when it comes back.
    for (const chat::ToolCallDelta& call : whole.tool_calls) {
      jinja::Arena arena;
      ANYSHARD_CHECK(absl::StartsWith(call.arguments, "{"));
      ANYSHARD_CHECK(jinja::SalvageJsonObject(call.arguments, arena).is_dict());
    }
  }
  return !Parse(parser, text, text.size(), false).tool_calls.empty();
}

}  // namespace anyshard

ANYSHARD_FUZZER_ENTRY
