// The ways in which models mark their reasoning and their tool calls.

#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_OUTPUT_FORMAT_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_OUTPUT_FORMAT_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace anyshard::chat {

enum class ReasoningFormat {
  kNone,
  kThinkTags,    // <think>...</think>
  kMistral,      // [THINK]...[/THINK]
  kGemma4,       // <|channel>thought...<channel|>
  kHarmony,      // <|channel|>analysis<|message|>...<|end|>
  kMmThinkTags,  // MiniMax M3: <mm:think>...</mm:think>
  kXtml,         // Kimi K3: <|open|>think<|sep|>...<|close|>think<|sep|>
};

enum class ToolCallFormat {
  kNone,
  kLlama3,    // {"name": "f", "parameters": {...}}, maybe after <|python_tag|>
  kMistral,   // [TOOL_CALLS][{"name": ...}] or [TOOL_CALLS]f[ARGS]{...}
  kHermes,    // <tool_call>{"name": "f", "arguments": {...}}</tool_call>
  kQwenXml,   // <tool_call><function=f><parameter=k>v</parameter>...
  kGlm4,      // A line with a tool's name, then its arguments in JSON.
  kGlm45,     // <tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value>...
  kDeepSeek,  // Both V3's form, with a code fence, and V3.1's.
  kDsml,      // DeepSeek V3.2: <｜DSML｜invoke name="f">...
  kMimo,      // As kQwenXml, but newlines around a value are part of it.
  kMiniMax,   // <minimax:tool_call><invoke name="f"><parameter name="k">v...
  kKimi,      // <|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>...
  kGemma4,    // <|tool_call>call:f{k:<|"|>v<|"|>}<tool_call|>
  kHarmony,   // <|channel|>commentary to=functions.f<|message|>{...}<|call|>
  kDsmlV4,    // As kDsml, in a block named tool_calls.
  kDsmlV41,   // In one named calls, and with a space before each tag's name.
  kMiniMaxM3,  // <invoke name="f"><k>v</k>..., each tag after ]<]minimax[>[
  kXtml,       // Kimi K3: <|open|>call tool="f" index="1"<|sep|>...
};

struct OutputFormat {
  ReasoningFormat reasoning = ReasoningFormat::kNone;
  ToolCallFormat tool_calls = ToolCallFormat::kNone;
};

// Recognizes the formats that a chat template teaches or writes.
OutputFormat DetectOutputFormat(absl::string_view template_source);

// Read the values of --reasoning-parser and --tool-call-parser, as vLLM or
// SGLang spells them, or "none". An error lists the names.
absl::StatusOr<ReasoningFormat> ParseReasoningFormat(absl::string_view name);
absl::StatusOr<ToolCallFormat> ParseToolCallFormat(absl::string_view name);

// The strings that OutputParser has to see. Those that are special tokens must
// be given to it even when special tokens are skipped.
std::vector<std::string> OutputMarkers(OutputFormat format);

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_OUTPUT_FORMAT_H_
