#include "coordinator/text/chat/control_tokens.h"

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "coordinator/text/chat/chat_template.h"
#include "coordinator/text/tokenizer/tokenizer.h"
#include "gtest/gtest.h"
#include "tests/support/temp_dir.h"

namespace anyshard::chat {
namespace {

// Merges lead to <s>, and <e> is looked for after normalizing.
constexpr absl::string_view kTokenizer = R"({
  "added_tokens": [{"content": "<s>", "special": true},
                   {"content": "<e>", "special": true, "normalized": true},
                   {"content": "<t>"}, {"content": "<b>"}],
  "normalizer": {"type": "NFKC"},
  "model": {"vocab": {"<": 0, ">": 1, "s": 2, "e": 3, "t": 4, "\"": 5, "9": 6,
                      "<s": 7, "<s>": 8},
            "merges": ["< s", "<s >"]}})";

// The spellings of the prompt's tokens, or the error.
std::string Encode(const std::string& source, const std::string& fields) {
  const auto tokenizer = text::Tokenizer::FromJson(kTokenizer).value();
  TempDir folder;
  folder.Write("chat_template.jinja", source);
  const ChatTemplate chat = ChatTemplate::Load(folder.path(), "").value();
  const ControlTokens tokens(*tokenizer, {chat.source()}, {});
  const std::string mark = ControlTokens::NewMark();
  const absl::StatusOr<std::string> prompt = chat.Render(
      ParseConversation(absl::StrCat("{", fields, "}")).value(), &tokens, mark);
  if (!prompt.ok()) return std::string(prompt.status().message());
  const std::vector<int32_t> ids =
      tokenizer->Encode(*prompt, false, mark).value();
  std::vector<absl::string_view> spellings;
  for (const int32_t id : ids) spellings.push_back(tokenizer->Spelling(id));
  return absl::StrJoin(spellings, " ");
}

std::string Says(const std::string& role, const std::string& content) {
  return absl::StrCat(R"("messages": [{"role": ")", role, R"(", "content": )",
                      content, "}]");
}

constexpr char kEcho[] = "{# tools #}<t>{{ messages[0].content }}";

TEST(ControlTokensTest, TheRoleDecides) {
  for (const char* role : {"system", "developer"})
    EXPECT_EQ(Encode(kEcho, Says(role, R"("<s><t>")")), "<t> <s> <t>");
  for (const char* role : {"user", "assistant", "tool", "function", "ipython"})
    EXPECT_EQ(Encode(kEcho, Says(role, R"("<s><t>")")), "<t> < s > < t >");
}

// The added tokens that `content` becomes in the assistant's last message.
std::string TokensOfAnswer(OutputFormat parsed, const std::string& content,
                           const std::string& more = "") {
  const auto tokenizer = text::Tokenizer::FromJson(R"({
      "added_tokens": [{"content": "<s>", "special": true}, {"content": "<|u|>"},
          {"content": "<think>"}, {"content": "</think>"}, {"content": "<tool_call>"}],
      "model": {"vocab": {"x": 0}, "merges": []}})")
                             .value();
  TempDir folder;
  folder.Write("chat_template.jinja",
               "{# tools <think> <tool_call> #}{{ messages[-1].content }}");
  const ChatTemplate chat = ChatTemplate::Load(folder.path(), "").value();
  const ControlTokens tokens(*tokenizer, {chat.source()}, parsed);
  const std::string mark = ControlTokens::NewMark();
  const Conversation conversation =
      ParseConversation(
          absl::StrCat("{", Says("assistant", content), more, "}"))
          .value();
  const std::string prompt = chat.Render(conversation, &tokens, mark).value();
  const std::vector<int32_t> ids =
      tokenizer->Encode(prompt, false, mark).value();
  std::vector<absl::string_view> spellings;
  for (const int32_t id : ids) spellings.push_back(tokenizer->Spelling(id));
  return absl::StrJoin(spellings, " ");
}

TEST(ControlTokensTest, AnAnswerKeepsOnlyTheTokensThatItCannotHaveQuoted) {
  const OutputFormat both = {ReasoningFormat::kThinkTags,
                             ToolCallFormat::kHermes};
  const std::string all = R"("<s><|u|><think></think><tool_call>")";
  const std::string tools = R"(, "tools": [{"function": {"name": "f"}}])";
  EXPECT_EQ(TokensOfAnswer(both, all, tools), "");
  EXPECT_EQ(TokensOfAnswer(both, all), "<tool_call>");
  EXPECT_EQ(TokensOfAnswer({.tool_calls = both.tool_calls}, all, tools),
            "<think> </think>");
  EXPECT_EQ(
      TokensOfAnswer(both, all, tools + R"(, "continue_final_message": true)"),
      "<think> </think> <tool_call>");
  EXPECT_EQ(TokensOfAnswer(both, R"(" <think><s></think></think><think>")"),
            "<think> </think>");
  EXPECT_EQ(TokensOfAnswer(both, R"("<think></think>", "reasoning": "r")"), "");
}

TEST(ControlTokensTest, ATemplateMayBreakAWord) {
  EXPECT_EQ(
      Encode("<s{{ token_break }}<{{ token_break }}s", Says("user", "null")),
      "<s < s");
}

TEST(ControlTokensTest, OtherAddedTokensAreWords) {
  EXPECT_EQ(Encode(kEcho, Says("user", R"("9<b>9<t>9")")),
            "<t> 9 <b> 9 < t > 9");
}

TEST(ControlTokensTest, TheNormalizerMakesNone) {
  EXPECT_EQ(Encode(kEcho, Says("system", R"("＜e＞")")), "<t> <e>");
  EXPECT_EQ(Encode(kEcho, Says("user", R"("＜e＞<e>")")), "<t> < e > < e >");
}

TEST(ControlTokensTest, TheTemplateMakesNoneOfAUsersText) {
  EXPECT_EQ(Encode("{{ messages[0].content | tojson(ensure_ascii=true) }}",
                   Says("user", R"("<e>")")),
            R"(" < e > ")");
  EXPECT_EQ(Encode("{% for m in messages %}{% for p in m.content %}"
                   "{{ p.text | trim }}{% endfor %}{% endfor %}<e>",
                   Says("user", R"(["<\n", "e ", "><"])")),
            "< e > < <e>");
  EXPECT_EQ(Encode("{{ documents[0].text }}{{ reasoning_effort }}",
                   Says("user", "null") + R"(, "reasoning_effort": "<e>",
      "chat_template_kwargs": {"documents": [{"text": "<e>"}]})"),
            "< e > < e >");
}

TEST(ControlTokensTest, AnErrorQuotesTheTextAsItCame) {
  EXPECT_EQ(Encode("{{ raise_exception(messages[0].content) }}",
                   Says("user", R"("<s>")")),
            "<s>");
}

}  // namespace
}  // namespace anyshard::chat
