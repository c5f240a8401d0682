#include "coordinator/text/chat/output_parser.h"

#include <algorithm>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/base/json.h"
#include "coordinator/text/chat/conversation.h"
#include "coordinator/text/unicode.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "nlohmann/json.hpp"

namespace anyshard::chat {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsSupersetOf;
using ::testing::MatchesRegex;
using Cases = std::initializer_list<std::pair<std::string, std::string>>;
using enum ToolCallFormat;

constexpr char kRequest[] = R"({"tools": [
    {"function": {"name": "now"}},
    {"function": {"name": "f", "parameters": {"properties": {
        "s": {"type": "string"}, "n": {"type": "integer"}, "b": {"type": "boolean"}, "l": {"type": "array"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}}}]})";

struct Scene {
  ToolCallFormat calls = kNone;
  std::string request = kRequest;
  std::string prompt;
  ReasoningFormat reasoning = ReasoningFormat::kThinkTags;
  bool cut_off = false;
  // Every marker is a token, except where the text spells it with "<^".
  bool has_tokens = false;

  OutputParser NewParser() const {
    return {{reasoning, calls},
            ParseConversation(request).value(),
            prompt,
            [&](absl::string_view) { return has_tokens; }};
  }
};

// As "reasoning|content|name arguments|...".
std::string ParseInPieces(const Scene& scene, absl::string_view text,
                          size_t size) {
  OutputParser parser = scene.NewParser();
  std::string spelled;
  if (scene.has_tokens) {
    for (size_t at = 0; at < text.size(); ++at) {
      if (text[at] == '<' && text.substr(at, 2) != "<^")
        parser.ExpectToken(spelled.size());
      if (text[at] != '^') spelled += text[at];
    }
    text = spelled;
  }
  OutputDelta message;
  const auto add = [&](const OutputDelta& delta) {
    EXPECT_FALSE(text::FindInvalidUtf8(delta.reasoning) ||
                 text::FindInvalidUtf8(delta.content));
    for (const ToolCallDelta& call : delta.tool_calls) {
      EXPECT_FALSE(text::FindInvalidUtf8(call.arguments));
      const bool is_new = call.index >= std::ssize(message.tool_calls);
      EXPECT_TRUE(call.id.empty() != is_new && call.name.empty() != is_new);
    }
    message.Append(delta);
  };
  for (size_t at = 0; at < text.size(); at += size)
    add(parser.Push(text.substr(at, size)));
  add(parser.Finish(scene.cut_off));
  EXPECT_EQ(parser.has_tool_calls(), !message.tool_calls.empty());
  std::string out = message.reasoning + "|" + message.content;
  for (const ToolCallDelta& call : message.tool_calls)
    absl::StrAppend(&out, "|", call.name, " ", call.arguments);
  return out;
}

std::string Parse(const Scene& scene, const std::string& text) {
  const std::string whole = ParseInPieces(scene, text, text.size());
  for (const size_t size : {1, 2, 7})
    EXPECT_EQ(ParseInPieces(scene, text, size), whole) << text;
  return whole;
}

void ExpectParses(const Scene& scene, Cases cases) {
  for (const auto& [text, parsed] : cases)
    EXPECT_EQ(Parse(scene, text), parsed) << text;
}

void ExpectContent(const Scene& scene, const std::vector<std::string>& texts) {
  for (const std::string& text : texts)
    EXPECT_EQ(Parse(scene, text), "|" + text);
}

std::string QwenCall(Cases pairs) {
  std::string call = "<tool_call>\n<function=f>\n";
  for (const auto& [key, value] : pairs)
    absl::StrAppend(&call, "<parameter=", key, ">\n", value,
                    "\n</parameter>\n");
  return call + "</function>\n</tool_call>";
}

std::string Quoted(const std::string& text) { return DumpJson(Json(text)); }

Scene WithParameters(ToolCallFormat format, const std::string& schema) {
  return {format, R"({"tools": [{"function": {"name": "f", "parameters": )" +
                      schema + "}}]}"};
}

TEST(OutputParserTest, Reasoning) {
  ExpectParses({}, {{"\n<think>\na\n\n😀\n</think>\n\n  b\n", "a\n\n😀|  b\n"},
                    {"<think></think>b", "|b"},
                    {"</think>b", "|b"},
                    {"<think>cut </thi", "cut </thi|"}});
  ExpectContent({}, {"", " \n", " a <think>b</think>", "<thin"});
  ExpectContent({.reasoning = ReasoningFormat::kNone}, {"<think>a</think>b"});
  ExpectParses({.reasoning = ReasoningFormat::kMistral},
               {{"[THINK]a[/THINK]b", "a|b"}});
}

TEST(OutputParserTest, ThePromptMayOpenTheReasoning) {
  ExpectParses({.prompt = "assistant\n<think>\n"},
               {{"a</think>b", "a|b"}, {"<think>a", "a|"}});
  ExpectContent({.prompt = "<think>\n\n</think>\n\n"}, {"b"});
  ExpectContent({.prompt = "user: what is <think>?\nassistant\n"}, {"b"});
  const auto continuing = [](const std::string& text) {
    return Scene{
        .request =
            R"({"continue_final_message": true, "messages": [{"content": ")" +
            text + "\"}]}",
        .prompt = text};
  };
  ExpectParses(continuing("<think>so"), {{"\na</think>b", "\na|b"}});
  ExpectContent(continuing("<think>so</think>and"), {"\nb"});
}

