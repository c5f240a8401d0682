// The formats whose markers count only as tokens.

#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/coordinator/text/chat/parser_scene.h"

namespace anyshard::chat::scene {
namespace {

using ::testing::IsSupersetOf;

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

// With [ for <|open|>, ~ for <|close|> and ] for <|sep|>.
std::string Xtml(absl::string_view text) {
  return absl::StrReplaceAll(
      text, {{"[", "<|open|>"}, {"~", "<|close|>"}, {"]", "<|sep|>"}});
}

Scene XtmlScene(absl::string_view prompt, bool has_tokens) {
  return {.calls = kXtml,
          .prompt = Xtml(prompt),
          .reasoning = ReasoningFormat::kXtml,
          .has_tokens = has_tokens};
}

TEST(OutputParserTest, Xtml) {
  for (const bool has_tokens : {false, true}) {
    ExpectParses(
        XtmlScene("[think]", has_tokens),
        {{Xtml("r~think][response]c~response]~message]"), "r|c"},
         {Xtml("r[response]c"), "r|c"},
         {Xtml(R"(r~think][response]~response][tools][call tool="f" index="1"])"
               R"([argument key="s" type="string"]12~argument])"
               R"([argument key="a&amp;&quot;>" type="number"]12~argument])"
               R"([argument key="maybe" type="string"]null~argument]~call])"
               R"([call tool="now" index="2"]~call]~tools]~message])"),
          R"(r||f {"s": "12", "a&\">": 12, "maybe": "null"}|now {})"}});
    ExpectParses(XtmlScene("[response]", has_tokens),
                 {{Xtml(" c\n~response]~message]"), "| c\n"}});
  }
  Scene without_tools = XtmlScene("[think]", true);
  without_tools.request = "{}";
  ExpectParses(without_tools,
               {{Xtml("r~think][response]c~response]~message]"), "r|c"}});
}

TEST(OutputParserTest, XtmlsTokensAloneEndAValue) {
  const std::string start = Xtml(
      R"(~response][tools][call tool="f" index="1"][argument key="s" type="string"])");
  const std::string quoted = "<^|close|>argument<^|sep|><^|close|>call<^|sep|>";
  ExpectParses(XtmlScene("[response]", true),
               {{start + quoted + Xtml("~argument]~call]~tools]"),
                 Xtml(R"(||f {"s": "~argument]~call]"})")},
                {start + Xtml("a~call]~tools]"), R"(||f {"s": "a"})"},
                {start + "a", R"(||f {"s": "a)"},
                {"<^|close|>response<^|sep|>", Xtml("|~response]")}});
}

// With ~ for the token before each tag.
std::string M3Call(absl::string_view arguments, bool is_closed = true) {
  return absl::StrReplaceAll(
      absl::StrCat("~<tool_call>\n~<invoke name=\"f\">", arguments,
                   is_closed ? "~</invoke>\n~</tool_call>" : ""),
      {{"~", "]<]minimax[>["}});
}

Scene M3Scene() {
  Scene scene = WithParameters(kMiniMaxM3, R"({
      "properties": {
        "s": {"type": "string"}, "n": {"type": "integer"},
        "tree": {"anyOf": [{"$ref": "#/$defs/Tree"}, {"type": "null"}]},
        "pair": {"prefixItems": [{"type": "string"}, {"type": "number"}]},
        "map": {"additionalProperties": {"type": "string"}}},
      "$defs": {"Tree": {"properties": {
        "item": {"type": "string"},
        "kids": {"type": "array", "items": {"$ref": "#/$defs/Tree"}}}}}})");
  scene.reasoning = ReasoningFormat::kMmThinkTags;
  scene.has_tokens = true;
  return scene;
}

TEST(OutputParserTest, MiniMaxM3NestsItsValues) {
  ExpectParses(
      M3Scene(),
      {{"<mm:think>r</mm:think>c" + M3Call("~<s>1~</s>\n~<n>1~</n>"),
        R"(r|c|f {"s": "1", "n": 1})"},
       {"</mm:think>" + M3Call(""), "||f {}"},
       {M3Call("~<tree>~<item>1~</item>~<kids>~<item>~<item>2~</item>"
               "~<kids>~</kids>~</item>~<item>~</item>~</kids>~</tree>"),
        R"(||f {"tree": {"item": "1", "kids": [{"item": "2", "kids": []}, {}]}})"},
       {M3Call("~<pair>~<item>1~</item>~<item>1~</item>~</pair>"
               "~<map>~<invoke>1~</invoke>~<tool_call>~</tool_call>~</map>"),
        R"(||f {"pair": ["1", 1], "map": {"invoke": "1", "tool_call": ""}})"},
       {M3Call("~<other>~<item>~<a>true~</a>~</item>~</other>"),
        R"(||f {"other": [{"a": true}]})"}});
}

TEST(OutputParserTest, MiniMaxM3MayQuoteOrForgetItsTags) {
  ExpectParses(M3Scene(),
               {{M3Call("~<s></s>]^<]minimax[>[</s>~<b>~</s>"),
                 R"(||f {"s": "</s>]<]minimax[>[</s>]<]minimax[>[<b>"})"},
                {M3Call("~<map>~<a>b"), R"(||f {"map": {"a": "b"}})"},
                {M3Call("~<n>1~</n>", false), R"(||f {"n": 1})"},
                {M3Call("~<map>~<a>b", false), R"(||f {"map": {"a": "b)"},
                {M3Call("~<map>~<a>b~</a>oops", false),
                 R"(|oops|f {"map": {"a": "b")"}});
}

}  // namespace
}  // namespace anyshard::chat::scene
