// Runs OutputParser on a text, whole and in pieces.

#ifndef ANYSHARD_TESTS_COORDINATOR_TEXT_CHAT_PARSER_SCENE_H_
#define ANYSHARD_TESTS_COORDINATOR_TEXT_CHAT_PARSER_SCENE_H_

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/json.h"
#include "coordinator/text/chat/conversation.h"
#include "coordinator/text/chat/output_parser.h"
#include "coordinator/text/unicode.h"
#include "gtest/gtest.h"
#include "nlohmann/json.hpp"

namespace anyshard::chat::scene {

using Cases = std::initializer_list<std::pair<std::string, std::string>>;
using enum ToolCallFormat;

inline constexpr char kRequest[] = R"({"tools": [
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
  // Every marker is a token, except where the text has ^ after its first byte.
  bool has_tokens = false;

  OutputParser NewParser() const {
    return {{reasoning, calls},
            ParseConversation(request).value(),
            prompt,
            [&](absl::string_view) { return has_tokens; }};
  }
};

// As "reasoning|content|name arguments|...".
inline std::string ParseInPieces(const Scene& scene, absl::string_view text,
                                 size_t size) {
  OutputParser parser = scene.NewParser();
  std::string spelled;
  if (scene.has_tokens) {
    for (size_t at = 0; at < text.size(); ++at) {
      if (absl::StrContains("<]", text[at]) && text.substr(at + 1, 1) != "^")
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

inline std::string Parse(const Scene& scene, const std::string& text) {
  const std::string whole = ParseInPieces(scene, text, text.size());
  for (const size_t size : {1, 2, 7})
    EXPECT_EQ(ParseInPieces(scene, text, size), whole) << text;
  return whole;
}

inline void ExpectParses(const Scene& scene, Cases cases) {
  for (const auto& [text, parsed] : cases)
    EXPECT_EQ(Parse(scene, text), parsed) << text;
}

inline void ExpectContent(const Scene& scene,
                          const std::vector<std::string>& texts) {
  for (const std::string& text : texts)
    EXPECT_EQ(Parse(scene, text), "|" + text);
}

inline std::string QwenCall(Cases pairs) {
  std::string call = "<tool_call>\n<function=f>\n";
  for (const auto& [key, value] : pairs)
    absl::StrAppend(&call, "<parameter=", key, ">\n", value,
                    "\n</parameter>\n");
  return call + "</function>\n</tool_call>";
}

inline std::string Quoted(const std::string& text) {
  return DumpJson(Json(text));
}

inline Scene WithParameters(ToolCallFormat format, const std::string& schema) {
  return {format, R"({"tools": [{"function": {"name": "f", "parameters": )" +
                      schema + "}}]}"};
}

inline Scene HarmonyScene() {
  return {.calls = kHarmony,
          .prompt = "<|start|>user<|message|>Hi<|end|><|start|>assistant",
          .reasoning = ReasoningFormat::kHarmony};
}

inline constexpr char kNext[] = "<|end|><|start|>assistant";
inline const std::string kAnalysis = "<|channel|>analysis<|message|>";
inline const std::string kFinal = "<|channel|>final<|message|>";
inline const std::string kToF = "<|channel|>commentary to=functions.f";

}  // namespace anyshard::chat::scene

#endif  // ANYSHARD_TESTS_COORDINATOR_TEXT_CHAT_PARSER_SCENE_H_
