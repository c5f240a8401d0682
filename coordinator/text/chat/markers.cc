#include "coordinator/text/chat/markers.h"

#include "absl/strings/match.h"
#include "coordinator/text/unicode.h"

namespace anyshard::chat {

std::vector<absl::string_view> CallMarkers::All() const {
  std::vector<absl::string_view> all = {
      open[0],   open[1],          close[0],    close[1],
      before_id, before_arguments, new_message, open_key,
      close_key, open_value,       close_value, token};
  std::erase(all, "");
  return all;
}

ReasoningMarkers MarkersOf(ReasoningFormat format) {
  if (format == ReasoningFormat::kThinkTags) return {"<think>", "</think>"};
  if (format == ReasoningFormat::kMistral) return {"[THINK]", "[/THINK]"};
  return {};
}

CallMarkers MarkersOf(ToolCallFormat format) {
  switch (format) {
    case ToolCallFormat::kLlama3:
      return {.open = {"<|python_tag|>"}, .punctuation = ";,"};
    case ToolCallFormat::kMistral:
      return {.open = {"[TOOL_CALLS]"},
              .before_id = "[CALL_ID]",
              .before_arguments = "[ARGS]",
              .punctuation = ",]"};
    case ToolCallFormat::kHermes:
      return {.open = {"<tool_call>"}, .close = {"</tool_call>"}};
    case ToolCallFormat::kQwenXml:
      return {.open = {"<tool_call>", "<function="},
              .close = {"</tool_call>", "</function>"},
              .open_key = "<parameter=",
              .close_value = "</parameter>"};
    case ToolCallFormat::kGlm4:
      return {.new_message = "<|assistant|>"};
    case ToolCallFormat::kGlm45:
      return {.open = {"<tool_call>"},
              .close = {"</tool_call>"},
              .open_key = "<arg_key>",
              .close_key = "</arg_key>",
              .open_value = "<arg_value>",
              .close_value = "</arg_value>"};
    case ToolCallFormat::kDeepSeek:
      return {.open = {"<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"},
              .close = {"<｜tool▁calls▁end｜>", "<｜tool▁call▁end｜>"},
              .before_arguments = "<｜tool▁sep｜>",
              .punctuation = "`"};
    case ToolCallFormat::kDsml:
      return {.open = {"<｜DSML｜function_calls>", "<｜DSML｜invoke name=\""},
              .close = {"</｜DSML｜function_calls>", "</｜DSML｜invoke>"},
              .open_key = "<｜DSML｜parameter name=\"",
              .close_value = "</｜DSML｜parameter>",
              .token = "｜DSML｜"};
    case ToolCallFormat::kNone:
      break;
  }
  return {};
}

size_t UnitSize(std::span<const absl::string_view> markers,
                absl::string_view text, bool last) {
  for (const absl::string_view marker : markers) {
    if (marker[0] != text[0]) continue;
    if (absl::StartsWith(text, marker)) return marker.size();
    if (!last && absl::StartsWith(marker, text)) return 0;
  }
  const text::Utf8Prefix prefix = text::ScanUtf8(text);
  return prefix.kind == text::Utf8Prefix::kTruncated && !last ? 0 : prefix.size;
}

}  // namespace anyshard::chat
