#include "coordinator/text/chat/chat_template.h"

#include <string>
#include <utility>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/temp_dir.h"

namespace anyshard::chat {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::StartsWith;
using Cases = std::initializer_list<std::pair<std::string, std::string>>;

// A request with one message from the user, and the fields `more`.
std::string Hello(const std::string& more = "") {
  return R"({"messages": [{"role": "user", "content": "Hi "}])" +
         (more.empty() ? "" : ", " + more) + "}";
}

std::string With(const std::string& messages) {
  return R"({"messages": [)" + messages + "]}";
}

constexpr char kTools[] =
    R"("tools": [{"type": "function", "function": {"name": "f"}}])";
constexpr char kCall[] =
    R"({"role": "assistant", "content": null, "tool_calls": [{"id": "1", "function": {"arguments": "{\"b\":1,\"a\":2}", "name": "f"}}]})";

class ChatTemplateTest : public testing::Test {
 protected:
  // The prompt, or the status as text.
  std::string Render(const std::string& request,
                     const std::string& override_path = "") {
    const absl::StatusOr<ChatTemplate> chat =
        ChatTemplate::Load(folder_.path(), override_path);
    if (!chat.ok()) return chat.status().ToString();
    const absl::StatusOr<Conversation> parsed = ParseConversation(request);
    const absl::StatusOr<std::string> prompt =
        parsed.ok() ? chat->Render(*parsed) : parsed.status();
    return prompt.ok() ? *prompt : prompt.status().ToString();
  }

  void Use(const std::string& source) {
    folder_.Write("chat_template.jinja", source);
  }

  TempDir folder_;
};

TEST_F(ChatTemplateTest, LaterPlacesWin) {
  EXPECT_THAT(Render(Hello()),
              AllOf(StartsWith("NOT_FOUND"), HasSubstr("--chat-template")));
  folder_.Write("processor_config.json", R"({"chat_template": "inline"})");
  EXPECT_EQ(Render(Hello()), "inline");
  folder_.Write("chat_template.json", R"({"chat_template": "processor"})");
  EXPECT_EQ(Render(Hello()), "processor");
  folder_.Write("tokenizer_config.json", R"({"chat_template": "config"})");
  EXPECT_EQ(Render(Hello()), "config");
  Use("\xEF\xBB\xBF{% if true %}\r\nfile\r\n{% endif %}\r\n");
  EXPECT_EQ(Render(Hello()), "file\n");
  folder_.Write("additional_chat_templates/tool_use.jinja", "tools");
  EXPECT_EQ(Render(Hello(kTools)), "tools");
  EXPECT_EQ(Render(Hello(kTools), folder_.Write("mine", "override")),
            "override");
}

TEST_F(ChatTemplateTest, ChoosesFromANamedList) {
  folder_.Write("tokenizer_config.json", R"({"chat_template": [
      {"name": "rag", "template": "{% never parsed"},
      {"name": "tool_use", "template": "tools"},
      {"name": "default", "template": "plain"}]})");
  EXPECT_EQ(Render(Hello()), "plain");
  EXPECT_EQ(Render(Hello(R"("tools": [])")), "plain");
  EXPECT_EQ(Render(Hello(kTools)), "tools");
}

TEST_F(ChatTemplateTest, BrokenFilesAreNamed) {
  EXPECT_THAT(Render(Hello(), folder_.path() + "/absent"),
              AllOf(StartsWith("INVALID_ARGUMENT"), HasSubstr("/absent")));
  folder_.Write("tokenizer_config.json", R"({"chat_template": 7})");
  EXPECT_THAT(
      Render(Hello()),
      HasSubstr("tokenizer_config.json: chat_template must be a string"));
  Use("\n{% import 'a' as b %}");
  EXPECT_THAT(Render(Hello()),
              HasSubstr("chat_template.jinja: line 2: the tag 'import'"));
}

TEST_F(ChatTemplateTest, ReadsSpecialTokensFromBothFiles) {
  Use("{{ bos_token }} {{ eos_token }} {{ pad_token is defined }}");
  folder_.Write(
      "tokenizer_config.json",
      R"({"added_tokens_decoder": {}, "bos_token": {"content": "<s>"}, "pad_token": null})");
  folder_.Write("special_tokens_map.json",
                R"({"bos_token": "old", "eos_token": "</s>"})");
  EXPECT_EQ(Render(Hello()), "<s> </s> False");
}

TEST_F(ChatTemplateTest, PreparesMessages) {
  Use("{# tools #}{{ messages[0] | tojson }}");
  for (
      const auto& [message, prepared] : Cases{
          {R"({"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "{{ 1 }}"}]})",
           R"({"role": "user", "content": "a\n{{ 1 }}"})"},
          {R"({"role": "developer", "name": "n", "tool_calls": [], "other": 1})",
           R"({"role": "system", "content": "", "name": "n"})"},
          {R"({"role": "assistant", "reasoning": "r"})",
           R"({"role": "assistant", "content": "", "reasoning": "r", "reasoning_content": "r", "thinking": "r"})"},
          {kCall,
           R"({"role": "assistant", "content": "", "tool_calls": [{"id": "1", "type": "function", "function": {"name": "f", "arguments": {"b": 1, "a": 2}}}]})"},
      }) {
    EXPECT_EQ(Render(With(message)), prepared);
  }
}

