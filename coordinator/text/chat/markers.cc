#include "coordinator/text/chat/markers.h"

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "coordinator/text/chat/gemma_arguments.h"
#include "coordinator/text/unicode.h"

namespace anyshard::chat {
namespace {

absl::string_view Unquoted(absl::string_view name) {
  if (absl::ConsumePrefix(&name, "'")) return absl::StripSuffix(name, "'");
  return absl::StripSuffix(absl::StripPrefix(name, "\""), "\"");
}

size_t FindAttribute(absl::string_view tag, absl::string_view attribute) {
  return attribute.empty() ? tag.npos : tag.rfind(attribute);
}

std::string NameBefore(absl::string_view attribute, absl::string_view tag,
                       const TagLayout& tags) {
  tag = tag.substr(0, FindAttribute(tag, attribute));
  if (tags.quotes_names) tag = Unquoted(tag);
  if (!tags.escapes_names) return std::string(tag);
  return absl::StrReplaceAll(tag, {{"&quot;", "\""}, {"&amp;", "&"}});
}

}  // namespace

std::string TagLayout::NameIn(absl::string_view call_tag) const {
  return NameBefore(index_attribute, call_tag, *this);
}

std::string TagLayout::KeyIn(absl::string_view key_tag) const {
  return NameBefore(type_attribute, key_tag, *this);
}

ArgumentType TagLayout::TypeIn(absl::string_view key_tag) const {
  const size_t at = FindAttribute(key_tag, type_attribute);
  if (at == key_tag.npos) return {};
  return Unquoted(key_tag.substr(at + type_attribute.size())) == string_type
             ? ArgumentType::Only(jinja::Kind::kString)
             : ArgumentType::AllBut(jinja::Kind::kString);
}

std::vector<absl::string_view> CallMarkers::All() const {
  // A marker comes before any that it begins with.
  std::vector<absl::string_view> all = {
      open[0],   open[1],          close[0],    close[1],
      before_id, before_arguments, new_message, close_value,
      open_key,  close_key,        open_value,  token};
  if (tags.end.size() > 1) all.push_back(tags.end);
  std::erase(all, "");
  return all;
}

ReasoningMarkers MarkersOf(ReasoningFormat format) {
  if (format == ReasoningFormat::kThinkTags) return {"<think>", "</think>"};
  if (format == ReasoningFormat::kMistral) return {"[THINK]", "[/THINK]"};
  if (format == ReasoningFormat::kGemma4)
    return {"<|channel>thought", "<channel|>", "<|channel>", /*repeats=*/true};
  if (format == ReasoningFormat::kMmThinkTags)
    return {"<mm:think>", "</mm:think>"};
  if (format == ReasoningFormat::kXtml) {
    return {.open = "<|open|>think<|sep|>",
            .close = "<|close|>think<|sep|>",
            .open_answer = "<|open|>response<|sep|>",
            .close_answer = "<|close|>response<|sep|>",
            .close_message = "<|close|>message<|sep|>"};
  }
  return {};
}

CallMarkers MarkersOf(ToolCallFormat format) {
  constexpr TagLayout kInvokeTags = {
      .names_in_tags = true, .quotes_names = true, .shares_outer_tag = true};
  constexpr TagLayout kDsmlTags = {.names_in_tags = true,
                                   .quotes_names = true,
                                   .shares_outer_tag = true,
                                   .type_attribute = " string=",
                                   .string_type = "true"};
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
    case ToolCallFormat::kMimo:
      return {.open = {"<tool_call>", "<function="},
              .close = {"</tool_call>", "</function>"},
              .open_key = "<parameter=",
              .close_value = "</parameter>",
              .tags = {.names_in_tags = true,
                       .values_on_lines = format == ToolCallFormat::kQwenXml,
                       .python_words = true}};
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
      return {.open = {"<｜DSML｜function_calls>", "<｜DSML｜invoke name="},
              .close = {"</｜DSML｜function_calls>", "</｜DSML｜invoke>"},
              .open_key = "<｜DSML｜parameter name=",
              .close_value = "</｜DSML｜parameter>",
              .token = "｜DSML｜",
              .tags = kDsmlTags};
    case ToolCallFormat::kDsmlV4: {
      CallMarkers markers = MarkersOf(ToolCallFormat::kDsml);
      markers.open[0] = "<｜DSML｜tool_calls>";
      markers.close[0] = "</｜DSML｜tool_calls>";
      return markers;
    }
    case ToolCallFormat::kDsmlV41:
      return {.open = {"<｜DSML｜ calls>", "<｜DSML｜ invoke name="},
              .close = {"</｜DSML｜ calls>", "</｜DSML｜ invoke>"},
              .open_key = "<｜DSML｜ parameter name=",
              .close_value = "</｜DSML｜ parameter>",
              .token = "｜DSML｜",
              .tags = kDsmlTags};
    case ToolCallFormat::kMiniMax:
      return {.open = {"<minimax:tool_call>", "<invoke name="},
              .close = {"</minimax:tool_call>", "</invoke>"},
              .open_key = "<parameter name=",
              .close_value = "</parameter>",
              .tags = kInvokeTags};
    case ToolCallFormat::kMiniMaxM3:
      return {
          .open = {"]<]minimax[>[<tool_call>", "]<]minimax[>[<invoke name="},
          .close = {"]<]minimax[>[</tool_call>", "]<]minimax[>[</invoke>"},
          .open_key = "]<]minimax[>[<",
          .close_value = "]<]minimax[>[</",
          .token = "]<]minimax[>[",
          .tags = {.names_in_tags = true,
                   .quotes_names = true,
                   .shares_outer_tag = true,
                   .values_are_elements = true}};
    case ToolCallFormat::kXtml:
      return {.open = {"<|open|>tools<|sep|>", "<|open|>call tool="},
              .close = {"<|close|>tools<|sep|>", "<|close|>call<|sep|>"},
              .open_key = "<|open|>argument key=",
              .close_value = "<|close|>argument<|sep|>",
              .token = xtml::kClose,
              .tags = {.names_in_tags = true,
                       .quotes_names = true,
                       .shares_outer_tag = true,
                       .escapes_names = true,
                       .end = xtml::kSep,
                       .index_attribute = " index=",
                       .type_attribute = " type=",
                       .string_type = "string"}};
    case ToolCallFormat::kKimi:
      return {.open = {"<|tool_calls_section_begin|>", "<|tool_call_begin|>"},
              .close = {"<|tool_calls_section_end|>", "<|tool_call_end|>"},
              .before_arguments = "<|tool_call_argument_begin|>"};
    case ToolCallFormat::kGemma4:
      return {.open = {"<|tool_call>"},
              .close = {"<tool_call|>"},
              .token = kGemmaQuote};
    case ToolCallFormat::kHarmony:
      return {.close = {harmony::kCall}};
    case ToolCallFormat::kNone:
      break;
  }
  return {};
}