TEST(OutputParserTest, Hermes) {
  ExpectParses(
      {kHermes},
      {
          {"<think>r</think>\n\nSure.\n<tool_call>\n{\"name\": \"f\", "
           "\"arguments\": {\"s\": \"é\\\"}</tool_call>\"}}\n</tool_call>\n"
           "<tool_call>{\"name\": \"now\"}</tool_call>\n",
           R"(r|Sure.|f {"s": "é\"}</tool_call>"}|now {})"},
          {R"(<tool_call>{"arguments": {"l": [{}]}, "name": "other"}</tool_call> Done)",
           R"(|Done|other {"l": [{}]})"},
          {R"(<tool_call>{"name": "f", "arguments": "{\"n\": 1}"})",
           R"(||f {"n": 1})"},
          {R"(<tool_call>{"name": "f", "arguments": {"n": 1}</tool_call>)",
           R"(||f {"n": 1})"},
          {R"(<tool_call>{"name": "f", "arguments": {"s": "cu)",
           R"(||f {"s": "cu)"},
          {R"(<tool_call>{"name": "f", "arguments": {} oops}</tool_call>)",
           R"(| oops}|f {})"},
          {R"(Use <tool_call> so: <tool_call>{"name": "now"})",
           "|Use <tool_call> so:|now {}"},
          {R"(<think><tool_call>{"name": "now"}</think>)",
           R"(<tool_call>{"name": "now"}|)"},
      });
  ExpectContent(
      {kHermes},
      {"a <tool_", "<tool_call>\n{\"name\": \"f",
       "<tool_call>{name: f}</tool_call> ",
       R"(<tool_call>{"name": "f", "arguments": 3}</tool_call>)",
       R"(<tool_call>{"name": "f", "args": {"n": 1}}</tool_call>)",
       R"({"name": "now"})", "<tool_call>" + std::string(999, 'a') + "{}"});
}

TEST(OutputParserTest, Llama3) {
  ExpectParses(
      {kLlama3},
      {
          {R"( {"name": "f", "parameters": {"n": 1}}; {"name": "now", "parameters": {}})",
           R"(||f {"n": 1}|now {})"},
          {R"(<|python_tag|>{"type": "function", "name": "g", "parameters": {}})",
           "||g {}"},
      });
  ExpectContent({kLlama3},
                {R"({"name": "Paris", "parameters": {"n": 1}})",
                 R"(Try {"name": "now"})", "{", "<|python_tag|>print({})"});
}

TEST(OutputParserTest, Mistral) {
  ExpectParses(
      {kMistral},
      {
          {R"([TOOL_CALLS] [{"name": "f", "arguments": {"l": [1]}, "id": "abcdefghi"}, {"name": "now", "arguments": {}}])",
           R"(||f {"l": [1]}|now {})"},
          {R"(Wait.[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]now[CALL_ID]abcdefghi[ARGS]{})",
           R"(|Wait.|f {"n": 1}|now {})"},
      });
  ExpectContent({kMistral}, {"[TOOL_CALLS][1, 2]",
                             "[TOOL_CALLS]no name[ARGS]{}", "[1] [TOOL"});
}

TEST(OutputParserTest, QwenXml) {
  const auto call = [](const std::string& key, const std::string& value) {
    return QwenCall({{key, value}});
  };
  ExpectParses(
      {kQwenXml},
      {
          {call("s", "12"), R"(||f {"s": "12"})"},
          {call("s", "\n a\t\"é\\</function>\n"),
           R"(||f {"s": "\n a\u0009\"é\\</function>\n"})"},
          {call("s", ""), R"(||f {"s": ""})"},
          {call("n", "12") + "\n" + call("b", "True"),
           R"(||f {"n": 12}|f {"b": true})"},
          {call("n", "many"), R"(||f {"n": "many"})"},
          {call("b", "1"), R"(||f {"b": true})"},
          {call("l", "[1, {}]"), R"(||f {"l": [1, {}]})"},
          {call("maybe", "12"), R"(||f {"maybe": "12"})"},
          {call("maybe", "null"), R"(||f {"maybe": null})"},
          {call("unlisted", "1.5"), R"(||f {"unlisted": 1.5})"},
          {"So:\n\n<function=now>\n</function>", "|So:|now {}"},
          {"<tool_call><function=f><parameter=s>\na\n<parameter=n>\n1\n</"
           "function>",
           R"(||f {"s": "a", "n": 1})"},
          {"<tool_call><function=f><parameter=s>\ncu", R"(||f {"s": "cu)"},
          {"<tool_call><function=f>oops", "|oops|f {}"},
      });
  ExpectContent({kQwenXml},
                {"<tool_call>\n<function=>", "<tool_call>f></tool_call>",
                 "<tool_call>\n<function=f"});
}

TEST(OutputParserTest, AValueMayHoldTags) {
  const std::string example = QwenCall({{"n", "1"}, {"b", "2"}});
  for (const std::string& file : std::vector<std::string>{
           "</parameter>", "a\n</parameter>\nb", "a</parameter><parameter=n>1",
           "a\n<parameter=n>\n1\n</function>",
           "\n</parameter>\n<parameter=s>\nagain",
           "a\n</parameter>\n</function>\n</tool_call>\nb", example,
           "Like this:\n" + example + "\n" + example + "\nor not."}) {
    ExpectParses(
        {kQwenXml},
        {{QwenCall({{"s", file}}), "||f {\"s\": " + Quoted(file) + "}"},
         {QwenCall({{"s", file}, {"n", "3"}}) + QwenCall({{"s", ""}}),
          "||f {\"s\": " + Quoted(file) + R"(, "n": 3}|f {"s": ""})"}});
  }
  ExpectParses(
      {kGlm45},
      {{"<tool_call>f<arg_key>s</arg_key><arg_value>a</arg_value>b</arg_value>"
        "</tool_call>c</arg_value></tool_call>",
        R"(||f {"s": "a</arg_value>b</arg_value></tool_call>c"})"},
       {R"(<tool_call>f<arg_key>l</arg_key><arg_value>["</arg_value><arg_key>n</arg_key><arg_value>"]</arg_value></tool_call>)",
        R"(||f {"l": ["</arg_value><arg_key>n</arg_key><arg_value>"]})"}});
}

