// The formats that write each argument as bare text between tags.

#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/coordinator/text/chat/parser_scene.h"

namespace anyshard::chat::scene {
namespace {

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

}  // namespace
}  // namespace anyshard::chat::scene