TEST_F(ChatTemplateTest, KeepsInstructionsThatTheTemplateReadsOnlyFirst) {
  Use("{% for m in messages %}{% if loop.first or m.role not in ['system', "
      "'developer'] %}[{{ m.content }}]{% endif %}{% endfor %}");
  EXPECT_EQ(Render(With(R"({"role": "system", "content": "a"},
                           {"role": "developer", "content": "b"},
                           {"role": "user", "content": "c"})")),
            "[a\n\nb][c]");
}

TEST_F(ChatTemplateTest, AdaptsCallsToTheTemplate) {
  Use("{# tools #}{{ 'call ' + messages[0].tool_calls[0].function.arguments "
      "}}");
  EXPECT_EQ(Render(With(kCall)), R"(call {"b":1,"a":2})");
  Use("{# tools #}[gMASK]{% for m in messages %}<{{ m.role }}>{{ m.metadata "
      "}}:{{ "
      "m.content }}{% endfor %}");
  EXPECT_EQ(Render(With(std::string(kCall) +
                        R"(, {"role": "tool", "content": "3"})")),
            R"([gMASK]<assistant>f:{"b":1,"a":2}<observation>:3)");
}

TEST_F(ChatTemplateTest, KeepsWhatItCanOfBrokenArguments) {
  Use("{# tools #}{{ messages[0].tool_calls[0].function.arguments | tojson }}");
  for (const auto& [arguments, kept] : Cases{
           {"{", "{}"},
           {R"({\"a\": [1, {\"b\": \"cu)", R"({"a": [1, {"b": "cu"}]})"},
           {R"({\"a\": 1, \"b)", R"({"a": 1})"},
           {R"({\"a\": 1, \"b\": oops})", R"({"a": 1})"},
       }) {
    EXPECT_EQ(Render(With(R"({"role": "assistant", "tool_calls": [{"function":
        {"name": "f", "arguments": ")" +
                          arguments + "\"}}]}")),
              kept);
  }
}

TEST_F(ChatTemplateTest, PassesOptions) {
  Use("{{ add_generation_prompt }} {{ reasoning_effort }} {{ enable_thinking "
      "}}");
  EXPECT_EQ(Render(Hello()), "True  ");
  EXPECT_EQ(
      Render(Hello(
          R"("add_generation_prompt": false, "reasoning_effort": "none")")),
      "False none False");
  EXPECT_EQ(
      Render(Hello(
          R"("reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": 0})")),
      "True low 0");
}

TEST_F(ChatTemplateTest, ContinuesTheFinalMessage) {
  const std::string request = Hello(R"("continue_final_message": true)");
  Use("<{{ messages[0].content }}>");
  EXPECT_EQ(Render(request), "<Hi ");
  Use("<{{ messages[0].content | trim }}>");
  EXPECT_EQ(Render(request), "<Hi");
  Use("nothing");
  EXPECT_THAT(Render(request), HasSubstr("leaves out the final message"));
}

TEST_F(ChatTemplateTest, NamesTheFieldAtFault) {
  Use("");
  const auto calling = [](const std::string& call) {
    return With(R"({"role": "assistant", "tool_calls": [)" + call + "]}");
  };
  for (
      const auto& [request, message] : Cases{
          {"{", "the request is not valid JSON"},
          {"[]", "the request must be a JSON object"},
          {"{}", "messages must be a list"},
          {With(""), "messages must be a list of at least one"},
          {With("1"), "messages[0] must be an object"},
          {With(R"({"content": ""})"), "messages[0].role must be"},
          {With(R"({"role": "user"}, {"role": "user", "content": 1})"),
           "messages[1].content must be"},
          {With(R"({"role": "user", "content": ["", {"type": "image_url"}]})"),
           "messages[0].content[1].type must be \"text\": images"},
          {With(R"({"role": "user", "content": [{"type": "text"}]})"),
           "messages[0].content[0].text must be"},
          {With(R"({"role": "tool", "tool_call_id": 1})"),
           "messages[0].tool_call_id must be"},
          {calling("{}"), "messages[0].tool_calls[0].function must be"},
          {calling(R"({"function": {"name": "f", "arguments": "a=1"}})"),
           "messages[0].tool_calls[0].function.arguments is not valid JSON"},
          {calling(R"({"function": {"name": "f", "arguments": "1"}})"),
           "messages[0].tool_calls[0].function.arguments must be"},
          {Hello(R"("tools": {})"), "tools must be a list"},
          {Hello(R"("tools": [{"type": "web_search"}])"),
           "tools[0].type must be"},
          {Hello(R"("tools": [{"function": {}}])"),
           "tools[0].function.name must be"},
          {Hello(R"("chat_template_kwargs": [])"),
           "chat_template_kwargs must be"},
          {Hello(R"("chat_template_kwargs": {"messages": []})"),
           "chat_template_kwargs.messages must be"},
          {Hello(R"("reasoning_effort": 1)"), "reasoning_effort must be"},
          {Hello(R"("add_generation_prompt": "no")"),
           "add_generation_prompt must be"},
          {Hello(
               R"("add_generation_prompt": true, "continue_final_message": true)"),
           "continue_final_message and"},
      }) {
    EXPECT_THAT(Render(request), StartsWith("INVALID_ARGUMENT: " + message));
  }
}

TEST_F(ChatTemplateTest, FailuresOfTheTemplateAreInvalidArgument) {
  Use("{{ raise_exception('Roles must alternate') }}");
  EXPECT_EQ(Render(Hello()), "INVALID_ARGUMENT: Roles must alternate");
  for (const char* source :
       {"{{ a.b }}", "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"}) {
    Use(source);
    EXPECT_THAT(Render(Hello()),
                StartsWith("INVALID_ARGUMENT: the chat template cannot render "
                           "this request: line 1"));
  }
}

}  // namespace
}  // namespace anyshard::chat