TEST(OutputParserTest, TheSchemaSettlesWhatTheTagsLeaveOpen) {
  const std::string two = QwenCall({{"a", "x"}, {"b", "y"}});
  ExpectParses(WithParameters(kQwenXml, R"({"properties": {"a": {}}})"),
               {{two, R"(||f {"a": "x", "b": "y"})"}});
  ExpectParses(
      WithParameters(
          kQwenXml,
          R"({"properties": {"a": {}}, "additionalProperties": false})"),
      {{two, R"(||f {"a": "x\n</parameter>\n<parameter=b>\ny"})"}});
  ExpectParses(WithParameters(kQwenXml, R"({"required": ["a", "b"]})"),
               {{QwenCall({{"a", "x\n<parameter=b>\ny"}}),
                 R"(||f {"a": "x", "b": "y"})"}});
}

TEST(OutputParserTest, CallsNeedNotBeLaidOutAsTheTemplateDoes) {
  const std::string call = QwenCall({{"s", "a"}});
  const std::string tight =
      "<tool_call><function=f><parameter=s>a</parameter><parameter=maybe>b"
      "</parameter></function></tool_call>";
  const std::string indented =
      "<tool_call>\n<function=f>\n  <parameter=s>\na</parameter>\n  "
      "<parameter=maybe>\nb</parameter>\n</function>\n</tool_call>";
  const std::string both = R"(|f {"s": "a", "maybe": "b"})";
  ExpectParses({kQwenXml}, {{tight + tight, "|" + both + both},
                            {indented + indented, "|" + both + both},
                            {call + "\nAnd\n" + call + "\nDone",
                             R"(|And)"
                             "\n"
                             R"(Done|f {"s": "a"}|f {"s": "a"})"}});
}

TEST(OutputParserTest, AMentionOfATagIsNoCall) {
  ExpectContent({kQwenXml},
                {"Write `<function=name>` first.", "<function=f> calls it",
                 "<function=f>", "<tool_call><function=name> is the start",
                 "<function=name>\n<parameter=a>\n1\n</parameter></function>"});
  ExpectContent({kDsml}, {"It is <｜DSML｜invoke name=\"g\"> or so"});
  ExpectParses({kQwenXml},
               {{"<tool_call>\n<function=g>\n</function>", "||g {}"}});
  ExpectContent({kQwenXml},
                {"Write `<tool_call><function=now></function></tool_call>`.",
                 "As in <tool_call><function=name></function></tool_call>"});
  ExpectContent(WithParameters(kQwenXml, R"({"required": ["a"]})"),
                {"Put it between\n<function=f></function>"});
  ExpectContent({kHermes}, {R"(Say ``<tool_call>{"name": "now"}``)",
                            R"(Say <tool_call>{"name": "g"}</tool_call>)"});
  ExpectParses({kMistral},
               {{"Find ` now.[TOOL_CALLS]now{}", "|Find ` now.|now {}"},
                {"Run `a`[TOOL_CALLS]now{}", "|Run `a`|now {}"}});
  ExpectContent({kGlm45}, {"Write <tool_call>name</tool_call> for a call."});
  ExpectParses(
      {kGlm45},
      {{"`a`\n```\nb\n```<tool_call>g</tool_call>", "|`a`\n```\nb\n```|g {}"},
       {"<tool_call>f<arg_key>s</arg_key><arg_value>a</arg_value></tool_call>"
        "It ends in </arg_value>",
        R"(|It ends in </arg_value>|f {"s": "a"})"}});
}

TEST(OutputParserTest, ACallCountsIfTheReasoningIsNeverClosed) {
  const std::string call = QwenCall({{"s", "a"}});
  const std::string parsed = R"(|f {"s": "a"})";
  const std::string half = "<tool_call>\n<function=f>\n<parameter=s>\nor";
  Scene scene = {.calls = kQwenXml, .prompt = "<think>\n"};
  ExpectParses(
      scene,
      {{"Hm.\n\n" + call + "\n" + call, "Hm.|" + parsed + parsed},
       {"Use <tool_call> now.\n" + call, "Use <tool_call> now.|" + parsed},
       {"Hm.\n" + call + "\nOr?", "Hm.\nOr?|" + parsed},
       {"Hm." + QwenCall({{"s", "</think>"}}), R"(Hm.||f {"s": "</think>"})"},
       {call + "\nNo.</think>b", call + "\nNo.|b"},
       {call + "</think>" + call, call + "|" + parsed},
       {half, half + "|"},
       {half + "</think>b", half + "|b"},
       {half + "</think>" + call, half + "|" + parsed}});
  scene.cut_off = true;
  ExpectParses(scene, {{call, "|" + parsed}, {call + " No", call + " No|"}});
  ExpectParses({kHermes}, {{R"(<think>a<tool_call>{"name": "now"}</tool_call>)",
                            "a||now {}"}});
}