bool IsHarmony(OutputFormat format) {
  return format.reasoning == ReasoningFormat::kHarmony ||
         format.tool_calls == ToolCallFormat::kHarmony;
}

std::vector<absl::string_view> UnitMarkers(OutputFormat format) {
  std::vector<absl::string_view> all = MarkersOf(format.tool_calls).All();
  const ReasoningMarkers think = MarkersOf(format.reasoning);
  // UnitSize takes the first that fits, so the longer has to come first.
  all.insert(all.begin(),
             {think.open, think.close, think.open_answer, think.close_answer,
              think.close_message, think.token});
  if (IsHarmony(format))
    all.insert(all.end(), std::begin(harmony::kMarkers),
               std::end(harmony::kMarkers));
  if (format.reasoning == ReasoningFormat::kXtml ||
      format.tool_calls == ToolCallFormat::kXtml)
    all.insert(all.end(), {xtml::kOpen, xtml::kClose, xtml::kSep});
  std::erase(all, "");
  return all;
}

std::vector<absl::string_view> TokenMarkers(OutputFormat format) {
  if (format.reasoning != ReasoningFormat::kGemma4 &&
      format.reasoning != ReasoningFormat::kHarmony &&
      format.reasoning != ReasoningFormat::kXtml)
    format.reasoning = ReasoningFormat::kNone;
  if (format.tool_calls != ToolCallFormat::kGemma4 &&
      format.tool_calls != ToolCallFormat::kHarmony &&
      format.tool_calls != ToolCallFormat::kKimi &&
      format.tool_calls != ToolCallFormat::kMiniMaxM3 &&
      format.tool_calls != ToolCallFormat::kXtml)
    format.tool_calls = ToolCallFormat::kNone;
  return UnitMarkers(format);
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

size_t ForEachUnit(std::span<const absl::string_view> markers,
                   absl::string_view text, bool last,
                   absl::FunctionRef<void(absl::string_view)> take) {
  size_t at = 0;
  while (at < text.size()) {
    const size_t size = UnitSize(markers, text.substr(at), last);
    if (size == 0) break;
    take(text.substr(at, size));
    at += size;
  }
  return at;
}

}  // namespace anyshard::chat
