#include "coordinator/text/chat/output_parser.h"

#include <algorithm>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/coordinator/text/chat/parser_scene.h"

namespace anyshard::chat::scene {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::MatchesRegex;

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
      {kDsmlV41, R"(<｜DSML｜ invoke name="f"><｜DSML｜ parameter name="n">)"},
      {kMiniMaxM3, R"(]<]minimax[>[<invoke name="f">]<]minimax[>[<n>)"},
      {kXtml, R"(<|open|>call tool="f"<|sep|><|open|>argument key="n"<|sep|>)"},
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
}  // namespace anyshard::chat::scene