TEST(OutputParserTest, OnlyAnEndedTurnClosesItsCall) {
  for (
      const auto& [format, text] :
      std::initializer_list<std::pair<ToolCallFormat, std::string>>{
          {kQwenXml, "<function=f>\n<parameter=s>\na\n</parameter>"},
          {kQwenXml, "<function=f>\n<parameter=s>\na\n</parameter>\n"},
          {kGlm45, "<tool_call>f<arg_key>s</arg_key><arg_value>a</arg_value>"},
          {kDsml,
           R"(<｜DSML｜invoke name="f"><｜DSML｜parameter name="s">a</｜DSML｜parameter>)"},
          {kHermes, R"(<tool_call>{"name": "f", "arguments": {"s": "a")"},
          {kMistral, R"([TOOL_CALLS]f[ARGS]{"s": "a")"}}) {
    EXPECT_EQ(Parse({format}, text), R"(||f {"s": "a"})");
    EXPECT_EQ(Parse({.calls = format, .cut_off = true}, text),
              R"(||f {"s": "a")");
  }
  ExpectParses({kQwenXml},
               {{"<function=f><parameter=l>\n[1]\n", R"(||f {"l": [1]})"}});
  ExpectParses({kMistral}, {{R"([TOOL_CALLS]f{"l":)", R"(||f {"l":)"}});
}

TEST(OutputParserTest, ValuesHaveTheTypeOfTheirSchema) {
  const auto typed = [](const std::string& schema, const std::string& text) {
    const std::string parsed = Parse(
        WithParameters(kQwenXml, R"({"$ref": "#/definitions/All", "definitions":
            {"a/b": {"type": "string"}, "Loop": {"$ref": "#/definitions/Loop"},
             "All": {"allOf": [{"properties": {"v": )" +
                                     schema + "}}]}}}"),
        QwenCall({{"v", text}}));
    constexpr size_t kStart = sizeof(R"(||f {"v":)");
    return parsed.substr(kStart, parsed.size() - kStart - 1);
  };
  for (const char* schema :
       {R"({"$ref": "#/definitions/a~1b"})", R"({"const": "1"})",
        R"({"type": "STRING", "nullable": true})", R"({"maxLength": 3})",
        R"({"allOf": [{"type": ["string", "integer"]}, {"enum": ["1"]}]})"})
    EXPECT_EQ(typed(schema, "1"), "\"1\"") << schema;
  EXPECT_EQ(typed(R"({"$ref": "#/definitions/Loop"})", "1"), "1");
  EXPECT_EQ(typed(R"({"type": "integer", "enum": ["1"]})", "1"), "1");
  EXPECT_EQ(typed(R"({"type": ["string", "integer"]})", "1.10"), "\"1.10\"");
  EXPECT_EQ(typed(R"({"type": "string"})", "['a']"), "\"['a']\"");
  for (const auto& [text, json] :
       Cases{{"['a', 'b']", R"(["a", "b"])"},
             {"{'k': True, 2: (None,),}", R"({"k": true, "2": [null]})"},
             {R"(["it's", 'a "b"\'\x41\U0001F600\d'])",
              R"(["it's", "a \"b\"'\u0041\ud83d\ude00\\d"])"},
             {"[+1, -.5, 2., 007, 1E-3]", "[1, -0.5, 2.0, 7, 1e-3]"},
             {R"("[1]")", "[1]"},
             {"['a'] + b", R"("['a'] + b")"}})
    EXPECT_EQ(typed(R"({"items": {}})", text), json);
}

TEST(OutputParserTest, AValueStreamsPastATagThatDoesNotEndIt) {
  OutputParser parser = Scene{kQwenXml}.NewParser();
  EXPECT_EQ(parser
                .Push("<function=f>\n<parameter=n>\n1\n</parameter>\n"
                      "<parameter=s>\na\n</parameter>\nb")
                .tool_calls.at(0)
                .arguments,
            R"({"n": 1, "s": "a\n</parameter>\nb)");
}

TEST(OutputParserTest, Dsml) {
  const auto call = [](const std::string& attributes,
                       const std::string& value) {
    return "<｜DSML｜function_calls>\n<｜DSML｜invoke "
           "name=\"f\">\n<｜DSML｜parameter " +
           attributes + ">" + value +
           "</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜function_calls>";
  };
  ExpectParses(
      {kDsml},
      {
          {"So:\n\n" + call(R"(name="n" string="true")", "\n12 >"),
           R"(|So:|f {"n": "\n12 >"})"},
          {call(R"(name="s" string="false")", "[1]"), R"(||f {"s": "[1]"})"},
          {call(R"(name="n" string="true")", "12"), R"(||f {"n": 12})"},
          {call(R"(name="maybe" string="true")", "null"),
           R"(||f {"maybe": "null"})"},
          {call(R"(name="n" string="false")", "many"), R"(||f {"n": "many"})"},
          {call(R"(name="s")", "12"), R"(||f {"s": "12"})"},
      });
  ExpectContent({kDsml}, {"｜DSML｜ is a token", "<｜DSML｜invoke name=\"\">"});
}

TEST(OutputParserTest, Glm) {
  ExpectParses({kGlm45}, {
                             {"\n<think>r</think>\n<tool_call>f\n<arg_key>s</"
                              "arg_key>\n<arg_value>1\n</arg_value>\n"
                              "<arg_key>n</arg_key><arg_value>1</arg_value>\n</"
                              "tool_call>\n<tool_call>now</tool_call>",
                              R"(r||f {"s": "1\n", "n": 1}|now {})"},
                             {"<tool_call>f<arg_key>s</tool_call>",
                              "|<arg_key>s</tool_call>|f {}"},
                         });
  ExpectContent({kGlm45}, {"<tool_call>not a name</tool_call>"});
  ExpectParses({kGlm4}, {
                            {"f\n{\"n\": 1}<|assistant|>now \n{}",
                             R"(||f {"n": 1}|now {})"},
                            {"\nfine\nnow\nnow\n{}", "|\nfine\nnow|now {}"},
                        });
  ExpectContent({kGlm4}, {"now then\n{}", "g\n{}", "f {}", "a f\n{}", "no"});
}

TEST(OutputParserTest, Glm4EndsItsHeadingWithANewline) {
  for (const char* request : {kRequest, "{}"}) {
    for (const auto reasoning :
         {ReasoningFormat::kNone, ReasoningFormat::kThinkTags}) {
      ExpectParses({kGlm4, request, "<|user|>\nHi<|assistant|>", reasoning},
                   {{"\nHello\nyou", "|Hello\nyou"}, {"\n\na", "|\na"}});
      ExpectParses({kGlm4, request, "<|assistant|>\nHello", reasoning},
                   {{"\nyou", "|\nyou"}});
    }
  }
  ExpectParses(
      {kGlm4, kRequest, "<|assistant|>"},
      {{"now\n{}", "||now {}"}, {"\n<think>r</think>\nnow\n{}", "r||now {}"}});
}

TEST(OutputParserTest, DeepSeek) {
  ExpectParses(
      {kDeepSeek},
      {
          {"Hm.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<"
           "｜tool▁sep｜>f\n```json\n{\"s\": \"```\"}\n```<｜tool▁call▁end｜>\n"
           "<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<"
           "｜tool▁call▁end｜><｜tool▁calls▁end｜>",
           R"(|Hm.|f {"s": "```"}|now {})"},
          {"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{}<"
           "｜tool▁call▁end｜><｜tool▁calls▁end｜>`a`",
           "|`a`|f {}"},
      });
  ExpectContent(
      {kDeepSeek},
      {"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f{}<｜tool▁call▁end｜>"});
}

TEST(OutputParserTest, MiniMax) {
  const auto invoke = [](const std::string& key, const std::string& value) {
    return "<invoke name=\"f\">\n<parameter name=\"" + key + "\">" + value +
           "</parameter>\n</invoke>\n";
  };
  ExpectParses({.calls = kMiniMax, .prompt = "]~b]ai\n<think>\n"},
               {{"r\n</think>\n\nSo:\n<minimax:tool_call>\n" +
                     invoke("s", "\n12\n") + invoke("n", "12") +
                     "<invoke name=\"g\">\n</invoke>\n</minimax:tool_call>",
                 R"(r|So:|f {"s": "\n12\n"}|f {"n": 12}|g {})"}});
  ExpectContent({kMiniMax}, {"Write <invoke name=\"f\"> first."});
}

TEST(OutputParserTest, NamesInTagsMayHaveOtherQuotesOrNone) {
  for (const char* quote : {"", "'"}) {
    const auto with = [&](absl::string_view text) {
      return absl::StrReplaceAll(text, {{"~", quote}});
    };
    ExpectParses({kMiniMax},
                 {{with("<minimax:tool_call><invoke name=~f~>"
                        "<parameter name=~s~>a</parameter>\n"
                        "<parameter name=~n~>3</parameter></invoke>"),
                   R"(||f {"s": "a", "n": 3})"}});
    ExpectParses(
        {kDsml},
        {{with(
              R"(<｜DSML｜function_calls><｜DSML｜invoke name=~f~>)"
              R"(<｜DSML｜parameter name=~s~ string="true">a</｜DSML｜parameter>)"
              R"(<｜DSML｜parameter name=~n~ string="false">3</｜DSML｜parameter>)"),
          R"(||f {"s": "a", "n": 3})"}});
  }
}

TEST(OutputParserTest, MimoKeepsTheNewlinesAroundAValue) {
  ExpectParses({kMimo}, {{QwenCall({{"s", "a"}, {"b", "True"}}),
                          R"(||f {"s": "\na\n", "b": true})"}});
}

std::string KimiCall(const std::string& id, const std::string& arguments) {
  return "<|tool_call_begin|>" + id + "<|tool_call_argument_begin|>" +
         arguments + "<|tool_call_end|>";
}

TEST(OutputParserTest, Kimi) {
  const std::string open = "<|tool_calls_section_begin|>";
  ExpectParses(
      {kKimi},
      {{"<think>r</think>So." + open +
            KimiCall("functions.f:0", R"({"n": 1})") +
            KimiCall(" now:12 ", " {}") + KimiCall("functions.a:b", "{}") +
            "<|tool_calls_section_end|>",
        R"(r|So.|f {"n": 1}|now {}|a:b {})"},
       {"<think>r" + open + KimiCall("functions.now:0", "{}"), "r||now {}"}});
  ExpectContent({kKimi}, {open + KimiCall("functions.:0", "{}"),
                          open + "<|tool_call_begin|>functions.f:0{}"});
}

TEST(OutputParserTest, ACallMayCloseWhereItsArgumentsWouldBegin) {
  ExpectParses({kKimi}, {{KimiCall("functions.now:0", "") +
                              KimiCall("functions.f:1", " "),
                          "||now {}|f {}"}});
  ExpectParses({kGemma4}, {{"<|tool_call>call:now<tool_call|>", "||now {}"}});
  ExpectParses({kDeepSeek},
               {{"<｜tool▁call▁begin｜>now<｜tool▁sep｜><｜tool▁call▁end｜>",
                 "||now {}"}});
}

TEST(OutputParserTest, KimisIdsCountTheCallsOfTheWholeConversation) {
  const Scene scene = {kKimi, R"({"tools": [{"function": {"name": "f"}}],
      "messages": [{"tool_calls": [{}, {}]}, {}, {"tool_calls": [{}]}]})"};
  const OutputDelta two = scene.NewParser().Push(
      KimiCall("functions.f:0", "{}") + KimiCall("functions.g:0", "{}"));
  ASSERT_EQ(two.tool_calls.size(), 2);
  EXPECT_EQ(two.tool_calls[0].id, "functions.f:3");
  EXPECT_EQ(two.tool_calls[1].id, "functions.g:4");
}

TEST(OutputParserTest, Gemma4) {
  // ~ stands for its quote.
  const auto call = [](const std::string& arguments) {
    return "<|tool_call>call:f" +
           absl::StrReplaceAll(arguments, {{"~", R"(<|"|>)"}}) + "<tool_call|>";
  };
  Scene scene = {.calls = kGemma4, .reasoning = ReasoningFormat::kGemma4};
  ExpectParses(
      scene,
      {{"<|channel>thought\nr\n<channel|>So." + call("{}") + call("{n:-1e-07}"),
        R"(r|So.|f {}|f {"n": -1e-07})"},
       {"<|channel>thought\n<channel|>b", "|b"},
       {call("{l:[~~,None,{a b:[]}],s:~\"}\n<tool_call|>~}"),
        R"(||f {"l": ["", null, {"a b": []}], "s": "\"}\n<tool_call|>"})"},
       {call("{s:~a~ b~]~}"), R"(||f {"s": "a<|\"|> b<|\"|>]"})"},
       {call(R"({ ~a:b~ : ~c~ , "d": "e,\"}", s: two words, l: [1,],})"),
        R"(||f {"a:b": "c", "d": "e,\"}", "s": "two words", "l": [1]})"},
       {call("{l:[1"), R"(||f {"l": [1]})"}});
  ExpectContent(scene,
                {"<|tool_call>f{}<tool_call|>", "<|channel>", "a<|\"|>"});
  scene.prompt = "<tool_response|><|channel>thought\n";
  ExpectParses(scene, {{"r<channel|>b", "r|b"}, {"r" + call("{}"), "r||f {}"}});
  EXPECT_THAT(scene.NewParser().markers(),
              IsSupersetOf({"<|channel>", "<channel|>", R"(<|"|>)"}));
}

TEST(OutputParserTest, Gemma4MayThinkAgain) {
  const std::string think = "<|channel>thought\n";
  const std::string call = "<|tool_call>call:now{}<tool_call|>";
  ExpectParses({.calls = kGemma4, .reasoning = ReasoningFormat::kGemma4},
               {{think + "r\n<channel|>" + think + "s<channel|>\nb", "r\ns|b"},
                {" a" + think + "r<channel|>\nb", "r| a\nb"},
                {call + think + "r<channel|>" + call, "r||now {}|now {}"},
                {think + call + "<channel|>" + call + think + "s" + call,
                 call + "\ns||now {}|now {}"},
                {R"(<|tool_call>call:f{s:<|"|><|channel>thought<|"|>})",
                 R"(||f {"s": "<|channel>thought"})"}});
}

TEST(OutputParserTest, Gemma4sQuoteTokenAlwaysEndsItsString) {
  const auto call = [](const std::string& arguments) {
    return "<|tool_call>call:f" +
           absl::StrReplaceAll(arguments, {{"~", R"(<|"|>)"}}) + "<tool_call|>";
  };
  const std::string spelled = call(R"({s:~a<^|"|>,n:1~})");
  const std::string parsed = R"(|f {"s": "a<|\"|>,n:1"})";
  ExpectParses({.calls = kGemma4,
                .reasoning = ReasoningFormat::kGemma4,
                .has_tokens = true},
               {{call("{s:~a~ n:1}") + call("{s:~b~}"),
                 R"(||f {"s": "a", "n": 1}|f {"s": "b"})"},
                {call("{s:~a~") + call("{l:[~b~ ~c~]}"),
                 R"(||f {"s": "a"}|f {"l": ["b", "c"]})"},
                {spelled, "|" + parsed},
                {"<|channel>thought\nr" + spelled, "r|" + parsed}});
}

Scene HarmonyScene() {
  return {.calls = kHarmony,
          .prompt = "<|start|>user<|message|>Hi<|end|><|start|>assistant",
          .reasoning = ReasoningFormat::kHarmony};
}

constexpr char kNext[] = "<|end|><|start|>assistant";
const std::string kAnalysis = "<|channel|>analysis<|message|>";
const std::string kFinal = "<|channel|>final<|message|>";
const std::string kToF = "<|channel|>commentary to=functions.f";

TEST(OutputParserTest, HarmonysChannels) {
  ExpectParses(
      HarmonyScene(),
      {{kAnalysis + "r\n" + kNext + kFinal + " b\n<|return|>", "r\n| b\n"},
       {kAnalysis + "r" + kNext + kAnalysis + "s" + kFinal + "b", "r\ns|b"},
       {"<|channel|>commentary<|message|>a" + (kNext + kFinal) + "b", "|a\nb"},
       {"<|channel|>final <|constrain|>json<|message|>{}<|end|>", "|{}"},
       {"<|channel|>commentary to=browser.open<|message|>{}<|call|>", "{}|"},
       {kAnalysis + "Use <|end|>" + kNext + kFinal +
            "<|channel|> and <|message|> or <|end|> it",
        "Use <|end|>|<|channel|> and <|message|> or <|end|> it"}});
  ExpectContent(HarmonyScene(), {"", "Hello", " today", " a <think>b</think>"});

  Scene scene = HarmonyScene();
  scene.cut_off = true;
  ExpectParses(scene, {{"<|channel|>anal", "|"},
                       {kAnalysis + "r" + kNext + kToF + "<|message|>", "r|"},
                       {kToF + R"(<|message|>{"n": 1)", R"(||f {"n": 1)"}});
  scene.prompt += kAnalysis + "So";
  ExpectParses(scene, {{" to=" + (kNext + kFinal) + "b", " to=|b"}});
  scene.reasoning = ReasoningFormat::kNone;
  ExpectParses(scene, {{"r" + (kNext + kFinal) + "b", "|r\nb"}});
}

TEST(OutputParserTest, HarmonysRecipients) {
  for (const std::string& header : std::vector<std::string>{
           kToF, kToF + " <|constrain|>json", kToF + "<|constrain|>json",
           kToF + "<|channel|>commentary json",
           " to=functions.f<|channel|>commentary json",
           "<|channel|>analysis to=f code"}) {
    const std::string call = header + R"(<|message|>{"s": "<|call|>"})";
    const std::string parsed = R"(|f {"s": "<|call|>"})";
    ExpectParses(
        HarmonyScene(),
        {{call, "|" + parsed},
         {kAnalysis + "r" + kNext + "<|channel|>commentary<|message|>b" +
              kNext + call + "<|call|><|start|>assistant" + call + "<|call|>",
          "r|b" + parsed + parsed}});
  }
  ExpectParses(HarmonyScene(),
               {{kToF + "<|message|>", "||f {}"},
                {kToF + R"(<|message|>{"n": 1<|call|>)", R"(||f {"n": 1})"},
                {kToF + "<|message|>no JSON", "|no JSON"}});
  Scene without_tools = HarmonyScene();
  without_tools.request = "{}";
  ExpectParses(without_tools, {{kToF + "<|message|>{}<|call|>", "|{}"}});
  EXPECT_THAT(without_tools.NewParser().markers(),
              IsSupersetOf({"<|start|>", "<|channel|>", "<|message|>"}));
}

TEST(OutputParserTest, AMarkerThatIsATokenIsOnlyQuotedIfSpelledOut) {
  const auto expect_quoted = [](Scene scene, const std::string& think,
                                const std::string& answer,
                                const std::string& quoted) {
    scene.has_tokens = true;
    const std::string spelled = absl::StrReplaceAll(quoted, {{"<", "<^"}});
    ExpectParses(scene,
                 {{think + spelled + answer + spelled, quoted + "|" + quoted}});
  };
  expect_quoted(HarmonyScene(), kAnalysis, kNext + kFinal,
                kToF + "<|message|>{}<|call|>" + kAnalysis + "r" + kNext);
  expect_quoted({.calls = kGemma4, .reasoning = ReasoningFormat::kGemma4},
                "<|channel>thought\n", "<channel|>",
                "<|channel>thought<channel|><|tool_call>call:f{}<tool_call|>");
  expect_quoted({kKimi}, "<^think>", "<^/think>",
                KimiCall("functions.f:0", "{}"));
}

TEST(OutputParserTest, OtherModelsMaySpellTheirMarkersOut) {
  ExpectParses(
      {.calls = kHermes, .has_tokens = true},
      {{R"(<^think>r<^/think><^tool_call>{"name": "now"}<^/tool_call>)",
        "r||now {}"}});
}

TEST(OutputParserTest, HarmonyAndGemmaStreamWithoutWaitingForTheEnd) {
  OutputParser parser = HarmonyScene().NewParser();
  EXPECT_EQ(parser.Push(kAnalysis + "r").reasoning, "r");
  EXPECT_EQ(parser.Push(kNext + kFinal + "b").content, "b");
  EXPECT_EQ(
      parser.Push(kNext + kToF + "<|message|>{\"s").tool_calls.at(0).arguments,
      "{\"s");
  EXPECT_EQ(Scene{kGemma4}
                .NewParser()
                .Push(R"(<|tool_call>call:f{n:1,s:<|"|>a)")
                .tool_calls.at(0)
                .arguments,
            R"({"n": 1, "s": "a)");
}

// In quadratic time, any of these would outlast the test's time limit.
TEST(OutputParserTest, LongRunsOfMarkersTakeLinearTime) {
  const auto expect_kept = [](const Scene& scene, std::string text,
                              const std::string& run) {
    constexpr int kCount = 50'000;
    for (int i = 0; i < kCount; ++i) text += run + "😀";
    const std::string parsed = ParseInPieces(scene, text, 5);
    EXPECT_EQ(std::count(parsed.begin(), parsed.end(), '\xF0'), kCount) << run;
  };
  expect_kept(HarmonyScene(), kAnalysis, "<|channel|>");
  expect_kept({kGemma4}, R"(<|tool_call>call:f{<|"|>)", " :");
  expect_kept({kGemma4}, R"(<|tool_call>call:f{s:<|"|>)", R"(<|"|> )");
  expect_kept({kMiniMax}, R"(<invoke name="f"><parameter name="s">)",
              "</parameter></invoke>");
}

TEST(OutputParserTest, LooksForCallsOnlyWhenTheRequestAllowsThem) {
  for (
      const char* request :
      {"{}", R"({"tools": []})",
       R"({"tool_choice": "none", "tools": [{"function": {"name": "now"}}]})"}) {
    ExpectContent({kHermes, request},
                  {R"(<tool_call>{"name": "now"}</tool_call>)"});
    EXPECT_THAT((Scene{kHermes, request}.NewParser().markers()),
                ElementsAre("<think>", "</think>"));
  }
  EXPECT_THAT(Scene{kLlama3}.NewParser().markers(),
              ElementsAre("<think>", "</think>", "<|python_tag|>"));
}

TEST(OutputParserTest, StreamsWithoutWaitingForTheEnd) {
  OutputParser parser = Scene{kHermes}.NewParser();
  EXPECT_EQ(parser.Push("<think>a").reasoning, "a");
  EXPECT_EQ(parser.Push("</think>b <tool").content, "b");
  const OutputDelta first =
      parser.Push(R"(_call>{"name": "f", "arguments": {"s)");
  ASSERT_EQ(first.tool_calls.size(), 1);
  EXPECT_EQ(first.tool_calls[0].arguments, "{\"s");
  EXPECT_THAT(first.tool_calls[0].id, MatchesRegex("call_[A-Za-z0-9]{24}"));

  const OutputDelta two =
      Scene{kMistral}.NewParser().Push("[TOOL_CALLS]f{}[TOOL_CALLS]f{}");
  ASSERT_EQ(two.tool_calls.size(), 2);
  EXPECT_THAT(two.tool_calls[0].id, MatchesRegex("[A-Za-z0-9]{9}"));
  EXPECT_NE(two.tool_calls[0].id, two.tool_calls[1].id);
}

TEST(OutputParserTest, RandomTextIsNeitherLostNorChangedByItsCuts) {
  std::mt19937 random(1);
  // Half the texts start inside a call, which chance would seldom reach.
  const std::string envelope = R"({"name": "f", "arguments": {)";
  const std::pair<ToolCallFormat, std::string> starts[] = {
      {kLlama3, "<|python_tag|>" + envelope},
      {kMistral, "[TOOL_CALLS]" + envelope},
      {kHermes, "<tool_call>" + envelope},
      {kQwenXml, "<function=f><parameter=n>"},
      {kGlm4, "f\n{"},
      {kGlm45, "<tool_call>f<arg_key>s<arg_value>"},
      {kDeepSeek, "<｜tool▁call▁begin｜>f<｜tool▁sep｜>{"},
      {kDsml, R"(<｜DSML｜invoke name="f"><｜DSML｜parameter name="n">)"},
      {kMimo, "<function=f><parameter=n>"},
      {kMiniMax, R"(<invoke name="f"><parameter name="n">)"},
      {kKimi, "<|tool_call_begin|>f<|tool_call_argument_begin|>{"},
      {kGemma4, "<|tool_call>call:f{n:"},
      {kHarmony, kToF + "<|message|>{"}};
  for (const auto& [format, inside] : starts) {
    std::vector<std::string> pieces =
        OutputMarkers({ReasoningFormat::kThinkTags, format});
    pieces.insert(pieces.end(),
                  {"😀", "😀", "f", "f\n", "f>", "{", "}", "[", "\"", "\\", "\n",
                   " ", "<", ">", ",", ":", envelope});
    for (int round = 0; round < 600; ++round) {
      std::string text = round % 2 == 0 ? inside : "";
      for (int i = 0; i < 12; ++i) text += pieces[random() % pieces.size()];
      const std::string parsed = Parse({format}, text);
      // What follows the one and precedes the other is dropped.
      if (absl::StrContains(text, "[CALL_ID]") ||
          text.find("<|message|>", round % 2 == 0 ? inside.size() : 0) !=
              text.npos)
        continue;
      EXPECT_EQ(std::count(parsed.begin(), parsed.end(), '\xF0'),
                std::count(text.begin(), text.end(), '\xF0'))
          << text;
    }
  }
}

TEST(OutputFormatTest, KnowsTheNamesOfBothEngines) {
  for (const char* name :
       {"deepseek_v3", "deepseekv3", "deepseek_v31", "deepseekv31"}) {
    EXPECT_EQ(ParseToolCallFormat(name).value(), kDeepSeek);
  }
  for (const char* name : {"openai", "gpt-oss"})
    EXPECT_EQ(ParseToolCallFormat(name).value(), kHarmony);
  EXPECT_EQ(ParseToolCallFormat("minimax-m2").value(), kMiniMax);
  EXPECT_EQ(ParseToolCallFormat("qwen25").value(), kHermes);
  for (const char* name :
       {"deepseek-r1", "minimax_m2_append_think", "minimax-append-think"})
    EXPECT_EQ(ParseReasoningFormat(name).value(), ReasoningFormat::kThinkTags);
  EXPECT_THAT(ParseToolCallFormat("pythonic").status().ToString(),
              HasSubstr("\"pythonic\": choose from none, deepseek_v3"));
  EXPECT_FALSE(ParseReasoningFormat("").ok());
}

}  // namespace
}  // namespace anyshard::chat
